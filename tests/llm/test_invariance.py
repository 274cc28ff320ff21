"""A sequence's logits and samples are bit-identical, whatever else changes."""

import numpy as np
import pytest
import torch
from checkpoints import tiny
from references import PRECISIONS, tokens

from kvdecode import LLM, SamplingParams

PROMPT = tokens(250)  # decoding from here crosses into a new page and a new attention segment
SAMPLED = {"temperature": 1.2, "top_p": 0.95, "seed": 7, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It has a window, caps, and norms after attention and the MLP."""
    folder = tmp_path_factory.mktemp("gemma")
    return folder, tiny("gemma2", folder, sliding_window=125)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its blocks are whole, so they are rotated, and `auto` finds 16-bit weights."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return folder, tiny("llama", folder, dtype=torch.bfloat16, **sizes)


@pytest.fixture(
    params=[
        *(("llama", precision) for precision in PRECISIONS),
        ("gpt2", "fp32"),
        ("gpt2", "int8"),
        ("gemma", "int8"),
        ("wide", "auto"),
        ("wide", "int6"),
    ],
    ids="-".join,
)
def load(request, isa):
    family, precision = request.param
    folder, _ = request.getfixturevalue(family)
    return lambda **options: LLM(folder, precision=precision, **{"threads": 1} | options)


def trace(llm, before=(), after=()):
    """The tokens sampled after `PROMPT` and the bits of their logits, amid other prompts."""
    seen = []
    watched = SamplingParams(logits_processor=lambda _, row: seen.append(row.copy()), **SAMPLED)
    params = [SamplingParams(max_tokens=3 + 4 * i) for i in range(len(before) + len(after))]
    params[len(before) : len(before)] = [watched, SamplingParams(**SAMPLED)]
    completions = llm.generate_batch([*before, PROMPT, PROMPT, *after], params)
    first, second = completions[len(before) : len(before) + 2]
    assert first.token_ids == second.token_ids
    assert len(seen) == SAMPLED["max_tokens"]
    return first.token_ids, np.array(seen).tobytes()


def test_decoding_alone_gives_the_logits_of_one_long_prompt(load):
    llm = load(max_batch=1, prefix_cache=False)
    ids, bits = trace(llm)
    assert llm.logits(PROMPT + ids[:-1])[len(PROMPT) - 1 :].tobytes() == bits
    assert llm.generate(PROMPT, **SAMPLED | {"seed": 8}).token_ids != ids


def test_neighbours_change_nothing(load):
    others = [tokens(length, seed=length) for length in (1, 140, 31, 5, 33, 64, 2, 9, 17, 3, 4, 6)]
    alone = trace(load(max_batch=1, prefix_cache=False))
    for before, after in [(others[:1], []), (others[:5], others[5:])]:
        assert trace(load(prefix_cache=False), before, after) == alone


def test_the_chunk_size_changes_nothing(load):
    llm = load(prefix_cache=False)
    expected = llm.logits(PROMPT).tobytes(), trace(llm)
    for size in (1, 5, 33, 128):
        llm._loop.scheduler.limits.step_tokens = size
        steps = llm.stats().steps
        assert llm.logits(PROMPT).tobytes() == expected[0]
        assert llm.stats().steps - steps >= (len(PROMPT) - 1) // size
        assert trace(llm) == expected[1]


def test_the_thread_count_changes_nothing(load):
    results = []
    for threads in (1, 2, 5):
        with load(threads=threads) as llm:
            results.append((llm.logits(PROMPT).tobytes(), trace(llm)))
    assert results[0] == results[1] == results[2]


def test_a_cached_prefix_changes_nothing(load):
    llm = load()
    llm.generate(PROMPT[:140], max_tokens=3)
    assert llm.generate(PROMPT[:200], max_tokens=1).cached_tokens == 128
    assert trace(llm) == trace(load(prefix_cache=False))


@pytest.mark.parametrize("kv_dtype", ["fp32", "fp16", "int16", "int8"])
def test_unused_cache_cells_are_never_read(load, kv_dtype):
    options = {"kv_dtype": kv_dtype, "kv_memory": "1MiB", "threads": 2}
    poisoned = load(**options)
    for layer in range(2):
        for page in range(poisoned.stats().pages):
            poisoned._loop.runner.native.page(layer, page)[:] = 0xFF  # NaN as any float
    assert trace(poisoned) == trace(load(**options))
