"""Factors that move size between queries and keys, for a cache of int8.

A key's rounding error is spread over its dimensions, and counts for most where queries are
largest. So those dimensions are enlarged in the key, and shrunk in the query. The sizes are
guessed from the norms' weights or the biases, which every precision stores alike.
"""

import numpy as np

from kvdecode.models.modules import Linear, Place
from kvdecode.models.parts import Attention
from kvdecode.weights.interface import Weights
from kvdecode.weights.rows import Array


def key_gains(weights: Weights, attention: Attention, at: Place) -> Array | None:
    """Powers of two, as [KV heads, head size]. None if they would all be 1."""
    heads, size = attention.kv_heads, attention.head_size
    if attention.qk_norm:
        squares = [np.square(weights.vector(n.weight), dtype=float) for n in attention.norms(at)]
        squares = [np.tile(each + 0.1 * np.median(each) + 1e-30, heads) for each in squares]
    elif attention.qkv_bias:
        squares = [_bias_squares(weights, module) + 1 for module in attention.inward(at)[:2]]
    else:
        return None
    query, key = (each.reshape(heads, -1, size).mean(axis=1) for each in squares)
    if pairs := attention.rotary and attention.rotary.pairs:  # Rotation mixes the two of a pair.
        for each in (query, key):
            each[:, : 2 * pairs] = np.tile((each[:, :pairs] + each[:, pairs : 2 * pairs]) / 2, 2)
    powers = np.log2(query / key) / 4
    powers = np.rint(powers - powers.mean(axis=1, keepdims=True)).clip(-6, 6)
    return np.exp2(powers).astype(np.float32) if powers.any() else None


def _bias_squares(weights: Weights, module: Linear) -> Array:
    useful = np.resize(module.useful_bias, module.shape[0])
    return np.square(weights.vector(module.bias) * useful, dtype=float)
