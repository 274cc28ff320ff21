"""Adapters that peft writes, and the logits that it gives for them without merging."""

import copy
import json
import warnings

import peft
import torch

IDS = [*range(3, 300, 9), 1, 2]


def tune(base, folder, *, seed=0, size=0.1, saves_embeddings="auto", **config):
    """Save an adapter whose trained values are noise of this size, and return peft's model."""
    generator = torch.Generator().manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
        for name, values in sorted(model.named_parameters()):
            noise = size * torch.randn(values.shape, generator=generator)
            if "magnitude" in name:
                values.data.mul_(1 + noise)
            elif "lora_" in name:
                values.data.copy_(noise)
            elif values.requires_grad:
                values.data.add_(noise)
        model.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return model.eval()


def logits_of(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
