"""Tiny seeded checkpoints, saved by transformers, which is also the reference for their logits.

No tile divides their widths, and their values are large enough that a mistake in attention,
position, a norm or a bias moves the logits.
"""

import re
from pathlib import Path

import torch
import transformers

VOCAB_SIZE = 311
MAX_LENGTH = 512

# A software GPU compiles shaders for each shape, slowly, so tests on a device share these two.
GPU_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPU_GPT2 = {"n_embd": 64, "n_head": 4, "n_inner": 104}

_SHARED = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}


def tiny_llama(folder: Path, *, seed=0, dtype=torch.float32, max_shard_size=None, **config):
    """Save a Llama and return it. `config` overrides fields of `LlamaConfig`."""
    defaults = {
        "hidden_size": 72,
        "intermediate_size": 107,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": MAX_LENGTH,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHARED | defaults | config))
    return _save(model, folder, seed, dtype, max_shard_size)


def tiny_gpt2(folder: Path, *, seed=0, dtype=torch.float32, max_shard_size=None, **config):
    """Save a GPT-2 and return it. `config` overrides fields of `GPT2Config`."""
    defaults = {"n_embd": 54, "n_layer": 2, "n_head": 3, "n_positions": MAX_LENGTH}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**_SHARED | defaults | config))
    return _save(model, folder, seed, dtype, max_shard_size)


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


def _save(model, folder, seed, dtype, max_shard_size):
    """Only parameters take `dtype`, so after `model.float()` the rotary frequencies are exact."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            values = noise * 1.3 / model.config.hidden_size**0.5
        else:
            values = 0.2 * noise + (1 if name.endswith("weight") else 0)
        parameter.data = values.to(dtype)
    sharding = {} if max_shard_size is None else {"max_shard_size": max_shard_size}
    model.save_pretrained(folder, **sharding)
    return model.eval().requires_grad_(False)
