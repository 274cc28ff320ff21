"""`kv_dtype="int8"`: a scale for each token and head, and every other promise unchanged."""

import numpy as np
import pytest
from checkpoints import tiny_llama
from references import logits_of, mean_kl, tokens

from kvdecode import LLM, NumericsError

PROMPT = tokens(300)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_stays_close_to_transformers(request, isa, family):
    folder, model = request.getfixturevalue(family)
    llm = LLM(folder, kv_dtype="int8")
    assert 1e-7 < mean_kl(logits_of(model, PROMPT), llm.logits(PROMPT)) < 1e-3


def test_it_takes_about_half_of_fp16(tmp_path):
    tiny_llama(tmp_path, head_dim=64)
    pages = [
        LLM(tmp_path, kv_dtype=kind, kv_memory="8MB").stats().pages for kind in ("int8", "fp16")
    ]
    assert 1.85 < pages[0] / pages[1] < 2


def test_chunks_and_threads_change_nothing(llama, isa):
    expected = LLM(llama[0], kv_dtype="int8", threads=1).logits(PROMPT)
    llm = LLM(llama[0], kv_dtype="int8", threads=3)
    for size in (1, 7):
        llm._loop.scheduler.limits.step_tokens = size
        np.testing.assert_array_equal(llm.logits(PROMPT), expected)


def test_a_saved_context_keeps_its_scales(llama, tmp_path):
    first, second = (LLM(llama[0], kv_dtype="int8") for _ in range(2))
    context = first.context()
    context.append(PROMPT)
    context.save(tmp_path / "context")
    np.testing.assert_array_equal(second.restore(tmp_path / "context").logits(), context.logits())
    assert second.stats().computed_tokens == 1


def test_integers_do_not_hide_an_overflow(tmp_path, isa):
    model = tiny_llama(tmp_path)
    model.model.layers[1].self_attn.v_proj.weight.data[3] = 3e38
    model.save_pretrained(tmp_path)
    with pytest.raises(NumericsError, match=r"value_scale\.1"):
        LLM(tmp_path, kv_dtype="int8").generate(PROMPT[:9], max_tokens=1)
