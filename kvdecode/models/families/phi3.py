"""Phi-3, Phi-3.5 and Phi-4: fused projections, partial rotary positions and LongRoPE."""

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.rotary import rope_section
from kvdecode.models.spec import Spec


def _read(config: Config) -> Spec:
    section = rope_section(config)
    if section.get("rope_type", section.get("type")) in ("su", "yarn"):  # LongRoPE's early names
        config = config.with_values(rope_scaling={**section, "rope_type": "longrope"})
    config = config.with_values(layer_types=None)  # In transformers, every layer has the window.
    block = decoder.read_block(config, partial=True)
    return decoder.read_spec(config, decoder.windowed(config, block, lambda _: True))


PHI3 = Family(
    classes=("Phi3ForCausalLM",),
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    read=_read,
    modules={
        **decoder.MODULES,
        "layers.{}.query": "model.layers.{}.self_attn.qkv_proj",
        "layers.{}.key": "model.layers.{}.self_attn.qkv_proj",
        "layers.{}.value": "model.layers.{}.self_attn.qkv_proj",
        "layers.{}.gate": "model.layers.{}.mlp.gate_up_proj",
        "layers.{}.up": "model.layers.{}.mlp.gate_up_proj",
    },
)
