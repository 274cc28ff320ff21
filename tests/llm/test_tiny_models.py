"""Tiny models of every supported shape, against transformers."""

import copy

import numpy as np
import pytest
import torch
from checkpoints import gains_of, tiny_gpt2, tiny_llama
from references import PRECISIONS, logits_of, tokens
from scipy.special import log_softmax
from transformers.pytorch_utils import Conv1D

from kvdecode import LLM
from kvdecode.files import locate
from kvdecode.models.config import ACTIVATIONS
from kvdecode.weights import build, formats
from kvdecode.weights.quantise import convert

PROMPT = tokens(270)  # nine pages, and three attention segments
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = [
    (tiny_llama, {"attention_bias": True}),
    (tiny_llama, {"mlp_bias": True, "rms_norm_eps": 0.01}),
    (tiny_llama, {"tie_word_embeddings": True}),
    (tiny_llama, {"num_key_value_heads": 6}),
    (tiny_llama, {"num_key_value_heads": 1}),
    (tiny_llama, {"num_hidden_layers": 1}),
    *((tiny_llama, {"head_dim": size}) for size in (2, 16, 40, 128)),
    *((tiny_llama, {"hidden_act": name}) for name in ACTIVATIONS),
    (tiny_llama, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    (tiny_llama, {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    (tiny_llama, {"rope_parameters": LLAMA3}),
    (tiny_llama, {"max_shard_size": "50KB"}),
    (tiny_llama, {"dtype": torch.bfloat16}),
    (tiny_llama, {"dtype": torch.float16}),
    (tiny_gpt2, {"tie_word_embeddings": False}),
    (tiny_gpt2, {"n_head": 6, "n_inner": 41, "layer_norm_epsilon": 0.01}),
    (tiny_gpt2, {"scale_attn_weights": False}),
    (tiny_gpt2, {"scale_attn_by_inverse_layer_idx": True}),
    *((tiny_gpt2, {"activation_function": name}) for name in ACTIVATIONS),
    (tiny_gpt2, {"max_shard_size": "50KB", "dtype": torch.bfloat16}),
]


@pytest.fixture(params=["llama", "gpt2"])
def family(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("make", "config"), VARIANTS, ids=lambda value: getattr(value, "__name__", str(value)[:60])
)
def test_a_variant_matches_transformers(tmp_path, isa, make, config):
    model = make(tmp_path, **config).float()
    logits = LLM(tmp_path, kv_dtype="fp32", threads=1).logits(PROMPT)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, logits_of(model, PROMPT), atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_lose_less_than_an_fp16_cache(tmp_path, isa, dtype):
    expected = logits_of(tiny_llama(tmp_path, dtype=dtype).float(), PROMPT)
    with LLM(tmp_path, precision="fp32", kv_dtype="fp16") as exact, LLM(tmp_path) as fast:
        before, after = (rms(llm.logits(PROMPT) - expected).mean() for llm in (exact, fast))
    assert after < 2**0.5 * before


def stored_as(matrix, format, gains):
    format = formats.INT8 if format == "int8" else formats.PRECISIONS[format]  # none is rotated
    return torch.from_numpy(convert(matrix.numpy(), format, gains).floats())


def with_rounded_weights(model, precision):
    """A copy that holds the values which docs/models.md says this precision keeps."""
    model = copy.deepcopy(model)
    special = {}
    if precision.startswith("int"):
        special = {"model.embed_tokens": "int8", "lm_head": "int8", "transformer.wpe": "fp32"}
        if model.config.model_type == "gpt2":
            special |= {"transformer.wte": "fp16", "lm_head": "fp16"}
    for name, module in model.named_modules():
        gains = gains_of(model, name)
        if isinstance(module, Conv1D):
            module.weight.data = stored_as(module.weight.T.contiguous(), precision, gains).T
        elif isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.data = stored_as(module.weight, special.get(name, precision), gains)
    return model


def with_rounded_inputs(model, precision, isa):
    """A copy whose quantised layers round their inputs as csrc/kernels/prepared.h says."""

    def rounded_block(block, is_limited):
        pairs = torch.nn.functional.pad(block, (0, 32 - block.shape[-1])).unflatten(-1, (16, 2))
        bounded = torch.cat([block, pairs.sum(-1)], -1) if is_limited else block
        step = bounded.abs().amax(-1, keepdim=True) / 127
        return (block / step).round() * step

    def rounded(module, inputs):
        is_limited = isa == "avx2" and (precision == "int8" or module is model.lm_head)
        return torch.cat(
            [rounded_block(block, is_limited) for block in inputs[0].split(32, -1)], -1
        )

    model = copy.deepcopy(model)
    quantised = Conv1D if model.config.model_type == "gpt2" else torch.nn.Linear
    for module in model.modules():
        if isinstance(module, quantised):
            module.register_forward_pre_hook(rounded)
    return model


def rms(error):
    return np.sqrt((error**2).mean(axis=1))


@pytest.mark.parametrize(("kv_dtype", "bound"), [("fp32", 1e-4), ("fp16", 1e-2)])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_float_precisions_match_on_the_same_weights(family, isa, precision, kv_dtype, bound):
    folder, model = family
    llm = LLM(folder, precision=precision, kv_dtype=kv_dtype, threads=1)
    assert (llm.stats().precision, llm.stats().kv_dtype) == (precision, kv_dtype)
    expected = logits_of(with_rounded_weights(model, precision), PROMPT)
    np.testing.assert_allclose(llm.logits(PROMPT), expected, atol=bound)


@pytest.mark.parametrize("kv_dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_precisions_err_only_by_rounding_inputs(family, isa, precision, kv_dtype):
    folder, model = family
    logits = LLM(folder, precision=precision, kv_dtype=kv_dtype, threads=1).logits(PROMPT)
    model = with_rounded_weights(model, precision)
    exact = logits_of(model, PROMPT)
    rounded = logits_of(with_rounded_inputs(model, precision, isa), PROMPT)
    assert rms(logits - exact).mean() < 1.1 * rms(rounded - exact).mean()
    assert rms(logits - exact).max() < 2 * rms(rounded - exact).max()
    if kv_dtype == "fp32":
        # Later positions drift apart, once some value near a tie has been rounded the other way.
        assert np.median(rms(logits - rounded)[:9]) < 1e-5


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_built_folder_gives_the_logits_of_its_checkpoint(family, tmp_path, precision):
    build(locate(family[0]), tmp_path / "built", precision)
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    expected = LLM(family[0], precision=precision).logits(PROMPT)
    np.testing.assert_array_equal(LLM(moved).logits(PROMPT), expected)


@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_decoding_matches_transformers(family, isa, penalty):
    folder, model = family
    prompt, settings = PROMPT[:110], {"repetition_penalty": penalty}
    expected = model.generate(
        torch.tensor([prompt]), do_sample=False, min_new_tokens=40, max_new_tokens=40, **settings
    )[0, 110:].tolist()
    llm, settings = LLM(folder), settings | {"min_tokens": 40, "max_tokens": 40}
    assert llm.generate(prompt, **settings).token_ids == expected
    assert [id for delta in llm.stream(prompt, **settings) for id in delta.token_ids] == expected


def test_scores_and_logprobs_match_transformers(family):
    folder, model = family
    llm = LLM(folder)
    sampled = {"temperature": 2.0, "top_k": 9, "seed": 1, "ignore_eos": True, "max_tokens": 20}
    completion = llm.generate(PROMPT, logprobs=3, prompt_logprobs=3, **sampled)
    ids = PROMPT + completion.token_ids
    table = log_softmax(logits_of(model, ids), axis=1)[:-1]
    expected = table[np.arange(len(table)), ids[1:]]

    np.testing.assert_allclose(llm.score(ids), expected, atol=1e-4)
    assert llm.score(ids[:1]).shape == (0,)
    entries = completion.prompt_logprobs + completion.logprobs
    assert [entry.token_id for entry in entries] == ids[1:]
    np.testing.assert_allclose([entry.logprob for entry in entries], expected, atol=1e-4)
    for entry, row in zip(entries, table, strict=True):
        np.testing.assert_allclose(list(entry.top.values()), np.sort(row)[:-4:-1], atol=1e-4)
        np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=1e-4)
