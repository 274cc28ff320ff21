"""Caches of integers: a scale for each token and head, and every other promise unchanged."""

from dataclasses import replace

import numpy as np
import pytest
from checkpoints import tiny_llama
from references import logits_of, mean_kl, tokens

from kvdecode import LLM, NumericsError
from kvdecode.context.saved import Saved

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


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its keys are long enough to rotate, and one dimension of each query is huge."""
    folder = tmp_path_factory.mktemp("uneven")
    model = tiny_llama(folder, head_dim=80, attention_bias=True)
    for layer in model.model.layers:
        for module, factor in ((layer.self_attn.q_proj, 256), (layer.self_attn.k_proj, 1 / 256)):
            module.weight.data[::40] *= factor
            module.bias.data[::40] *= factor
    model.save_pretrained(folder)
    return folder, model


def test_huge_queries_cost_it_no_precision(uneven):
    llm = LLM(uneven[0], kv_dtype="int8")
    assert mean_kl(logits_of(uneven[1], PROMPT), llm.logits(PROMPT)) < 1e-3


def saved(llm, path):
    with llm.context() as context:
        context.append(PROMPT)
        context.save(path)
        return context.logits()


@pytest.mark.parametrize("kv_dtype", ["int8", "int16"])
def test_a_saved_context_keeps_its_scales(uneven, tmp_path, kv_dtype):
    first, second = (LLM(uneven[0], kv_dtype=kv_dtype) for _ in range(2))
    expected = saved(first, tmp_path / "context")
    np.testing.assert_array_equal(second.restore(tmp_path / "context").logits(), expected)
    assert second.stats().computed_tokens == 1


def test_a_context_in_fp16_serves_a_cache_in_int16(llama, tmp_path):
    expected = saved(LLM(llama[0], kv_dtype="fp16"), tmp_path / "context")
    llm = LLM(llama[0], kv_dtype="int16")
    np.testing.assert_allclose(llm.restore(tmp_path / "context").logits(), expected, atol=5e-3)
    assert llm.stats().computed_tokens == 1


def test_keys_that_were_saved_without_a_rotation_get_one(tmp_path):
    model, path = tiny_llama(tmp_path, head_dim=80, attention_bias=True), tmp_path / "context"
    model.model.layers[0].self_attn.q_proj.bias.data[::40] = 9
    model.save_pretrained(tmp_path)
    expected = saved(LLM(tmp_path, kv_dtype="fp32"), path)
    context, kv = Saved.read(path), {}
    for name, values in context.kv.items():
        kv[name.replace(".", "_scale.")] = scales = abs(values).max(axis=2) / 127
        kv[name] = np.rint(values / scales[..., None]).astype(np.int8)
    replace(context, kv=kv).write(path)
    llm = LLM(tmp_path, kv_dtype="int8")
    assert mean_kl(expected[None], llm.restore(path).logits()[None]) < 1e-3
    assert llm.stats().computed_tokens == 1


def test_keys_with_other_gains_are_computed_again(uneven, tmp_path):
    expected = saved(LLM(uneven[0], kv_dtype="int8"), path := tmp_path / "context")
    context = Saved.read(path)
    replace(context, kv={**context.kv, "key_gains.1": 2 * context.kv["key_gains.1"]}).write(path)
    llm = LLM(uneven[0], kv_dtype="int8")
    np.testing.assert_array_equal(llm.restore(path).logits(), expected)
    assert llm.stats().computed_tokens == len(PROMPT)


def test_integers_do_not_hide_an_overflow(tmp_path, isa):
    model = tiny_llama(tmp_path)
    model.model.layers[1].self_attn.v_proj.weight.data[3] = 3e38
    model.save_pretrained(tmp_path)
    with pytest.raises(NumericsError, match=r"value_scale\.1"):
        LLM(tmp_path, kv_dtype="int8").generate(PROMPT[:9], max_tokens=1)
