"""Qwen2 and 2.5, which add biases to Q, K and V, and Qwen3, which normalises Q and K."""

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Block, Spec

_DEFAULTS = {
    **decoder.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def _read_qwen2(config: Config) -> Spec:
    return _spec(config, decoder.read_block(config).with_mixer(qkv_bias=True))


def _read_qwen3(config: Config) -> Spec:
    block = decoder.read_block(config, biases=["attention_bias"])
    return _spec(config, block.with_mixer(qk_norm=True))


def _spec(config: Config, block: Block) -> Spec:
    """Most configs give a window and do not use it."""
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    whole = config.get("max_window_layers", 28)
    if type(whole) is not int:
        config.invalid("max_window_layers", "an integer")
    return decoder.read_spec(config, decoder.windowed(config, block, lambda index: index >= whole))


QWEN2 = Family(
    classes=("Qwen2ForCausalLM",), defaults=_DEFAULTS, read=_read_qwen2, modules=decoder.MODULES
)
QWEN3 = Family(
    classes=("Qwen3ForCausalLM",),
    defaults={**_DEFAULTS, "head_dim": 128},
    read=_read_qwen3,
    modules=decoder.MODULES,
)
