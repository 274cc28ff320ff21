"""What transformers computes, and how far from it a result is."""

import numpy as np
import torch
from checkpoints import VOCAB_SIZE

PRECISIONS = ["fp32", "fp16", "bf16", "int8", "int4"]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE - 1, count).tolist()


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def row_kls(reference, logits):
    """KL(reference || logits) at each position, a few rows at a time to stay in the cache."""
    assert np.shape(reference) == np.shape(logits)
    parts, rows = [], max((1 << 17) // len(reference[0]), 1)
    for start in range(0, len(reference), rows):
        p, q = (
            torch.from_numpy(x[start : start + rows].astype(float)).log_softmax(1)
            for x in (reference, logits)
        )
        parts.append((p.exp() * (p - q)).sum(1))
    return torch.cat(parts).numpy()


def mean_kl(reference, logits):
    return row_kls(reference, logits).mean()
