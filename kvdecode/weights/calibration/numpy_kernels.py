"""Attention, scans and routing in numpy, each on one whole sequence."""

import numpy as np

from kvdecode.models.parts import Attention, DeltaNet, Experts, Recurrence
from kvdecode.weights.rows import Array


def attended(
    query: Array, key: Array, value: Array, attention: Attention, sinks: Array | None
) -> Array:
    """From position 0. All are [KV heads, heads of each, tokens, head size]."""
    tokens = query.shape[2]
    if rotary := attention.rotary:
        frequencies = np.array(rotary.at_length(tokens), np.float32)
        angles = np.outer(np.arange(tokens, dtype=np.float32), frequencies)
        cos, sin = (wave(angles) * rotary.scale for wave in (np.cos, np.sin))
        query, key = (_rotate(x, cos, sin) for x in (query, key))
    if attention.growth:
        rate, period = attention.growth
        query = (
            query * (1 + rate * np.log1p(np.arange(tokens, dtype=np.float32) // period))[:, None]
        )
    scores = capped((query * attention.scale) @ key.swapaxes(2, 3), attention.score_cap)
    blocked = np.full((tokens, tokens), -np.inf, np.float32)
    scores += np.triu(blocked, 1) + np.tril(blocked, -min(attention.window or tokens, tokens))
    scores -= (most := scores.max(axis=3, keepdims=True))
    sums = np.exp(scores, out=scores).sum(axis=3, keepdims=True)
    if sinks is not None:
        sums += np.exp(sinks.reshape(len(query), -1, 1, 1) - most)
    mixed: Array = scores @ value / sums
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second, still = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)


def capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * np.tanh(x / cap)


def scanned(
    query: Array, key: Array, value: Array, kept: Array, gains: Array, part: Recurrence
) -> Array:
    """`kept` is the share of a head's matrix that stays, and `gains` multiply its update."""
    tokens, is_delta = len(value), isinstance(part, DeltaNet)
    query, key = (
        x.reshape(tokens, part.key_heads, 1, -1).repeat(part.heads // part.key_heads, axis=1)
        for x in (query, key)
    )
    if is_delta:
        query, key = (x / np.sqrt((x * x).sum(axis=3, keepdims=True) + 1e-6) for x in (query, key))
        query /= part.key_size**0.5
    value = value.reshape(tokens, part.heads, 1, -1)
    state = np.zeros((part.heads, part.key_size, part.value_size), np.float32)
    result = np.empty_like(value)
    for i in range(tokens):
        state *= kept[i, :, None, None]
        update = value[i] - key[i] @ state if is_delta else value[i]
        state += key[i].swapaxes(1, 2) * (update * gains[i, :, None, None])
        result[i] = query[i] @ state
    return result.reshape(tokens, -1)


def routed(
    scores: Array, part: Experts, bias: Array | None, scales: Array | None
) -> tuple[Array, Array]:
    """Each token's chosen experts, and their weights."""
    scores = scores * part.score_scale
    if part.weighing == "sigmoid":
        weights = 1 / (1 + np.exp(-scores))
    else:
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
    merits = weights if bias is None else weights + bias
    chosen = np.argsort(-merits, axis=1, kind="stable")[:, : part.chosen]
    weights = np.take_along_axis(weights, chosen, axis=1)
    if part.normalises:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-6 * (part.weighing == "sigmoid")
    return chosen, weights * part.weight_scale * (1 if scales is None else scales[chosen])
