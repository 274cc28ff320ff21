"""Each family of models, as data: how to read its config, and where its tensors are stored."""

from kvdecode.models.families.gemma2 import GEMMA2
from kvdecode.models.families.gemma3 import GEMMA3, GEMMA3_TEXT
from kvdecode.models.families.gpt2 import GPT2
from kvdecode.models.families.gpt_neox import GPT_NEOX
from kvdecode.models.families.granite import GRANITE
from kvdecode.models.families.llama import LLAMA
from kvdecode.models.families.mistral import MISTRAL
from kvdecode.models.families.phi3 import PHI3
from kvdecode.models.families.qwen import QWEN2, QWEN3
from kvdecode.models.families.smollm3 import SMOLLM3

FAMILIES = {
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3_TEXT,
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "granite": GRANITE,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "smollm3": SMOLLM3,
}
"""By `model_type`."""
