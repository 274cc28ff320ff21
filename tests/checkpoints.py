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
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer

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

FAMILIES = {
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 54, "n_layer": 2, "n_head": 3, "n_positions": MAX_LENGTH},
    "gpt_neox": {**_DECODER, "num_attention_heads": 3, "num_key_value_heads": 3},
    "granite": {
        **_DECODER,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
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
        transformers.AutoConfig.for_model(model_type, **fields)
    )
    return save(model, folder, seed, dtype, max_shard_size)


tiny_llama = functools.partial(tiny, "llama")
tiny_gpt2 = functools.partial(tiny, "gpt2")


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
    gain = 0 if model.config.model_type.startswith("gemma") else 1  # Gemma adds the 1 itself
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            values = noise * 1.3 / width**0.5
        else:
            values = 0.2 * noise + (gain if name.endswith("weight") else 0)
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
