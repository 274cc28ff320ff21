"""Granite: Llama with multipliers on the embeddings, scores, residuals and logits."""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Spec


def _read(config: Config) -> Spec:
    layer = replace(
        decoder.read_layer(config, biases=["attention_bias", "mlp_bias"]),
        attention_scale=config.number("attention_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
    )
    return replace(
        decoder.read_spec(config, decoder.uniform(config, layer)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


GRANITE = Family(
    classes=("GraniteForCausalLM",), defaults=decoder.DEFAULTS, read=_read, modules=decoder.MODULES
)
