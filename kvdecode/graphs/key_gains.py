"""Factors that move size between queries and keys, for a cache of int8.

A key's rounding error is spread over its dimensions, and counts for most where queries are
largest. So those dimensions are enlarged in the key, and shrunk in the query. The sizes are
guessed from the norms' weights, or in a model with biases, from those and the matrices.
"""

import numpy as np

from kvdecode.models.modules import Linear, Place
from kvdecode.models.parts import Attention
from kvdecode.weights.interface import Weights
from kvdecode.weights.rows import Array, slabs


def key_gains(weights: Weights, attention: Attention, at: Place) -> Array | None:
    """Powers of two, as [KV heads, head size]. None if they would all be 1."""
    heads, size = attention.kv_heads, attention.head_size
    if attention.qk_norm:
        squares = [np.square(weights.vector(n.weight), dtype=float) for n in attention.norms(at)]
        squares = [np.tile(each, heads) for each in squares]
    elif attention.qkv_bias:
        squares = [_output_squares(weights, module) for module in attention.inward(at)[:2]]
    else:
        return None
    squares = [each + 0.1 * np.median(each) + 1e-30 for each in squares]
    query, key = (each.reshape(heads, -1, size).mean(axis=1) for each in squares)
    if pairs := attention.rotary and attention.rotary.pairs:  # Rotation mixes the two of a pair.
        for each in (query, key):
            each[:, : 2 * pairs] = np.tile((each[:, :pairs] + each[:, pairs : 2 * pairs]) / 2, 2)
    powers = np.log2(query / key) / 4
    powers = np.rint(powers - powers.mean(axis=1, keepdims=True)).clip(-6, 6)
    return np.exp2(powers).astype(np.float32) if powers.any() else None


def _output_squares(weights: Weights, module: Linear) -> Array:
    """As they would be for independent inputs of size 1."""
    rows = (weights.rows(module.weight, *span).floats() for span in slabs(*module.shape))
    squares = np.concatenate([np.square(slab, dtype=float).sum(axis=1) for slab in rows])
    bias = weights.vector(module.bias) * np.resize(module.useful_bias, module.shape[0])
    total: Array = squares + np.square(bias, dtype=float)
    return total
