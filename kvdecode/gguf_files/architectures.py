"""From a GGUF file's metadata to the `config.json` of the same model.

What a file does not record is as llama.cpp assumes it, or else as the published models have it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvdecode.gguf_files.header import GgufTensor
from kvdecode.gguf_files.settings import ORIGINAL, GgufSettings
from kvdecode.models import describe
from kvdecode.models.config import Config
from kvdecode.models.families import FAMILIES
from kvdecode.models.families.decoder import FULL, SLIDING

_Values = dict[str, Any]
_KV_HEADS = "attention.head_count_kv"
_WINDOW = "attention.sliding_window"
_SIGMOID = 2
_STILL = 1e29
"""A frequency that is divided by more than this stands for none."""


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    where = str(next((tensor.path for tensor in tensors.values()), "The GGUF file"))
    read = Config(metadata, where).choice("general.architecture", _ARCHITECTURES)
    file = GgufSettings(metadata, tensors, where)
    config: _Values = read(file) | {
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    file.refuse_unheeded()
    config["architectures"] = [FAMILIES[config["model_type"]].classes[0]]
    describe(config, where)
    return config


def _sizes(file: GgufSettings, model_type: str) -> _Values:
    return {
        "model_type": model_type,
        "hidden_size": file.width,
        "num_hidden_layers": file.depth,
        "num_attention_heads": file.heads,
        "max_position_embeddings": file.context,
    }


def _decoder(file: GgufSettings, model_type: str) -> _Values:
    return _sizes(file, model_type) | {
        "intermediate_size": file.uniform("feed_forward_length", 0),
        "num_key_value_heads": file.uniform(_KV_HEADS, file.heads),
        "head_dim": file.head_size,
        "rms_norm_eps": file.keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": file.rope(),
        "attention_bias": file.has("attn_output.bias"),
        "mlp_bias": file.has("ffn_down.bias"),
    }


def _experts(file: GgufSettings, width: str = "moe_intermediate_size") -> _Values:
    usual = max(file.per_layer("feed_forward_length", 0))
    return {
        "num_local_experts": file.keys.count("expert_count"),
        "num_experts_per_tok": file.uniform("expert_used_count"),
        width: file.uniform("expert_feed_forward_length", usual),
        "norm_topk_prob": True,
    }


def _window(file: GgufSettings, default: int = 0) -> _Values:
    return {"sliding_window": file.keys.whole(_WINDOW, default) or None}


def _layer_types(flags: Sequence[int], when_set: str, otherwise: str = FULL) -> _Values:
    return {"layer_types": [when_set if flag else otherwise for flag in flags]}


def _alternating(file: GgufSettings, config: _Values, window: int = 0) -> _Values:
    file.keys.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | _window(file, window) | _layer_types(file.slides(2), SLIDING)


def _llama(file: GgufSettings) -> _Values:
    if file.keys.get("expert_count"):
        return _decoder(file, "mixtral") | _experts(file, "intermediate_size") | _window(file)
    return _decoder(file, "mistral" if file.keys.get(_WINDOW) else "llama") | _window(file)


def _mistral3(file: GgufSettings) -> _Values:
    config = _decoder(file, "mistral") | _window(file)
    if growth := file.optional("attention.temperature_scale"):
        config["model_type"] = "ministral3"
        config["rope_parameters"]["llama_4_scaling_beta"] = growth
        config["rope_parameters"].setdefault(ORIGINAL, file.original_context())
    return config


def _smollm3(file: GgufSettings) -> _Values:
    key, usual = "attention.rope_pattern", [int(index % 4 != 3) for index in range(file.depth)]
    rotates = usual if file.keys.get(key) is None else file.per_layer(key)
    return _decoder(file, "smollm3") | {"no_rope_layers": rotates}


def _phi3(file: GgufSettings) -> _Values:
    config = _decoder(file, "phi3") | _window(file)
    return config | {ORIGINAL: config["rope_parameters"].get(ORIGINAL, file.context)}


def _qwen3_5(file: GgufSettings, model_type: str = "qwen3_5_text") -> _Values:
    keys, key = file.keys, "attention.recurrent_layers"
    period, heads = keys.count("full_attention_interval", 4), keys.count("ssm.time_step_rank")
    usual = [(index + 1) % period for index in range(file.depth)]
    config: _Values = _decoder(file, model_type) | {
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
    }
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    recurrent = usual if keys.get(key) is None else file.per_layer(key)
    return config | _layer_types(recurrent, "linear_attention")


def _qwen3_5_moe(file: GgufSettings, model_type: str = "qwen3_5_moe_text") -> _Values:
    shared = file.keys.count("expert_shared_feed_forward_length")
    return _qwen3_5(file, model_type) | _experts(file) | {"shared_expert_intermediate_size": shared}


def _gemma(file: GgufSettings, model_type: str, layers_of_27b: int) -> _Values:
    """No file has the scale of the scores, which differs only in the largest model."""
    scalar = file.width // file.heads if file.depth == layers_of_27b else file.head_size
    return _decoder(file, model_type) | {"query_pre_attn_scalar": scalar}


def _gemma2(file: GgufSettings) -> _Values:
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    config = _alternating(file, _gemma(file, "gemma2", 46), 4096)
    return config | {key: file.keys.number(key, cap) for key, cap in caps.items()}


def _two_kinds_of_layer(file: GgufSettings, full_rope: _Values) -> _Values:
    local = {"rope_type": "default", "rope_theta": file.keys.number("rope.freq_base_swa", 1e4)}
    slides = file.slides(6) if file.keys.get(_WINDOW) else [False] * file.depth
    return {
        "rope_parameters": {FULL: full_rope, SLIDING: local},
        "final_logit_softcapping": file.optional("final_logit_softcapping"),
        **_window(file),
        **_layer_types(slides, SLIDING),
    }


def _gemma3(file: GgufSettings) -> _Values:
    config = _gemma(file, "gemma3_text", 62)
    return config | _two_kinds_of_layer(file, config["rope_parameters"])


def _gemma4(file: GgufSettings) -> _Values:
    keys, rope = file.keys, file.rope()
    if (divisors := rope.get("short_factor")) and max(divisors) > _STILL:
        turning = divisors.count(1)
        if all(divisor > _STILL for divisor in divisors[turning:]) and turning:
            share = {"partial_rotary_factor": turning / len(divisors)}
            rope = {"rope_type": "proportional", "rope_theta": rope["rope_theta"]} | share
    config = _sizes(file, "gemma4_text") | _two_kinds_of_layer(file, rope)
    kinds, local_size = config["layer_types"], file.size_of_heads("_swa", file.head_size)
    if kinds[-1] != FULL:
        keys.unsupported(f"{_WINDOW}_pattern", "Use a model whose last layer has no window.")
    keys.require("rope.dimension_count", file.head_size)
    keys.require("rope.dimension_count_swa", local_size)
    kv_heads, widths = file.per_layer(_KV_HEADS, file.heads), file.per_layer("feed_forward_length")
    first_full = {f"blk.{kinds.index(FULL)}.attn_{name}.weight" for name in ("v", "qkv")}
    config |= {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "num_key_value_heads": kv_heads[0],
        "head_dim": local_size,
        "per_layer_config": {
            str(index): {"head_dim": file.head_size, "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
            if kind == FULL
        },
        "attention_bias": file.has("attn_output.bias"),
        "attention_k_eq_v": first_full.isdisjoint(file.tensors),
        "num_kv_shared_layers": keys.whole("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.whole("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.tensor("token_embd.weight").shape[0],
    }
    if keys.get("expert_count"):
        config |= _experts(file) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _granite(file: GgufSettings) -> _Values:
    """The converter files a hybrid that has no Mamba layer under the other two architectures."""
    keys, attends = file.keys, file.per_layer(_KV_HEADS, file.heads)
    config = _decoder(file, "granite") | {
        "attention_multiplier": file.optional("attention.scale") or file.head_size**-0.5,
        "embedding_multiplier": file.optional("embedding_scale") or 1,
        "residual_multiplier": file.optional("residual_scale") or 1,
        "logits_scaling": file.optional("logit_scale") or 1,
    }
    if keys.get("expert_count"):
        config |= _experts(file, "intermediate_size") | {"model_type": "granitemoe"}
    shared = keys.whole("expert_shared_feed_forward_length", 0)
    rotates = keys.flag("rope.scaling.finetuned", True)
    if all(attends) and rotates and not shared:
        return config
    config |= _layer_types(attends, "attention", "mamba") | {
        "model_type": "granitemoehybrid",
        "num_local_experts": keys.whole("expert_count", 0),
        "shared_intermediate_size": shared or config["intermediate_size"],
        "position_embedding_type": "rope" if rotates else "nope",
    }
    if all(attends):
        return config
    return config | {
        "mamba_expand": keys.count("ssm.inner_size") // file.width,
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _lfm2(file: GgufSettings, model_type: str = "lfm2") -> _Values:
    config = _decoder(file, model_type) | {
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": file.keys.count("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
    }
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | _layer_types(file.per_layer(_KV_HEADS), FULL, "conv")


def _lfm2_moe(file: GgufSettings) -> _Values:
    file.keys.require("expert_gating_func", _SIGMOID)
    routing = {
        "num_dense_layers": file.keys.whole("leading_dense_block_count", 0),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": file.optional("expert_weights_scale") or 1,
    }
    return _lfm2(file, "lfm2_moe") | _experts(file) | routing


def _gpt_oss(file: GgufSettings) -> _Values:
    """Experts in MXFP4 among floats are the model as it is published."""
    config = _alternating(file, _decoder(file, "gpt_oss"), 128)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)
    types = {(n.endswith("_exps.weight"), tensor.type) for n, tensor in file.tensors.items()}
    if types <= {(True, "MXFP4"), (False, "F32"), (False, "F16"), (False, "BF16")}:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return config | _experts(file, "intermediate_size")


def _gpt2(file: GgufSettings) -> _Values:
    file.keys.require(_KV_HEADS, file.heads)
    return {
        "model_type": "gpt2",
        "n_embd": file.width,
        "n_layer": file.depth,
        "n_head": file.heads,
        "n_positions": file.context,
        "n_inner": file.tensor("blk.0.ffn_up.weight").shape[0],
        "layer_norm_epsilon": file.keys.number("attention.layer_norm_epsilon"),
    }


def _gpt_neox(file: GgufSettings) -> _Values:
    file.keys.require(_KV_HEADS, file.heads)
    return _sizes(file, "gpt_neox") | {
        "intermediate_size": file.uniform("feed_forward_length"),
        "layer_norm_eps": file.keys.number("attention.layer_norm_epsilon"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | file.rope(),
        "use_parallel_residual": file.keys.flag("use_parallel_residual", True),
        "attention_bias": file.has("attn_output.bias"),
    }


_ARCHITECTURES: dict[str, Callable[[GgufSettings], _Values]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda file: _decoder(file, "qwen2"),
    "qwen3": lambda file: _decoder(file, "qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": lambda file: _decoder(file, "qwen3_moe") | _experts(file),
    "qwen3next": lambda file: _qwen3_5_moe(file, "qwen3_next"),
    "qwen3vl": lambda file: _decoder(file, "qwen3"),
    "smollm3": _smollm3,
}
