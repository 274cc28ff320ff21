"""Tiny models that between them take every path through a GPU graph and through calibration."""

from functools import partial

from checkpoints import GPU_LLAMA, longrope, tiny

SHORT_LENGTH = 45
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_WIDE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}

ON_GPU = [
    "gemma2",
    "gemma3_text",
    "gpt_neox",
    "granite",
    "mistral",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
]

MODELS = {name: partial(tiny, name) for name in ON_GPU} | {
    # Heads of 16 and 32 are rotated by the attention kernels, and the families' odd ones before.
    "even gemma3": partial(tiny, "gemma3_text", **GPU_LLAMA, head_dim=16),
    "even qwen3 with yarn": partial(tiny, "qwen3", **GPU_LLAMA, head_dim=16, rope_scaling=_YARN),
    "even serial neox": partial(
        tiny, "gpt_neox", **_WIDE, rotary_pct=0.5, use_parallel_residual=False
    ),
    "partial longrope": partial(
        tiny, "phi3", **GPU_LLAMA, partial_rotary_factor=0.75, **longrope(SHORT_LENGTH)
    ),
}
