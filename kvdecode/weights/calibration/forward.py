"""The model's arithmetic in numpy, on one sequence, for any spec."""

from collections.abc import Callable

import numpy as np

from kvdecode.models.spec import Activation, Layer, Spec
from kvdecode.weights.rows import Array


def _gelu(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + np.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))
    return result


# numpy has no erf, and the tanh form is within 0.0005 of the exact GELU: ample for statistics.
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu,
    "relu": lambda x: np.maximum(x, 0),
}


def normalise(x: Array, spec: Spec) -> Array:
    """The norm, before its weight and bias."""
    return _unit(x - x.mean(axis=1, keepdims=True) if spec.norm == "layer" else x, spec)


def normalise_heads(x: Array, weight: Array, spec: Spec) -> Array:
    result: Array = _unit(x.reshape(-1, len(weight)), spec) * weight
    return result.reshape(x.shape)


def attend(query: Array, key: Array, value: Array, layer: Layer, spec: Spec) -> Array:
    """Causal attention from position 0. All are [tokens, heads x head size]."""
    tokens = len(query)
    query, key, value = (
        x.reshape(tokens, layer.kv_heads, -1, layer.head_size).transpose(1, 2, 0, 3)
        for x in (query, key, value)
    )
    is_long = spec.short_length is not None and tokens > spec.short_length
    if frequencies := layer.long_rotary if is_long else layer.rotary:
        angles = np.outer(np.arange(tokens, dtype=np.float32), np.array(frequencies, np.float32))
        cos, sin = (wave(angles) * layer.rotary_scale for wave in (np.cos, np.sin))
        query, key = (_rotate(x, cos, sin) for x in (query, key))
    scores = (query * layer.attention_scale) @ key.swapaxes(2, 3)
    if layer.score_cap is not None:
        scores = layer.score_cap * np.tanh(scores / layer.score_cap)
    blocked = np.full((tokens, tokens), -np.inf, np.float32)
    scores += np.triu(blocked, 1) + np.tril(blocked, -min(layer.window or tokens, tokens))
    scores -= scores.max(axis=3, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Array = scores @ value / scores.sum(axis=3, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def _unit(x: Array, spec: Spec) -> Array:
    result: Array = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + spec.epsilon)
    return result


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second, still = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)
