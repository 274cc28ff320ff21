"""Continuous batching, the prefix cache and a full context."""

import threading

import pytest
from small_engines import SAMPLED, assert_idle, cold, finish, ids, small

from kvdecode import ContextOverflowError, RequestError


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preemption_changes_no_output(folder, prefix_cache):
    llm = small(folder, 5, prefix_cache=prefix_cache)
    prompts = [ids(20 + seed, seed) for seed in range(5)]
    params = SAMPLED | {"max_tokens": 90, "logprobs": 2}
    for prompt, completion in zip(prompts, llm.generate_batch(prompts, **params), strict=True):
        assert completion.logprobs == cold(folder).generate(prompt, **params).logprobs
    assert llm.stats().preemptions > 0
    assert_idle(llm)


def test_a_request_that_can_never_fit_fails_at_submission(folder):
    llm = small(folder, 2)
    with pytest.raises(ContextOverflowError, match="64"):
        llm.engine.submit(ids(64))
    assert llm.engine.pending == 0


def test_a_long_prompt_does_not_stall_a_stream(folder):
    engine = small(folder, 32, step_tokens=40).engine
    running = engine.submit(ids(4), **SAMPLED)
    engine.step()
    long = engine.submit(ids(400, 1))
    steps = [[delta.request_id for delta in engine.step()] for _ in range(10)]
    assert steps == [[running]] * 9 + [[running, long]]


