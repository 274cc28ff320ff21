"""KV that lives on the device: sharing, moving and saving it, and what crosses to the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_pairs import TOLERANCE, Recording, distance, ids, load

from kvdecode import SamplingParams

FORMS = ["paged", "shared"]


@pytest.fixture(params=[*FORMS, "shared export", "alternating export", "static export"])
def both(request, pair, models, exports):
    name, _, is_export = request.param.partition(" ")
    return pair(exports[name], rewrite=False) if is_export else pair(models["llama"], form=name)


def test_fork_and_rewind_stay_on_the_device(both):
    context = both.llm.context()
    context.append(ids(40, 3))
    before = both.downloaded
    fork = context.fork()
    fork.append([7])  # It copies the page that they share.
    # A row of logits at most, where a page of one cache would be more.
    assert both.downloaded - before <= 4 * both.runner.vocab_size
    context.append([8, 9])
    for each in (fork, context, fork):
        both.check_context(each)
    context.rewind(20)
    context.append(ids(9, 3))
    for each in (context, fork):
        both.check_context(each)


def test_a_prefix_is_reused(both):
    prefix = ids(both.runner.limits.page_tokens + 3, 4)
    both.check_batch(Recording(prefix + ids(9, 5), 2))
    both.check_batch(Recording(ids(9, 6), 2))
    later = both.check_batch(*(Recording(prefix + ids(9, seed), 3) for seed in (7, 8)))
    assert [c.cached_tokens >= len(prefix) - 3 for c in later] == [True, True]


def test_a_saved_context_is_restored_without_computing(both, tmp_path):
    context = both.llm.context()
    context.append(ids(40, 9))
    context.save(tmp_path / "context")
    both.check_batch(Recording(ids(40, 10), 2))
    computed = both.llm.stats().computed_tokens
    both.check_context(both.llm.restore(tmp_path / "context"))
    assert both.llm.stats().computed_tokens - computed <= 3


def test_the_cpu_restores_what_a_gpu_saved(pair, models, tmp_path):
    both = pair(models["llama"], precision="fp16")
    context = both.llm.context()
    context.append(ids(40, 9))
    context.save(tmp_path / "context")
    with load(models["llama"], "cpu", precision="fp16") as cpu:
        both.compare(cpu.restore(tmp_path / "context").logits(), both.cpu.logits(ids(40, 9))[-1])


@pytest.mark.parametrize("fault", ["one cache is lost", "keys are one place off"])
def test_the_tolerance_notices_a_fault(both, fault):
    context = both.llm.context()
    context.append(ids(40, 11))
    held = both.llm._loop.pool.held(context._sequence)
    kv = both.runner.read_kv(held)
    first = next(iter(kv))
    kv[first] = np.zeros_like(kv[first]) if "lost" in fault else np.roll(kv[first], 1, axis=0)
    assert both.runner.write_kv(held, kv)
    context.append([5])
    assert distance(context.logits(), both.cpu.logits(context.token_ids)[-1]) > 2 * TOLERANCE


def test_only_logits_come_to_the_host_while_decoding(both):
    engine, rows = both.llm.engine, 2
    for seed in range(rows):
        engine.submit(ids(33, seed), SamplingParams(max_tokens=12, ignore_eos=True))
    while both.llm.stats().generated_tokens < 3 * rows:
        engine.step()
    for _ in range(3):
        before = both.downloaded
        assert len(engine.step()) == rows
        row_bytes = (both.downloaded - before) / rows
        if both.runner._draw is not None and row_bytes == 0:  # CuPy drew the tokens.
            continue
        assert row_bytes == both.runner.vocab_size * (2 if both.runner.name == "alternating" else 4)


@pytest.mark.parametrize("form", FORMS)
def test_preempted_sequences_carry_on(pair, models, form):
    roomy = pair(models["llama"], form=form).runner
    page = roomy.limits.page_tokens
    # Three pages, and beside them a spare one or a bank of two.
    memory = (4 if form == "paged" else 5) * page * roomy.token_bytes
    both = pair(models["llama"], form=form, max_length=2 * page, kv_memory=memory)
    both.check_batch(*(Recording(ids(page - 3, seed), 7) for seed in range(3)))
    assert both.llm.stats().preemptions > 0
    assert both.llm.stats().kv_bytes <= memory


@pytest.mark.parametrize("form", FORMS)
def test_threads_share_a_model_and_a_device(pair, models, form):
    pairs = [pair(models[family], form=form) for family in ("llama", "gpt2")]

    def work(seed):
        pairs[seed % 2].check_batch(Recording(ids(9 + 7 * seed, seed), 5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("form", FORMS)
def test_a_device_sampler_gives_tokens_without_any_download(pair, models, form):
    both = pair(models["llama"], form=form)
    calls = []

    def draw(address, vocab, samplers):
        calls.append((address, vocab))
        return [sampler.top_k for sampler in samplers]

    both.runner._draw = draw
    params = [
        SamplingParams(top_k=k, max_tokens=count, ignore_eos=True)
        for k, count in ((11, 6), (12, 9))
    ]
    prompts = [ids(9, 0), ids(12, 0)]
    both.llm.generate_batch(prompts, params)  # The shared runner learns each output's shape.
    engine, tokens = both.llm.engine, {}
    requests = [engine.submit(*request) for request in zip(prompts, params, strict=True)]
    engine.step()
    before = both.downloaded
    for _ in range(8):
        for delta in engine.step():
            tokens.setdefault(delta.request_id, []).extend(delta.token_ids)
    assert [tokens[request] for request in requests] == [[11] * 5, [12] * 8]
    assert both.downloaded == before
    assert [vocab for address, vocab in set(calls) if address] == [both.runner.vocab_size]

    # Requests that need their logits on the host still get them.
    calls.clear()
    both.check_batch(Recording(ids(9, 1), 3))
    assert both.llm.generate(ids(9, 1), max_tokens=3, logprobs=1).logprobs
    assert calls == []


def test_the_default_sampler_draws_what_the_logits_say(both):
    prompt = ids(33, 12)
    tokens = both.llm.generate(prompt, max_tokens=6, temperature=0, ignore_eos=True).token_ids
    rows = both.cpu.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    shortfall = rows.max(-1) - rows[range(6), tokens]
    assert (shortfall < 4 * TOLERANCE * rows.std(-1)).all()
