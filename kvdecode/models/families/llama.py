"""Llama 2 and 3, and the models that share their `model_type`, such as SmolLM2."""

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Spec


def _read(config: Config) -> Spec:
    block = decoder.read_block(config, biases=["attention_bias", "mlp_bias"])
    return decoder.read_spec(config, decoder.uniform(config, block))


LLAMA = Family(
    classes=("LlamaForCausalLM", "LLaMAForCausalLM"),
    defaults=decoder.DEFAULTS,
    read=_read,
    modules=decoder.MODULES,
)
