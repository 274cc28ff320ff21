"""What transformers computes, and how far from it a result is."""

import numpy as np
import torch
from checkpoints import VOCAB_SIZE
from scipy.special import log_softmax

PRECISIONS = ["fp32", "fp16", "bf16", "int8", "int4"]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE - 1, count).tolist()


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def mean_kl(reference, logits):
    """The mean over positions of KL(reference || logits), a few rows at a time to save memory."""
    total = 0.0
    for start in range(0, len(reference), 32):
        p, q = (log_softmax(x[start : start + 32].astype(float), 1) for x in (reference, logits))
        total += (np.exp(p) * (p - q)).sum()
    return total / len(reference)
