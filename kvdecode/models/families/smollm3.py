"""SmolLM3: Llama in which some layers have no positions at all."""

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Spec


def _read(config: Config) -> Spec:
    interval = config.count("no_rope_layer_interval", 4)
    usual = [int((index + 1) % interval != 0) for index in range(decoder.depth(config))]
    rotates = config.per_layer("no_rope_layers", [0, 1], usual)  # despite its name
    slides = config.flag("use_sliding_window", False)
    block = decoder.read_block(config, biases=["attention_bias", "mlp_bias"])
    blocks = decoder.windowed(config, block, lambda index: slides and not rotates[index])
    blocks = [b if rotates[i] else b.with_mixer(rotary=None) for i, b in enumerate(blocks)]
    return decoder.read_spec(config, blocks)


SMOLLM3 = Family(
    classes=("SmolLM3ForCausalLM",),
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    read=_read,
    modules=decoder.MODULES,
)
