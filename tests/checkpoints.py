"""Tiny seeded checkpoints, saved by transformers, which is also the reference for their logits.

No tile divides their widths, and their values are large enough that a mistake in attention,
position, a norm or a bias moves the logits.
"""

import copy
import functools
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

VOCAB_SIZE = 311
MAX_LENGTH = 512
WINDOW = 37
TEMPLATE = (
    "{{ bos_token }}{{ title }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# A software GPU compiles shaders for each shape, slowly, so tests on a device share these two.
GPU_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPU_GPT2 = {"n_embd": 64, "n_head": 4, "n_inner": 104}

_SHARED = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
}
_UNPADDED = {**_DECODER, "pad_token_id": None}
_GEMMA = {**_UNPADDED, "head_dim": 20, "query_pre_attn_scalar": 14, "sliding_window": WINDOW}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 37}
_QWEN3_5 = {
    **_DECODER,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 20,
}
_QWEN3_5_MOE = {**_QWEN3_5, **_EXPERTS, "num_experts": 7, "shared_expert_intermediate_size": 29}
_LFM2 = {**_UNPADDED, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_GEMMA4 = {
    **_UNPADDED,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 12,
    "global_head_dim": 24,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 4.0,
}
_GRANITE = {
    **_DECODER,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_GRANITE_MOE = {**_GRANITE, "num_local_experts": 5, "num_experts_per_tok": 2}

FAMILIES = {
    "gemma4_text": {
        **_GEMMA4,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 10,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 37,
    },
    "gemma4_unified_text": {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        **_UNPADDED,
        "head_dim": 20,
        "sliding_window": WINDOW,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    },
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": {
        **_GRANITE_MOE,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "shared_intermediate_size": 29,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 11,
        "mamba_chunk_size": 32,
    },
    "lfm2": {**_LFM2, "block_multiple_of": 25},
    "lfm2_moe": {
        **_LFM2,
        **_EXPERTS,
        "num_experts": 7,
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
    },
    "ministral3": {
        **_UNPADDED,
        "head_dim": 20,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "mixtral": {**_DECODER, "num_local_experts": 4},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_moe": {**_DECODER, **_EXPERTS, "num_experts": 7, "head_dim": 20},
    "qwen3_next": {**_QWEN3_5_MOE, "mlp_only_layers": [1]},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 54, "n_layer": 2, "n_head": 3, "n_positions": MAX_LENGTH},
    "gpt_neox": {**_DECODER, "num_attention_heads": 3, "num_key_value_heads": 3},
    "granite": _GRANITE,
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "phi3": {**_UNPADDED, "sliding_window": WINDOW},
    "qwen2": _DECODER,
    "qwen3": {**_DECODER, "head_dim": 20},
    "smollm3": {**_UNPADDED, "no_rope_layer_interval": 2},
}
"""By `model_type`: a config in which what sets the family apart moves the logits."""


def tiny(model_type, folder: Path, *, seed=0, dtype=torch.float32, max_shard_size=None, **config):
    """Save a model and return it. `config` overrides the fields in `FAMILIES`."""
    fields = copy.deepcopy(_SHARED | FAMILIES[model_type] | config)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **fields), experts_implementation="eager"
    )
    return save(model, folder, seed, dtype, max_shard_size)


tiny_llama = functools.partial(tiny, "llama")
tiny_gpt2 = functools.partial(tiny, "gpt2")


def tiny_mxfp4(folder, **sizes):
    """A gpt-oss as it is published, with random MXFP4 experts. transformers widens them."""
    model = tiny("gpt_oss", folder, **{"hidden_size": 96, "intermediate_size": 64} | sizes)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        model.get_parameter(name).copy_(widened)
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def longrope(short_length, pairs=6):
    """Config fields for a Phi-3 that switches frequencies, with so many pairs that rotate."""
    return {
        "sliding_window": None,
        "original_max_position_embeddings": short_length,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + 0.1 * i for i in range(pairs)],
            "long_factor": [1.5 + 2.0 * i for i in range(pairs)],
        },
    }


def gains_of(model, module):
    """The weight of the RMS norm that a module reads, which int4 takes for its inputs' sizes."""
    norms = {
        r"self_attn\.[qkv]_proj": "input_layernorm",
        r"mlp\.(gate|up)_proj": "post_attention_layernorm",
        "lm_head": "model.norm",
    }
    for reader, norm in norms.items():
        if model.config.model_type == "llama" and re.search(reader, module):
            return model.get_submodule(re.sub(reader, norm, module)).weight.numpy()
    return None


def save(model, folder, seed=0, dtype=torch.float32, max_shard_size=None):
    """Only parameters take `dtype`, so after `model.float()` the rotary frequencies are exact."""
    generator = torch.Generator().manual_seed(seed)
    width = model.config.get_text_config().hidden_size
    less_one = re.match("gemma[23]|qwen3_(5|next)", model.config.model_type)  # They add the 1.
    buffers = [(n, b) for n, b in model.named_buffers() if re.search("scalar$|expert_bias$", n)]
    for name, parameter in [*sorted(model.named_parameters()), *buffers]:
        noise = torch.randn(parameter.shape, generator=generator)
        if "conv" in name and parameter.ndim == 3:
            values = 0.6 * noise
        elif parameter.ndim >= 2 and not name.endswith("bias"):
            values = noise * 1.3 / width**0.5
        elif name.endswith("A_log"):  # Some heads forget in a few tokens, and some in hundreds.
            values = torch.linspace(-5, 0, len(noise))
        else:
            adds_one = less_one and name.endswith("weight") and "linear_attn" not in name
            values = 0.2 * noise + bool(
                re.search(r"(weight|scale|scalar|\.D)$", name) and not adds_one
            )
        parameter.data = values.to(dtype)
    sharding = {} if max_shard_size is None else {"max_shard_size": max_shard_size}
    model.save_pretrained(folder, **sharding)
    return model.eval().requires_grad_(False)


def add_tokenizer(folder):
    """A byte-level one with a chat template, for a tiny model."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|turn|>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    corpus = "the cat sat on the mat and the dog ate a banana while user assistant system watched"
    tokenizer.train_from_iterator([corpus], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