def test_short_prompts_pass_a_long_one_without_starving_it(folder):
    engine = small(folder, 64, step_tokens=40).engine
    long = engine.submit(ids(480), max_tokens=1)
    engine.step()
    short = engine.submit(ids(10, 1), max_tokens=1)
    assert [delta.request_id for delta in engine.step()] == [short]
    ended = []
    for seed in range(480 // 20):
        engine.submit(ids(30, 2 + seed), max_tokens=1)
        ended += [delta.request_id for delta in engine.step()]
    assert long in ended[5:]


@pytest.mark.parametrize("others", [[(480, 1)], [(480, 0)], [(200, 1), (200, 2), (90, 3)]], ids=str)
def test_a_short_prompt_passes_any_long_ones(folder, others):
    engine = small(folder, 64, step_tokens=40).engine
    for length, seed in [(480, 0), *others]:
        engine.submit(ids(length, seed), max_tokens=1)
    engine.step()
    short = engine.submit(ids(3, 9), max_tokens=1)
    assert [delta.request_id for delta in engine.step()] == [short]


@pytest.mark.parametrize(("pages", "max_batch"), [(64, 4), (6, 64)], ids=["places", "pages"])
def test_a_call_with_many_tasks_makes_way_for_another(folder, pages, max_batch):
    llm = small(folder, pages, max_batch=max_batch)
    prompts, params = [ids(5, seed) for seed in range(12)], SAMPLED | {"max_tokens": 60}
    steps = []

    def interject(tokens, _logits):
        if len(tokens) == 10 and not steps:
            llm.engine.submit(
                ids(40, 99),
                max_tokens=30,
                ignore_eos=True,
                logits_processor=lambda *_: steps.append(llm.stats().steps),
            )
            steps.append(llm.stats().steps)

    done = llm.generate_batch(prompts, logits_processor=interject, **params)
    assert steps == list(range(steps[0], steps[0] + 31))
    for prompt, completion in zip(prompts, done, strict=True):
        assert completion.token_ids == cold(folder).generate(prompt, **params).token_ids
    finish(llm.engine)
    assert_idle(llm)


@pytest.mark.parametrize("speculate", [False, True])
def test_a_prefix_serves_only_its_own_salt(folder, cousin, speculate):
    llm = small(folder, 32, speculate=cousin if speculate else None)
    salts = [None, "alice", "bob", "None", "\ud800"]

    def cached(salt):
        return llm.generate(ids(65), max_tokens=9, cache_salt=salt, **SAMPLED).cached_tokens

    assert [cached(salt) for salt in salts * 2] == [0] * 5 + [64] * 5
    if speculate:
        assert len(llm._loop.speculator.drafter.pool.pages.by_key) == 2 * len(salts)


def test_a_context_keeps_its_salt(folder, tmp_path):
    llm = small(folder, 32)
    context = llm.context(cache_salt="alice")
    context.append(ids(40))
    context.fork().append(ids(30, 1))
    for salt, cached in [(None, 0), ("bob", 0), ("alice", 64)]:
        assert (
            llm.generate(ids(40) + ids(30, 1), max_tokens=1, cache_salt=salt).cached_tokens
            == cached
        )
    context.save(tmp_path / "saved")
    for kept in (context, llm.restore(tmp_path / "saved", cache_salt="alice")):
        kept.generate(max_tokens=1, cache_salt="alice")
        with pytest.raises(RequestError, match=r"llm\.context"):
            kept.generate(cache_salt="bob")
    with pytest.raises(RequestError, match="not empty"):
        llm.context(cache_salt="")


@pytest.mark.parametrize("chunk", [20, 512])
def test_a_common_prefix_is_computed_once(folder, chunk):
    llm = small(folder, 32, chunk)
    done = llm.generate_batch([ids(128) + ids(5, seed) for seed in range(1, 7)], max_tokens=1)
    assert [completion.cached_tokens for completion in done] == [0] + [128] * 5
    assert llm.stats().computed_tokens == 128 + 6 * 5


def test_the_least_recently_used_prefix_goes_first(folder):
    llm = small(folder, 7)

    def cached(seed):
        return llm.generate(ids(65, seed), max_tokens=1).cached_tokens

    assert [cached(seed) for seed in (1, 2, 3, 1, 4)] == [0, 0, 0, 64, 0]
    assert [cached(seed) for seed in (1, 3, 4, 2)] == [64, 64, 64, 0]


def test_a_second_turn_computes_only_what_is_new(folder):
    llm = small(folder, 16)
    history = ids(100) + llm.generate(ids(100), max_tokens=30, **SAMPLED).token_ids
    before = llm.stats().computed_tokens
    second = llm.generate(history + ids(9, 1), max_tokens=1, logprobs=3)
    assert (second.cached_tokens, llm.stats().computed_tokens - before) == (128, 11)
    expected = cold(folder).generate(history + ids(9, 1), max_tokens=1, logprobs=3)
    assert second.logprobs == expected.logprobs


def test_scores_are_complete_on_a_cached_prefix(folder):
    llm, prompt = small(folder, 32), ids(200)
    llm.generate(prompt, max_tokens=1)
    assert llm.logits(prompt).tobytes() == cold(folder).logits(prompt).tobytes()
    scores = cold(folder).score(prompt)
    assert llm.score(prompt).tobytes() == scores.tobytes()
    for completion in llm.generate_batch([prompt] * 3, max_tokens=0, prompt_logprobs=0):
        assert [entry.logprob for entry in completion.prompt_logprobs] == pytest.approx(scores)


def test_threads_share_batches(folder):
    llm, results = small(folder, 32), {}

    def work(seed):
        results[seed] = llm.generate(ids(9, seed), max_tokens=40, **SAMPLED).token_ids

    threads = [threading.Thread(target=work, args=(seed,), daemon=True) for seed in range(6)]

    def start_all(_ids, _logits):
        for thread in threads:
            thread.start()
        while llm.stats().waiting < len(threads):
            threads[0].join(0.001)

    llm.generate(ids(3), max_tokens=1, logits_processor=start_all)
    for thread in threads:
        thread.join()
    assert llm.stats().steps == 1 + 40
    for seed in range(6):
        expected = cold(folder).generate(ids(9, seed), max_tokens=40, **SAMPLED)
        assert results[seed] == expected.token_ids
    assert_idle(llm)


def test_every_request_of_the_engine_ends_once(folder):
    llm = small(folder, 8, max_batch=2)
    engine = llm.engine
    assert engine.step() == []
    requests = [engine.submit(ids(5, seed), max_tokens=4, **SAMPLED) for seed in range(4)]
    engine.step()
    for request in (requests[0], requests[3], requests[0], -1):
        engine.cancel(request)
    done = finish(engine)
    ends = [(done[request].finish_reason, len(done[request].token_ids)) for request in requests]
    assert ends == [("cancelled", 1), ("length", 4), ("length", 4), ("cancelled", 0)]
    assert engine.step() == []
    assert_idle(llm)


@pytest.mark.parametrize("scored", [None, 0])
@pytest.mark.parametrize("length", [5, 40, 64])
def test_a_shift_keeps_the_first_tokens_and_the_latest(folder, length, scored):
    held, head, expected = ids(length), min(length, 16), []
    for _ in range(100):
        if len(held) == 64:
            held = held[:head] + held[-((64 - head) // 2) :]
        expected.append(int(cold(folder).logits(held)[-1].argmax()))
        held.append(expected[-1])
    params = {"max_tokens": 100, "ignore_eos": True, "overflow": "shift", "prompt_logprobs": scored}
    with small(folder, 2).context() as context:
        context.append(ids(length))
        assert context.generate(**params).token_ids == expected
        assert context.token_ids == held
