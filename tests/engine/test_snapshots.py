"""What a model with recurrent layers or windows reuses, and what memory that takes."""

import shutil

import pytest
from checkpoints import add_tokenizer
from drafting import eager
from safetensors import safe_open
from small_engines import REPETITIVE, SAMPLED, assert_idle, audit, cold, ids

from kvdecode import LLM, RequestError
from kvdecode.runtime.runner import SLOTS_EACH


@pytest.fixture(params=["recurrent", "windowed"])
def stateful(request):
    return request.getfixturevalue(request.param)


def cached(llm, folder, prompt, count=3):
    done = llm.generate(prompt, max_tokens=count, **SAMPLED)
    assert done.token_ids == cold(folder).generate(prompt, max_tokens=count, **SAMPLED).token_ids
    audit(llm)
    return done.cached_tokens


@pytest.mark.parametrize("length", [195, 300])
def test_a_second_turn_reuses_the_first_with_or_without_its_reply(stateful, length):
    llm, prompt = LLM(stateful, threads=1), ids(length)
    reply = llm.generate(prompt, max_tokens=1500, **SAMPLED).token_ids
    assert cached(llm, stateful, prompt + reply + ids(9, 1)) > length + 1500 - 33
    assert cached(llm, stateful, prompt[:-6] + ids(50, 2)) > length - 16 - 32
    assert_idle(llm)


def test_each_chat_of_a_full_batch_keeps_its_prompt(recurrent):
    llm = LLM(recurrent, threads=1, max_batch=16, max_length=256, speculate=None)
    llm._loop.pool.slots.count = 16 * SLOTS_EACH
    prompts = [ids(100 + seed, seed) for seed in range(16)]
    llm.generate_batch(prompts, max_tokens=70, **SAMPLED)
    done = llm.generate_batch([prompt[:-4] + ids(20) for prompt in prompts], max_tokens=1)
    assert min(each.cached_tokens for each in done) >= 64


@pytest.mark.parametrize(
    ("slots", "speculate", "count"), [(8, "ngram", 200), (4, None, 2100)], ids=["drafts", "long"]
)
def test_a_reply_does_not_evict_its_own_prompt(recurrent, slots, speculate, count):
    llm, prompt = eager(LLM(recurrent, threads=1, speculate=speculate)), ids(20) * 15
    llm._loop.pool.slots.count = slots
    done = llm.generate(prompt, max_tokens=count, logit_bias={5: 100}, ignore_eos=True)
    assert bool(llm.stats().accepted_tokens) == bool(speculate)
    assert len(done.token_ids) == count
    assert cached(llm, recurrent, prompt[:-4] + ids(20)) == 256


def computed_after_rewind(llm, folder, context, length):
    before = llm.stats().computed_tokens
    context.rewind(length)
    assert (context.logits() == cold(folder).logits(context.token_ids)[-1]).all()
    audit(llm)
    return llm.stats().computed_tokens - before


def test_closing_a_fork_leaves_its_parent_the_snapshots(stateful):
    llm = LLM(stateful, threads=1, prefix_cache=False)
    context = llm.context()
    context.append(ids(300))
    context.generate(max_tokens=100, **SAMPLED)
    context.fork().close()
    assert computed_after_rewind(llm, stateful, context, 296) <= 48


def test_a_restored_chat_goes_on_from_before_its_last_reply(stateful, tmp_path):
    add_tokenizer(folder := shutil.copytree(stateful, tmp_path / "model"))
    llm, other = LLM(folder, threads=1), LLM(folder, threads=1)
    context = llm.context()
    context.append([{"role": "user", "content": "the cat sat on the mat " * 50}])
    prompt = len(context.token_ids)
    context.generate(max_tokens=100, **SAMPLED)
    before = llm.stats().computed_tokens
    context.save(tmp_path / "saved")
    expected = context.logits()
    assert llm.stats().computed_tokens == before + 1
    restored = other.restore(tmp_path / "saved")
    assert (restored.logits() == expected).all()
    assert other.stats().computed_tokens <= 100 + 48
    assert computed_after_rewind(other, stateful, restored, prompt - 4) <= 48 < prompt - 100


def test_a_file_with_all_of_a_windows_kv_can_be_rewound(windowed, tmp_path):
    with LLM(windowed, threads=1, max_length=320) as llm, llm.context() as context:
        context.append(ids(300))
        context.save(tmp_path / "saved")
    llm = LLM(windowed, threads=1)
    assert computed_after_rewind(llm, windowed, llm.restore(tmp_path / "saved"), 150) == 1


