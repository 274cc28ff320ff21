"""Mistral: Llama with a sliding window, which later releases turn off."""

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Spec


def _read(config: Config) -> Spec:
    blocks = decoder.windowed(config, decoder.read_block(config), lambda _: True)
    return decoder.read_spec(config, blocks)


MISTRAL = Family(
    classes=("MistralForCausalLM",),
    defaults={
        **decoder.DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    read=_read,
    modules=decoder.MODULES,
)
