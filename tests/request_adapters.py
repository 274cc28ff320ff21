"""Adapters that peft writes for a tiny model, with peft's own logits."""

from dataclasses import dataclass
from pathlib import Path

import peft_adapters
import torch

HEAD_AND_EMBEDDING = ["embed_tokens", "lm_head"]
KINDS = {
    "all": {"r": 16, "target_modules": "all-linear"},
    "uneven": {
        "r": 3,
        "use_rslora": True,
        "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj", *HEAD_AND_EMBEDDING],
        "rank_pattern": {"v_proj": 37, "layers.1.mlp.up_proj": 20},
        "alpha_pattern": {"down_proj": 2},
    },
    "dora": {
        "r": 8,
        "use_dora": True,
        "target_modules": ["q_proj", "o_proj", "gate_proj", *HEAD_AND_EMBEDDING],
    },
}


@dataclass
class Tuned:
    folder: Path
    model: torch.nn.Module

    def logits(self, ids):
        return peft_adapters.logits_of(self.model, ids)


def tune(base, folder, seed=0, **config):
    """Its values are large enough to move the logits about as far as they are spread."""
    config |= {"lora_alpha": 4, "saves_embeddings": False}
    return Tuned(folder, peft_adapters.tune(base, folder, seed=seed, **config))


def tune_each(base, folder):
    """By name, with the base under None."""
    tuned = {name: tune(base, folder / name, **config) for name, config in KINDS.items()}
    return {None: Tuned(folder, base), **tuned}


def folders(tuned):
    return {name: each.folder for name, each in tuned.items() if name}
