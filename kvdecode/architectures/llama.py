"""Llama 2 and 3, and the models that share their `model_type`, such as SmolLM2."""

from kvdecode.architectures import decoder
from kvdecode.architectures.config import Config
from kvdecode.architectures.family import Family
from kvdecode.architectures.spec import Spec


def _read(config: Config) -> Spec:
    layer = decoder.read_layer(config, biases=["attention_bias", "mlp_bias"])
    return decoder.read_spec(config, decoder.uniform(config, layer))


LLAMA = Family(
    classes=("LlamaForCausalLM", "LLaMAForCausalLM"),
    defaults=decoder.DEFAULTS,
    read=_read,
    modules=decoder.MODULES,
)
