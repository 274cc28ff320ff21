"""Tiny models that between them take every path through a GPU graph and through calibration."""

import re
from functools import partial

from checkpoints import FAMILIES, GPU_LLAMA, longrope, tiny, tiny_mxfp4

SHORT_LENGTH = 45
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_WIDE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}

MODELS = {name: partial(tiny, name) for name in FAMILIES} | {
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

_EVEN = {**GPU_LLAMA, "intermediate_size": 64}
EVEN_EXPERTS = {  # Their widths suit the MoE and QMoE operators, which the odd ones' do not.
    "even mixtral": partial(tiny, "mixtral", **_EVEN),
    "even lfm2_moe": partial(tiny, "lfm2_moe", **_EVEN, moe_intermediate_size=64),
    "even qwen3_moe": partial(tiny, "qwen3_moe", **_EVEN, moe_intermediate_size=64, head_dim=16),
    "even gpt_oss": partial(tiny, "gpt_oss", **_EVEN, head_dim=16),
    "mxfp4": partial(tiny_mxfp4, **_EVEN, head_dim=16),
}


def _wide_gemma4(folder):
    """Its scores are not scaled, so the real one keeps them small with its norms of the keys."""
    model = tiny("gemma4_unified_text", folder, **GPU_LLAMA, head_dim=256, global_head_dim=512)
    for name, weight in model.named_parameters():
        if "k_norm" in name:
            weight *= 0.1
    model.save_pretrained(folder)
    return model


EXTREMES = {
    "wide gemma4": _wide_gemma4,
    "no attention": partial(tiny, "granitemoehybrid", layer_types=["mamba"] * 3, use_cache=False),
}
ALL = MODELS | EVEN_EXPERTS | EXTREMES
PAGED = [name for name in MODELS if not re.match("qwen3_(5|next)|lfm2|granitemoehybrid", name)]
"""Those without recurrent layers."""


def exact_at(precision, name, folder):
    """Save a model whose matrices that precision holds exactly: each block has the same scale."""
    model = ALL[name](folder)
    if precision == "auto":
        return model
    for key, weight in model.named_parameters():
        if weight.ndim >= 2 and not re.search(r"conv\.conv|bias|router|gate\.weight", key):
            matrix = weight.mT if "gpt_oss" in name and weight.ndim == 3 else weight
            is_int8 = precision == "int8" or "embed_tokens" in key or "lm_head" in key
            steps, edge = (256, 127) if is_int8 else (16, -8)
            matrix.copy_((matrix * steps).round().clamp(1 - abs(edge), abs(edge) - 1) / steps)
            matrix[..., ::32] = edge / steps
    model.save_pretrained(folder)
    return model
