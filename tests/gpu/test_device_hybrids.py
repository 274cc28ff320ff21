"""Recurrent state that lives on the device, through each feature that moves or rebuilds it."""

import numpy as np
import pytest
from device_pairs import TOLERANCE, Recording, distance, ids, load
from gpu_families import MODELS

from kvdecode.runtime import Device


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    MODELS["qwen3_5_text"](folder)
    return folder


@pytest.mark.parametrize("capture", [True, False], ids=["captured", "uncaptured"])
def test_batches_and_chunks(pair, hybrid, capture):
    both = pair(hybrid, capture=capture)
    both.check_conversation()
    assert len(both.runner.signature.states) == 4
    assert (both.runner.session.captured_runs > 0) == capture


def test_fork_and_rewind_stay_on_the_device(pair, hybrid):
    both = pair(hybrid)
    context = both.llm.context()
    context.append(ids(40, 3))
    before = both.downloaded
    fork = context.fork()
    fork.append([7])
    assert both.downloaded - before <= 4 * both.runner.vocab_size
    context.append([8, 9])
    for each in (fork, context, fork):
        both.check_context(each)
    for length in (35, 20):
        context.rewind(length)
        context.append(ids(9, 3))
        both.check_context(context)
    both.check_context(fork)


def test_a_prefix_is_reused(pair, hybrid):
    both, prefix = pair(hybrid), ids(64, 4)
    both.check_batch(Recording(prefix + ids(20, 5), 2))
    both.check_batch(Recording(ids(9, 6), 2))
    later = both.check_batch(*(Recording(prefix + ids(9, seed), 3) for seed in (7, 8)))
    assert [each.cached_tokens for each in later] == [64, 64]


def test_a_saved_context_is_restored_here_and_on_the_cpu(pair, hybrid, tmp_path):
    both = pair(hybrid, precision="fp16")
    context = both.llm.context()
    context.append(ids(40, 9))
    context.save(tmp_path / "context")
    both.check_batch(Recording(ids(40, 10), 2))
    computed = both.llm.stats().computed_tokens
    both.check_context(both.llm.restore(tmp_path / "context"))
    assert both.llm.stats().computed_tokens - computed <= 3
    with load(hybrid, "cpu", precision="fp16") as cpu:
        both.compare(cpu.restore(tmp_path / "context").logits(), both.cpu.logits(ids(40, 9))[-1])


def test_rejected_drafts_leave_no_trace(pair, hybrid):
    both, cycle = pair(hybrid, speculate="ngram"), ids(6, 0)
    recording = Recording(cycle * 3, 22)
    recording.tokens = [*cycle, *cycle[:3], 251, *cycle, *cycle[:4], 252, 253]
    both.check_batch(recording, Recording(ids(9, 1), 12))
    stats = both.llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_no_buffer_of_slots_outgrows_what_the_kernels_can_index(pair, hybrid, monkeypatch):
    most = 64 << 10
    monkeypatch.setattr(Device, "most_in_buffer", lambda _, item_bytes: most // item_bytes)
    both = pair(hybrid)
    largest = max(4 * np.prod(state.shape) for state in both.runner.signature.states)
    assert (both.runner.limits.slots + 1) * largest <= most
    both.check_batch(*(Recording(ids(9, seed), 3) for seed in range(8)))


@pytest.mark.parametrize("kind", ["conv", "scan"])
def test_the_tolerance_notices_a_lost_state(pair, hybrid, kind):
    both = pair(hybrid)
    context = both.llm.context()
    context.append(ids(40, 11))
    held = both.llm._loop.pool.held(context._sequence)
    kv = both.runner.read_kv(held)
    kv[f"state.layers.0.{kind}"] = np.zeros_like(kv[f"state.layers.0.{kind}"])
    assert both.runner.write_kv(held, kv)
    context.append([5])
    assert distance(context.logits(), both.cpu.logits(context.token_ids)[-1]) > 2 * TOLERANCE
