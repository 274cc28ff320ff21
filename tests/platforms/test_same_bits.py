"""On each platform, a sequence has the same bits whatever else changes."""

import numpy as np
import pytest
from portable import STORED

from kvdecode import LLM, SamplingParams

SAMPLED = {"temperature": 1.2, "top_p": 0.95, "seed": 7, "max_tokens": 10, "ignore_eos": True}
MODELS = ["bf16", "int8", "int4", "rotated-int6", "foreign"]
MODELS += sorted(path.name for path in STORED.glob("layers-*/"))


def tokens(count):
    return np.random.default_rng(count).integers(3, 200, count).tolist()


def trace(llm, others=()):
    """Its decoding crosses into a new page and a new segment of attention."""
    rows = []
    watched = SamplingParams(logits_processor=lambda _, row: rows.append(row.copy()), **SAMPLED)
    params = [SamplingParams(max_tokens=3 + 4 * i) for i in range(len(others))]
    completion = llm.generate_batch([*others, tokens(250)], [*params, watched])[-1]
    return completion.token_ids, np.array(rows).tobytes()


@pytest.mark.parametrize("name", MODELS)
def test_alone_in_one_prompt_in_a_batch_in_chunks_on_threads_and_cached(name, isa):
    with LLM(STORED / name, threads=1, max_batch=1, prefix_cache=False) as llm:
        ids, bits = alone = trace(llm)
        assert llm.logits(tokens(250) + ids[:-1])[249:].tobytes() == bits
    with LLM(STORED / name, threads=3) as llm:
        llm._loop.scheduler.limits.step_tokens = 33
        assert trace(llm, [tokens(length) for length in (1, 40, 31, 5, 64)]) == alone
        assert trace(llm) == alone
        assert llm.stats().cached_tokens > 0


@pytest.mark.parametrize("kv_dtype", ["fp32", "fp16", "int16", "int8"])
def test_with_an_adapter_among_rows_without(kv_dtype, isa):
    with LLM(STORED / "bf16", adapters={"own": STORED / "adapter"}, kv_dtype=kv_dtype) as llm:
        tuned = SamplingParams(adapter="own", logprobs=3, **SAMPLED)
        plain = SamplingParams(logprobs=3, **SAMPLED)
        together = llm.generate_batch([tokens(20)] * 2, [tuned, plain])
        apart = [llm.generate(tokens(20), params) for params in (tuned, plain)]
    assert [each.logprobs for each in together] == [each.logprobs for each in apart]
    assert apart[0].logprobs != apart[1].logprobs
