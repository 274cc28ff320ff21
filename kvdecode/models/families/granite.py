"""Granite: Llama with multipliers on the embeddings, scores, residuals and logits."""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Spec


def _read(config: Config) -> Spec:
    block = decoder.read_block(config, biases=["attention_bias", "mlp_bias"])
    block = block.with_mixer(scale=config.number("attention_multiplier", 1))
    block = replace(block, residual_scale=config.number("residual_multiplier", 1))
    return replace(
        decoder.read_spec(config, decoder.uniform(config, block)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


GRANITE = Family(
    classes=("GraniteForCausalLM",), defaults=decoder.DEFAULTS, read=_read, modules=decoder.MODULES
)
