"""Convert a tiny random checkpoint of each family with llama.cpp's own converter.

It writes this folder's GGUF files, which have no tokenizer, and transformers' logits for them:

    PYTHONPATH=tests:LLAMA:LLAMA/gguf-py python tests/weights/converted/make.py [NAME ...]

LLAMA is llama.cpp's source, as llama-cpp-python 0.3.38 has it. The configs keep to the
values that the converter records or that llama.cpp assumes.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from checkpoints import FAMILIES, longrope, tiny, tiny_mxfp4
from conversion import get_model_class

HERE = Path(__file__).parent
VOCAB_SIZE = 30
SMALLER = {
    "hidden_size": 24,
    "intermediate_size": 10,
    "num_attention_heads": 4,
    "moe_intermediate_size": 6,
    "shared_intermediate_size": 7,
    "shared_expert_intermediate_size": 7,
    "sliding_window": 9,
    "head_dim": 8,
    "global_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 4,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
GEMMA = {"query_pre_attn_scalar": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BIASES = {"attention_bias": True, "mlp_bias": True}
MAMBA = {"mamba_d_state": 5, "mamba_n_heads": 4}

# A name is a `model_type`, and then after a hyphen what is special.
CASES = {name: {} for name in FAMILIES} | {
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {
        "num_hidden_layers": 7, "layer_types": None, "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt2": {"n_embd": 12, "n_positions": 64, "n_ctx": 64},
    "gpt_neox": {"num_attention_heads": 3, "rotary_pct": 0.5},
    "gpt_neox-serial": {"num_attention_heads": 3, "use_parallel_residual": False},
    "gpt_oss": {"swiglu_limit": 7.0},
    "gpt_oss-mxfp4": {
        "swiglu_limit": 7.0, "hidden_size": 32, "intermediate_size": 64, "num_local_experts": 3,
    },
    "granite": BIASES,
    "granitemoehybrid": MAMBA,
    "granitemoehybrid-dense": MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid-attention": MAMBA | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["attention"] * 3,
        "position_embedding_type": "rope",
    },
    "lfm2": {"block_multiple_of": 5},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "llama-3": {
        "tie_word_embeddings": True, "head_dim": 16,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64},
    },
    "llama-fused": BIASES,
    "mistral": {"sliding_window": None},
    "phi3-long": longrope(20, 2) | {"partial_rotary_factor": 0.5, "num_attention_heads": 3}
    | {"num_key_value_heads": 1},
    "qwen3-yarn": {"rope_scaling": YARN | {"beta_fast": 8, "attention_factor": 1.3}},
    "qwen3_5_text-wide": {
        "num_hidden_layers": 1, "layer_types": ["linear_attention"], "hidden_size": 8,
        "linear_num_value_heads": 8, "linear_value_head_dim": 32,
    },
    "qwen3_5_moe_text-fused": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": {"mlp_only_layers": []},
}  # fmt: skip


def convert(name, folder):
    model_type = name.partition("-")[0]
    config = {key: size for key, size in SMALLER.items() if key in FAMILIES[model_type]}
    config |= {"vocab_size": VOCAB_SIZE, "dtype": torch.bfloat16} | CASES[name]
    if name.endswith("mxfp4"):
        model = tiny_mxfp4(folder, **config).float()
    else:
        model = tiny(model_type, folder, **config).float()
    vocab = {"model": {"vocab": [*range(VOCAB_SIZE)]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocab))  # Gemma's converter counts it.

    saved = json.loads((folder / "config.json").read_text())
    if model_type == "gpt_neox":  # The converter expects these as they were published.
        saved["rotary_pct"] = saved["rope_parameters"]["partial_rotary_factor"]
    if model_type == "granitemoehybrid":
        saved["layer_types"] = (FAMILIES[model_type] | config)["layer_types"]
        saved["mamba_d_head"] = 12
    converter = get_model_class(type(model).__name__.replace("Gemma4Unified", "Gemma4"))
    converter = getattr(converter, "Ministral3Model", converter)
    converter.no_mtp = True
    converter.set_vocab = lambda self: self._set_vocab_none()
    fuses = dict.fromkeys(["fuse_qkv", "fuse_gate_up_exps"], name.endswith("fused"))
    bf16, target = gguf.LlamaFileType.MOSTLY_BF16, HERE / f"{name}.gguf"
    converter(folder, bf16, target, hparams=saved, model_name=name, eager=True, **fuses).write()
    logits = model(torch.arange(VOCAB_SIZE)[None], use_cache=False).logits[0]
    np.save(target.with_suffix(".npy"), logits.numpy())


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            convert(name, Path(folder))
