"""Specs and tensor tables, against the models that transformers makes from the same configs."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import transformers
from checkpoints import FAMILIES, longrope, tiny, tiny_gpt2
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from kvdecode.errors import ModelError
from kvdecode.models import describe
from kvdecode.models.config import ACTIVATIONS

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def spec_of(model_type, **config):
    return describe({"model_type": model_type, **config}, "config.json").spec


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        *((model_type, {}) for model_type in FAMILIES),
        ("llama", {"head_dim": 20, "attention_bias": True}),
        ("llama", {"num_key_value_heads": 6, "mlp_bias": True}),
        ("gpt2", {"n_inner": 77}),
        ("gpt_neox", {"attention_bias": False}),
        # Each family heeds both of these flags, one or none.
        *((name, {"attention_bias": True, "mlp_bias": True}) for name in FAMILIES),
    ],
)
def test_the_table_names_every_tensor_of_the_model(tmp_path, model_type, config):
    model = tiny(model_type, tmp_path, **config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    locations = describe(model.config.to_dict(), "config.json").locations.values()
    places = [[at, *filter(None, [at.other])] for at in locations]
    found = [{n: at.shape for at in each for n in at.names if n in shapes} for each in places]
    assert all(found)
    assert {name: shape for each in found for name, shape in each.items()} == shapes


@pytest.mark.parametrize(
    "model_type", [*FAMILIES, "gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe"]
)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    explicit = transformers.AutoConfig.for_model(model_type).to_dict()
    assert spec_of(model_type) == spec_of(**explicit)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma3_text", {"rope_theta": 5e5, "rope_local_base_freq": 300.0}),
        ("gemma3_text", {"sliding_window_pattern": 4, "rope_scaling": LINEAR}),
        ("gemma3", {"text_config": {"sliding_window": 1024, "rope_scaling": LINEAR}}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("mistral", {"sliding_window": None, "rope_theta": 1e6}),
        ("phi3", {"max_position_embeddings": 131072, **longrope(4096, 48)}),
        ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 2047}),
        ("qwen2", {"num_key_value_heads": None, "sliding_window": 100, "max_window_layers": 0}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 21}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 64}),
    ],
)
def test_a_config_of_transformers_4_means_what_5_makes_of_it(model_type, config):
    newer = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config)).to_dict()
    assert spec_of(model_type, **config) == spec_of(**newer)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None, "head_dim": 80},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_theta": 500000.0, **LLAMA3}},
        {"rope_parameters": {"rope_theta": 300.0, "rope_type": "default"}, "rope_theta": 7.0},
        {"rope_scaling": YARN, "rope_theta": 1e6},
        {"rope_scaling": YARN, "original_max_position_embeddings": 512},
        {"rope_scaling": {**YARN, "factor": None, "truncate": False}},
        {"rope_scaling": {**YARN, "beta_fast": 16, "beta_slow": 2, "attention_factor": 1.3}},
        {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": {"type": "yarn", "factor": 0.5}},
        longrope(4096, 64),
        longrope(131072, 64),
    ],
)
def test_rotary_frequencies_match_transformers(config):
    config = {"max_position_embeddings": 131072, **config}
    expected = LlamaRotaryEmbedding(transformers.LlamaConfig(**copy.deepcopy(config)))
    rotary = spec_of("llama", **config).blocks[0].mixer.rotary
    np.testing.assert_allclose(rotary.frequencies, expected.inv_freq, rtol=3e-7)
    assert rotary.scale == pytest.approx(expected.attention_scaling, rel=1e-12)
    expected(torch.zeros(1), torch.tensor([[131071]]))
    np.testing.assert_allclose(rotary.at_length(131072), expected.inv_freq, rtol=3e-7)


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_early_phi3_configs_have_other_names_for_longrope(name):
    config = {"max_position_embeddings": 131072, **longrope(4096, 48)}
    early = config | {"rope_scaling": config["rope_scaling"] | {"type": name}}
    assert spec_of("phi3", **early) == spec_of("phi3", **config)
    assert spec_of("phi3", **early).blocks[0].mixer.rotary.long[0] == 4096


@pytest.mark.parametrize("by_depth", [False, True])
@pytest.mark.parametrize("by_size", [False, True])
def test_gpt2_attention_scales_match_transformers(tmp_path, by_size, by_depth):
    model = tiny_gpt2(
        tmp_path, scale_attn_weights=by_size, scale_attn_by_inverse_layer_idx=by_depth
    )
    scales = [block.mixer.scale for block in spec_of(**model.config.to_dict()).blocks]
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
        ("bert", {}, 'model_type is "bert".*gpt2, .*llama'),
        (None, {}, "model_type is missing"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "axial"}}, "axial"),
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
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("llama", {"rope_theta": 1}, "rope_theta"),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}, "layer_types.*linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types.*each of 32 layers"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("smollm3", {"no_rope_layers": [2] * 36}, "no_rope_layers"),
        ("phi3", longrope(64, 47), "short_factor.*48 numbers"),
        ("phi3", {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ("gemma2", {"attn_logit_softcapping": 0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ("gemma3_text", {"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ("gemma3", {"text_config": {"hidden_activation": "mish"}}, "text_config.*mish"),
        ("gemma3", {"text_config": {"is_causal": False}}, "text_config.*is_causal"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("gpt_neox", {"num_attention_heads": 7}, "num_attention_heads"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"n_head": 7}, "n_head"),
        ("gpt2", {"n_layer": "2"}, "n_layer"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(model_type, config, named):
    with pytest.raises(ModelError, match=f"^config.json: .*{named}"):
        spec_of(model_type, **config)


KEYS = sorted(
    {key for name in FAMILIES for key in transformers.AutoConfig.for_model(name).to_dict()}
    | {"rope_scaling", "rope_theta", "rotary_pct", "sliding_window_pattern", "text_config"}
)
SCALARS = st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=3)
VALUES = SCALARS | st.lists(SCALARS) | st.dictionaries(st.sampled_from(list(LLAMA3)), SCALARS)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([*FAMILIES, "gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe"]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3),
)
def test_any_json_gives_a_spec_or_a_model_error(model_type, config):
    with contextlib.suppress(ModelError):
        describe({"model_type": model_type, **config}, "config.json")
