"""The model's arithmetic in numpy, on one sequence, for any spec."""

from collections.abc import Callable

import numpy as np

from kvdecode.architectures.spec import Activation, Layer, Spec
from kvdecode.builder.matrix import Array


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
    if spec.norm == "layer":
        x = x - x.mean(axis=1, keepdims=True)
    result: Array = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + spec.epsilon)
    return result


def attend(query: Array, key: Array, value: Array, layer: Layer) -> Array:
    """Causal attention from position 0. All are [tokens, heads x head size]."""
    tokens = len(query)
    query, key, value = (
        x.reshape(tokens, layer.kv_heads, -1, layer.head_size).transpose(1, 2, 0, 3)
        for x in (query, key, value)
    )
    if layer.rotary is not None:
        angles = np.outer(np.arange(tokens, dtype=np.float32), np.array(layer.rotary, np.float32))
        query, key = (_rotate(x, np.cos(angles), np.sin(angles)) for x in (query, key))
    scores = (query * layer.attention_scale) @ key.swapaxes(2, 3)
    scores += np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1)
    scores -= scores.max(axis=3, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Array = scores @ value / scores.sum(axis=3, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
