"""The back end for calibration: a model's operations in numpy, on whole sequences.

It asks for each matrix only when the samples reach it. So a matrix can be fitted to the inputs that
it will really get: those that the rounded ones before it give.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from kvdecode.models.modules import Linear, Module, Norm, Paged
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention
from kvdecode.weights.base import Weights
from kvdecode.weights.calibration.threads import Run
from kvdecode.weights.rows import Array, slabs


def _gelu(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + np.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)))
    return result


# numpy has no erf, and the tanh form is within 0.0005 of the exact GELU: ample for statistics.
_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": _gelu,
    "gelu_tanh": _gelu,
    "relu": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True)
class Lazy:
    """A value that is computed a sequence at a time, when it is needed. That bounds memory."""

    width: int
    of: Callable[[slice], Array]


class NumpyOps:
    """Implements `Ops`. `fit` gives the matrices to use for modules that read these inputs."""

    def __init__(
        self,
        weights: Weights,
        sequences: Sequence[Sequence[int]],
        run: Run,
        fit: Callable[[Array, Sequence[Linear]], list[Array]],
    ) -> None:
        self._weights, self._sequences, self._run, self._fit = weights, sequences, run, fit
        self._spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, sequences))])]

    def evaluate(self, x: Lazy) -> Array:
        """[tokens, width], with one sequence after another."""
        result = np.empty((self._spans[-1].stop, x.width), np.float32)
        self._run(lambda span: result.__setitem__(span, x.of(span)), self._spans)
        return result

    def embed(self, tokens: Module, scale: float, positions: Module | None) -> Lazy:
        x = self._look_up(tokens, np.concatenate(self._sequences))
        x *= scale
        if positions is not None:
            x += self._look_up(positions, np.concatenate([range(len(s)) for s in self._sequences]))
        return Lazy(x.shape[1], x.__getitem__)

    def norm(self, x: Lazy, norm: Norm) -> Lazy:
        normalise = self._normaliser(norm)
        return Lazy(x.width, lambda span: normalise(x.of(span)))

    def linear(
        self, x: Lazy, modules: Sequence[Linear], activation: Activation | None = None
    ) -> Lazy:
        inputs = self.evaluate(x)
        layers = list(zip(self._fit(inputs, modules), map(self._bias, modules), strict=True))

        def of(span: slice) -> Array:
            first, *rest = (inputs[span] @ matrix.T + bias for matrix, bias in layers)
            if activation is None:
                return np.concatenate([first, *rest], axis=1)
            return _ACTIVATIONS[activation](first) * (rest[0] if rest else 1)

        return Lazy(sum(module.shape[0] for module in modules[: 1 if activation else None]), of)

    def attend(self, qkv: Lazy, attention: Attention, state: Paged, norms: Sequence[Norm]) -> Lazy:
        size, normalisers = attention.head_size, [self._normaliser(norm) for norm in norms]
        cuts = np.cumsum([attention.heads, attention.kv_heads]) * size

        def of(span: slice) -> Array:
            parts = [np.ascontiguousarray(part) for part in np.split(qkv.of(span), cuts, axis=1)]
            for i, normalise in enumerate(normalisers):
                parts[i] = normalise(parts[i].reshape(-1, size))
            shape = span.stop - span.start, attention.kv_heads, -1, size
            query, key, value = (part.reshape(shape).transpose(1, 2, 0, 3) for part in parts)
            return _attend(query, key, value, attention, state.window)

        return Lazy(attention.heads * size, of)

    def add(self, stream: Lazy, branch: Lazy, scale: float) -> Lazy:
        total = Lazy(stream.width, lambda span: stream.of(span) + branch.of(span) * scale)
        return Lazy(stream.width, self.evaluate(total).__getitem__)

    def wanted(self, x: Lazy) -> Lazy:
        return x

    def logits(self, x: Lazy, scale: float, cap: float | None) -> Lazy:
        return Lazy(x.width, lambda span: _capped(x.of(span) * scale, cap))

    def _normaliser(self, norm: Norm) -> Callable[[Array], Array]:
        weight, bias = self._weights.vector(norm.weight), self._bias(norm)

        def normalise(x: Array) -> Array:
            if norm.kind == "layer":
                x = x - x.mean(axis=1, keepdims=True)
            unit = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm.epsilon)
            result: Array = unit * weight + bias
            return result

        return normalise

    def _bias(self, module: Module) -> Array | int:
        return self._weights.vector(module.bias) if module.has_bias else 0

    def _look_up(self, table: Module, ids: Array) -> Array:
        result = np.empty((len(ids), table.shape[1]), np.float32)
        for start, stop in slabs(*table.shape):
            inside = (start <= ids) & (ids < stop)
            result[inside] = self._weights.rows(table.weight, start, stop).values[
                ids[inside] - start
            ]
        return result


def _attend(
    query: Array, key: Array, value: Array, attention: Attention, window: int | None
) -> Array:
    """From position 0. All are [KV heads, heads of each, tokens, head size]."""
    tokens = query.shape[2]
    if rotary := attention.rotary:
        frequencies = np.array(rotary.at_length(tokens), np.float32)
        angles = np.outer(np.arange(tokens, dtype=np.float32), frequencies)
        cos, sin = (wave(angles) * rotary.scale for wave in (np.cos, np.sin))
        query, key = (_rotate(x, cos, sin) for x in (query, key))
    scores = _capped((query * attention.scale) @ key.swapaxes(2, 3), attention.score_cap)
    blocked = np.full((tokens, tokens), -np.inf, np.float32)
    scores += np.triu(blocked, 1) + np.tril(blocked, -min(window or tokens, tokens))
    scores -= scores.max(axis=3, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Array = scores @ value / scores.sum(axis=3, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second, still = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)


def _capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * np.tanh(x / cap)
