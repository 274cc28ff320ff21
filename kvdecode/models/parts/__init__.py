"""The mixers and feed-forwards that blocks are made of.

Each says once which modules it has, which state it keeps, and what it computes.
"""

from kvdecode.models.parts.attention import Attention
from kvdecode.models.parts.feed_forwards import Experts, LayerInput, Mlp, MlpBesideExperts
from kvdecode.models.parts.part import Part
from kvdecode.models.parts.recurrent import DeltaNet, Mamba2, Recurrence, ShortConv

__all__ = [
    "Attention",
    "DeltaNet",
    "Experts",
    "LayerInput",
    "Mamba2",
    "Mlp",
    "MlpBesideExperts",
    "Part",
    "Recurrence",
    "ShortConv",
]
