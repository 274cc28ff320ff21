"""Specs and tensor tables, against the models that transformers makes from the same configs."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import transformers
from checkpoints import tiny_gpt2, tiny_llama
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kvdecode.architectures import describe
from kvdecode.architectures.config import ACTIVATIONS
from kvdecode.errors import ModelError

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def spec_of(model_type, **config):
    return describe({"model_type": model_type, **config}, "config.json").spec


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (tiny_llama, {}),
        (tiny_llama, {"head_dim": 20, "attention_bias": True}),
        (tiny_llama, {"num_key_value_heads": 6, "mlp_bias": True}),
        (tiny_gpt2, {}),
        (tiny_gpt2, {"n_inner": 77}),
    ],
)
def test_the_table_names_every_tensor_of_the_model(tmp_path, make, config):
    model = make(tmp_path, **config)
    locations = describe(model.config.to_dict(), "config.json").locations.values()
    expected = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert {at.names[0]: at.shape for at in locations} == expected


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    explicit = transformers.AutoConfig.for_model(model_type).to_dict()
    assert spec_of(model_type) == spec_of(**explicit)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None, "head_dim": 80},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_theta": 500000.0, **LLAMA3}},
        {"rope_parameters": {"rope_theta": 300.0, "rope_type": "default"}, "rope_theta": 7.0},
    ],
)
def test_rotary_frequencies_match_transformers(config):
    config = {"max_position_embeddings": 131072, **config}
    expected = LlamaRotaryEmbedding(transformers.LlamaConfig(**copy.deepcopy(config))).inv_freq
    np.testing.assert_allclose(spec_of("llama", **config).layers[0].rotary, expected, rtol=3e-7)


@pytest.mark.parametrize("by_depth", [False, True])
@pytest.mark.parametrize("by_size", [False, True])
def test_gpt2_attention_scales_match_transformers(tmp_path, by_size, by_depth):
    model = tiny_gpt2(
        tmp_path, scale_attn_weights=by_size, scale_attn_by_inverse_layer_idx=by_depth
    )
    scales = [layer.attention_scale for layer in spec_of(**model.config.to_dict()).layers]
    assert scales == pytest.approx([block.attn.scaling for block in model.transformer.h])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_names_mean_what_they_do_in_transformers(name):
    x, functions = torch.linspace(-6, 6, 101), torch.nn.functional
    ours = {
        "silu": functions.silu(x),
        "relu": functions.relu(x),
        "gelu": functions.gelu(x),
        "gelu_tanh": functions.gelu(x, approximate="tanh"),
    }
    torch.testing.assert_close(ours[ACTIVATIONS[name]], transformers.activations.ACT2FN[name](x))


@pytest.mark.parametrize(
    ("model_type", "config", "named"),
    [
        ("bert", {}, 'model_type is "bert".*gpt2, llama'),
        (None, {}, "model_type is missing"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"n_head": 7}, "n_head"),
        ("gpt2", {"n_layer": "2"}, "n_layer"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(model_type, config, named):
    with pytest.raises(ModelError, match=f"^config.json: .*{named}"):
        spec_of(model_type, **config)


KEYS = sorted({*transformers.LlamaConfig().to_dict(), *transformers.GPT2Config().to_dict()})
SCALARS = st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=3)
VALUES = SCALARS | st.lists(SCALARS) | st.dictionaries(st.sampled_from(list(LLAMA3)), SCALARS)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(["llama", "gpt2"]), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3)
)
def test_any_json_gives_a_spec_or_a_model_error(model_type, config):
    with contextlib.suppress(ModelError):
        describe({"model_type": model_type, **config}, "config.json")
