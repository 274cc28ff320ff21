"""Adapters that peft writes for a tiny model, with peft's own logits."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path

import peft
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
        with torch.no_grad():
            return self.model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def tune(base, folder, seed=0, **config):
    """Its values are large enough to move the logits about as far as they are spread."""
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(lora_alpha=4, **config))
        for name, values in sorted(model.named_parameters()):
            noise = torch.randn(values.shape, generator=generator)
            if "magnitude" in name:
                values.data = values.data * (1 + 0.1 * noise)
            elif "lora_" in name:
                values.data = 0.1 * noise
        model.save_pretrained(folder, save_embedding_layers=False)
    return Tuned(folder, model.eval())


def tune_each(base, folder):
    """By name, with the base under None."""
    tuned = {name: tune(base, folder / name, **config) for name, config in KINDS.items()}
    return {None: Tuned(folder, base), **tuned}


def folders(tuned):
    return {name: each.folder for name, each in tuned.items() if name}
