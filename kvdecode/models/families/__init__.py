"""Each family of models, as data: how to read its config, and where its tensors are stored."""

from kvdecode.models.families.gemma2 import GEMMA2
from kvdecode.models.families.gemma3 import GEMMA3_TEXT
from kvdecode.models.families.gemma4 import GEMMA4_TEXT, GEMMA4_UNIFIED_TEXT
from kvdecode.models.families.gpt2 import GPT2
from kvdecode.models.families.gpt_neox import GPT_NEOX
from kvdecode.models.families.gpt_oss import GPT_OSS
from kvdecode.models.families.granite import GRANITE, GRANITE_HYBRID, GRANITE_MOE
from kvdecode.models.families.lfm2 import LFM2, LFM2_MOE
from kvdecode.models.families.llama import LLAMA
from kvdecode.models.families.mistral import MINISTRAL3, MISTRAL, MIXTRAL
from kvdecode.models.families.phi3 import PHI3
from kvdecode.models.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from kvdecode.models.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from kvdecode.models.families.smollm3 import SMOLLM3

FAMILIES = {
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3_TEXT,
    "gemma4_text": GEMMA4_TEXT,
    "gemma4_unified_text": GEMMA4_UNIFIED_TEXT,
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "gpt_oss": GPT_OSS,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "granitemoehybrid": GRANITE_HYBRID,
    "lfm2": LFM2,
    "lfm2_moe": LFM2_MOE,
    "llama": LLAMA,
    "ministral3": MINISTRAL3,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_next": QWEN3_NEXT,
    "smollm3": SMOLLM3,
}
"""By `model_type`."""