def test_a_batch_reads_its_common_prefix_once(stateful):
    llm = LLM(stateful, threads=1)
    prompts = [ids(700) + ids(40, seed) for seed in range(1, 9)]
    done = llm.generate_batch(prompts, max_tokens=2, **SAMPLED)
    assert [each.cached_tokens for each in done] == [0] + [672] * 7
    assert (
        done[3].token_ids == cold(stateful).generate(prompts[3], max_tokens=2, **SAMPLED).token_ids
    )


def test_a_place_where_requests_branch_is_kept(stateful):
    llm = LLM(stateful, threads=1)
    found = [cached(llm, stateful, ids(200) + ids(1300, seed)) for seed in range(1, 4)]
    assert found == [0, 0, 192]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_short_rewind_computes_little_again(stateful, prefix_cache):
    llm = LLM(stateful, threads=1, prefix_cache=prefix_cache)
    with llm.context() as context:
        context.append(ids(1300))
        context.generate(max_tokens=10, **SAMPLED)
        for length, most in [(1305, 32), (1100, 1100 - 1024)]:
            before = llm.stats().computed_tokens
            context.rewind(length)
            assert (context.logits() == cold(stateful).logits(context.token_ids)[-1]).all()
            assert llm.stats().computed_tokens - before <= most
    pool = llm._loop.pool
    assert bool(pool.slots.idle or pool.windows.idle) == prefix_cache


def test_a_snapshot_serves_only_its_own_salt(stateful):
    llm = LLM(stateful, threads=1)
    found = [llm.generate(ids(99), max_tokens=1, cache_salt=s).cached_tokens for s in "aba"]
    assert found == [0, 0, 96]


def test_a_restored_context_computes_nothing_again_and_serves_nobody_else(stateful, tmp_path):
    with LLM(stateful, threads=1) as llm, llm.context() as context:
        context.append(ids(1000))
        expected = context.logits()
        context.save(tmp_path / "saved")
    llm = LLM(stateful, threads=2, speculate=None)
    with llm, llm.restore(tmp_path / "saved") as context:
        assert (context.logits() == expected).all()
        assert llm.stats().computed_tokens == 1
        context.generate(max_tokens=40, **SAMPLED)
        assert llm.stats().computed_tokens == 41
        assert cached(llm, stateful, context.token_ids) == 0


def test_a_saved_window_is_short_and_opens_without_a_pool_for_windows(windowed, tmp_path):
    with LLM(windowed, threads=1) as llm, llm.context() as context:
        context.append(ids(300))
        context.save(tmp_path / "saved")
        expected = context.logits()
    with safe_open(tmp_path / "saved", "numpy") as file:
        assert [len(file.get_tensor(f"kv.key.{layer}")) for layer in (0, 1)] == [299 - 256, 299]
    with LLM(windowed, threads=1, max_length=320) as llm:
        assert not llm._loop.runner.limits.window_pages
        assert (llm.restore(tmp_path / "saved").logits() == expected).all()


@pytest.mark.parametrize(("speculate", "settings"), [("ngram", REPETITIVE), ("self", SAMPLED)])
def test_drafts_change_no_token(stateful, speculate, settings):
    llm = eager(LLM(stateful, threads=1, speculate=speculate))
    settings = settings | {"max_tokens": 300, "logprobs": 1}
    done = llm.generate(ids(50), **settings)
    assert done.logprobs == cold(stateful).generate(ids(50), **settings).logprobs
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens
    assert_idle(llm)


def test_a_long_context_costs_what_its_full_layers_cost(windowed):
    full, sliding = 8192 * 2 * 4 * 32, 2 * 2 * 4 * 16  # in all, and for each token
    memory = full + 700 * sliding
    with LLM(windowed, threads=2, max_length=8192, kv_memory=memory) as llm:
        assert (llm.stats().max_length, llm.stats().kv_bytes <= memory) == (8192, True)
        cached(llm, windowed, ids(8000), 100)


def test_a_long_reply_touches_little_memory(stateful):
    llm = LLM(stateful, threads=1, speculate=None)
    llm.generate(ids(20), max_tokens=3000, **SAMPLED)
    pool = llm._loop.pool
    assert pool.slots._untouched <= 6
    assert pool.windows._untouched <= 1024 // 32 + 5


def test_slots_lie_within_kv_memory_and_are_allocated_once(recurrent):
    with pytest.raises(RequestError, match=r"needs (\d+) bytes") as refusal:
        LLM(recurrent, kv_memory=20_000)
    least = int(str(refusal.value).split()[-2])
    with LLM(recurrent, kv_memory=least, threads=1) as llm:
        before = llm.stats()
        done = llm.generate_batch([ids(9, seed) for seed in range(5)], max_tokens=9, **SAMPLED)
        assert (
            done[4].token_ids
            == cold(recurrent).generate(ids(9, 4), max_tokens=9, **SAMPLED).token_ids
        )
        assert (before.kv_bytes, before.kv_allocations) == (least, llm.stats().kv_allocations)
