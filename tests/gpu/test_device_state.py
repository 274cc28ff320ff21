"""KV that lives on the device: sharing, moving and saving it, and what crosses to the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_pairs import TOLERANCE, Recording, distance, ids, load
from samplers import sampler

from kvdecode import SamplingParams
from kvdecode.runtime import Row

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
        if both.runner.session.device.gpu.has_kernels and row_bytes == 8:  # It drew the tokens.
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


def test_running_ahead_is_right_and_wastes_no_step(pair, models):
    """Rows cross pages, end early and arrive late."""
    both = pair(models["llama"], form="paged")
    engine, runner, page = both.llm.engine, both.runner, both.runner.limits.page_tokens
    captured, prompts, results, was_ahead = runner.session.captured_runs, {}, {}, []

    def submit(prompt, count):
        settings = {"seed": count, "logprobs": runner.vocab_size, "ignore_eos": True}
        prompts[engine.submit(prompt, max_tokens=count, temperature=1, **settings)] = prompt

    for i in range(3):
        submit(ids(page - 3 - i, i), 4 + 3 * i)
    while len(results) < 4:
        results |= {it.request_id: it.completion for it in engine.step() if it.completion}
        was_ahead.append(runner.is_ahead)
        if len(was_ahead) == 5:
            submit(ids(9, 3), 5)
    assert was_ahead == [False, *[True] * 4, False, False, *[True] * 3, False]
    assert runner.session.captured_runs - captured == len(was_ahead) - 2  # Two had prompts.
    for request, prompt in prompts.items():
        got = [[it.top[i] for i in range(runner.vocab_size)] for it in results[request].logprobs]
        logits = both.cpu.logits(prompt + results[request].token_ids[:-1])[len(prompt) - 1 :]
        both.compare(got, logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


@pytest.mark.parametrize("change", ["token", "page"])
def test_a_step_that_ran_ahead_is_dropped_if_its_inputs_change(pair, models, change):
    both = pair(models["llama"], form="paged")
    runner, prompts = both.runner, [ids(9, 0), ids(9, 1)]
    greedy = sampler(temperature=0)
    runner.step([Row(prompt[:-1], 0, [page], 1) for page, prompt in enumerate(prompts)])
    runner.step([Row(prompts[1][-1:], 8, [1], 1)])
    [token] = runner.step_ahead([Row(prompts[0][-1:], 8, [0], 1, greedy)])
    assert runner.is_ahead
    if change == "page":
        runner.copy_page(1, 0, False)
    token += change == "token"
    runner.step([Row([token], 9, [0], 1)])
    both.compare(runner.logits[:1], both.cpu.logits([*prompts[change == "page"], token])[-1:])


def test_the_default_sampler_draws_what_the_logits_say(both):
    prompt = ids(33, 12)
    tokens = both.llm.generate(prompt, max_tokens=6, temperature=0, ignore_eos=True).token_ids
    rows = both.cpu.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    shortfall = rows.max(-1) - rows[range(6), tokens]
    assert (shortfall < 4 * TOLERANCE * rows.std(-1)).all()
