"""The back end for calibration and for references: operations in numpy, on whole sequences.

It asks for each matrix only when the samples reach it. So a matrix can be fitted to the inputs that
it will really get: those that the rounded ones before it give.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kvdecode.models.modules import Linear, Module, Norm, Place, Taps
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention, Experts, Recurrence
from kvdecode.weights.calibration.numpy_kernels import attended, capped, routed, scanned
from kvdecode.weights.calibration.threads import Run
from kvdecode.weights.interface import Weights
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
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _activated(x: Array, activation: Activation | None) -> Array:
    return x if activation is None else _ACTIVATIONS[activation](x)


@dataclass
class Lazy:
    """A value that is computed a sequence at a time, when it is needed. That bounds memory."""

    width: int
    of: Callable[[slice], Array]
    is_product: bool = False
    """It holds its inputs and its matrices, which can go once it has been evaluated."""


class NumpyOps:
    """Implements `Ops`. `fit` gives the matrices to use for modules that read these inputs,
    or one expert's part of them.
    """

    def __init__(
        self,
        weights: Weights,
        sequences: Sequence[Sequence[int]],
        run: Run,
        fit: Callable[[Array, Sequence[Linear], int], list[Array]],
    ) -> None:
        self._weights, self._sequences, self._run, self._fit = weights, sequences, run, fit
        self._lent: dict[str, tuple[Lazy, list[Callable[[Array], Array]]]] = {}
        self._lenders = {getattr(block.mixer, "borrows", None) for block in weights.spec.blocks}
        self._spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, sequences))])]

    def evaluate(self, x: Lazy) -> Array:
        """[tokens, width], with one sequence after another."""
        result = np.empty((self._spans[-1].stop, x.width), np.float32)
        self._run(lambda span: result.__setitem__(span, x.of(span)), self._spans)
        if x.is_product:
            x.of, x.is_product = result.__getitem__, False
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
        layers = list(zip(self._fit(inputs, modules, 0), map(self._bias, modules), strict=True))

        def of(span: slice) -> Array:
            first, *rest = (inputs[span] @ matrix.T + bias for matrix, bias in layers)
            if activation is None:
                return np.concatenate([first, *rest], axis=1)
            return _ACTIVATIONS[activation](first) * (rest[0] if rest else 1)

        width = sum(module.shape[0] for module in modules[: 1 if activation else None])
        return Lazy(width, of, is_product=True)

    def split(self, x: Lazy, widths: Sequence[int]) -> list[Lazy]:
        def part(values: Array) -> Lazy:
            return Lazy(values.shape[1], values.__getitem__)

        return [*map(part, np.split(self.evaluate(x), np.cumsum(widths[:-1]), axis=1))]

    def gate(self, x: Lazy, by: Lazy, activation: Activation | None) -> Lazy:
        return Lazy(x.width, lambda span: x.of(span) * _activated(by.of(span), activation))

    def scale(self, x: Lazy, factor: float | Module) -> Lazy:
        number = self._vector(factor) if isinstance(factor, Module) else factor
        return Lazy(x.width, lambda span: x.of(span) * number)

    def attend(self, qkv: Lazy, attention: Attention, at: Place) -> Lazy:
        size, cache = attention.head_size, attention.cache(at)
        normalisers = [self._normaliser(norm) for norm in attention.norms(at)]
        cuts = np.cumsum([attention.heads, attention.kv_heads]) * size
        if at.index in self._lenders:
            qkv = Lazy(qkv.width, self.evaluate(qkv).__getitem__)
            self._lent[cache.name] = qkv, normalisers
        keyed = self._lent.get(cache.name)

        def of(span: slice) -> Array:
            parts = [np.ascontiguousarray(part) for part in np.split(qkv.of(span), cuts, axis=1)]
            if keyed and attention.borrows is not None:
                parts[1:] = np.split(keyed[0].of(span), cuts, axis=1)[1:]
            if attention.key_is_value:
                parts[2] = parts[1]
            for i, normalise in enumerate(
                normalisers[:1] + (keyed[1] if keyed else normalisers)[1:]
            ):
                parts[i] = normalise(parts[i])
            shape = span.stop - span.start, attention.kv_heads, -1, size
            query, key, value = (part.reshape(shape).transpose(1, 2, 0, 3) for part in parts)
            if attention.value_norm:
                value = value / np.sqrt((value * value).mean(axis=3, keepdims=True) + at.epsilon)
            return attended(query, key, value, attention, sinks)

        sinks = self._vector(attention.sinks(at))
        return Lazy(attention.heads * size, of)

    def convolve(self, x: Lazy, taps: Taps, activation: Activation | None) -> Lazy:
        weights, bias = self._weights.vector(taps.weight).reshape(x.width, -1), self._bias(taps)

        def of(span: slice) -> Array:
            history = np.pad(x.of(span), [(taps.taps - 1, 0), (0, 0)])
            latest = np.lib.stride_tricks.sliding_window_view(history, taps.taps, axis=0)
            return _activated(np.einsum("tck,ck->tc", latest, weights) + bias, activation)

        return Lazy(x.width, of)

    def scan(
        self,
        query: Lazy,
        key: Lazy,
        value: Lazy,
        decay: Lazy,
        rate: Lazy | None,
        part: Recurrence,
        at: Place,
    ) -> Lazy:
        bias, log, skip = map(
            self._vector, (part.decay_bias(at), part.decay_log(at), part.skip(at))
        )

        def of(span: slice) -> Array:
            steps = np.logaddexp(0, decay.of(span) + bias)
            kept = np.exp(-np.exp(log) * steps)
            gains = steps if rate is None else _activated(rate.of(span), "sigmoid")
            values = value.of(span)
            result = scanned(query.of(span), key.of(span), values, kept, gains, part)
            return result if skip is None else result + values * skip.repeat(part.value_size)

        return Lazy(part.value_width, of)

    def experts(self, x: Lazy, scores: Lazy, part: Experts, at: Place) -> Lazy:
        inputs = self.evaluate(x)
        bias, scales = map(self._vector, (part.choice_bias(at), part.expert_scales(at)))
        chosen, weights = routed(self.evaluate(scores), part, bias, scales)

        def products(rows: Array, modules: list[Linear], expert: int) -> list[Array]:
            biases = (
                np.reshape(self._bias(m), (part.count, -1))[expert] if m.has_bias else 0
                for m in modules
            )
            matrices = self._fit(rows, modules, expert)
            return [rows @ matrix.T + bias for matrix, bias in zip(matrices, biases, strict=True)]

        total = np.zeros_like(inputs)
        for expert in range(part.count):
            tokens, ranks = np.nonzero(chosen == expert)
            gate, up = products(inputs[tokens], part.gate_and_up(at), expert)
            if part.clamp:
                alpha, limit = part.clamp
                gate = np.minimum(gate, limit)
                hidden = gate * _activated(alpha * gate, "sigmoid") * (up.clip(-limit, limit) + 1)
            else:
                hidden = _activated(gate, part.activation) * up
            (result,) = products(hidden, [part.down(at)], expert)
            total[tokens] += result * weights[tokens, ranks, None]
        return Lazy(x.width, total.__getitem__)

    def add(self, stream: Lazy, branch: Lazy, scale: float) -> Lazy:
        total = Lazy(stream.width, lambda span: stream.of(span) + branch.of(span) * scale)
        return Lazy(stream.width, self.evaluate(total).__getitem__)

    def wanted(self, x: Lazy) -> Lazy:
        return x

    def logits(self, x: Lazy, scale: float, cap: float | None) -> Lazy:
        return Lazy(x.width, lambda span: capped(x.of(span) * scale, cap))

    def _normaliser(self, norm: Norm) -> Callable[[Array], Array]:
        weight, bias = self._weights.vector(norm.weight), self._bias(norm)

        def normalise(x: Array) -> Array:
            shape, x = x.shape, x.reshape(-1, norm.group or norm.shape[0])
            if norm.kind == "layer":
                x = x - x.mean(axis=1, keepdims=True)
            unit = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + norm.epsilon)
            result: Array = unit.reshape(-1, len(weight)) * weight + bias
            return result.reshape(shape)

        return normalise

    def _vector(self, module: Module | None) -> Any:
        return module and self._weights.vector(module.weight)

    def _bias(self, module: Module) -> Array | int:
        return self._weights.vector(module.bias) if module.has_bias else 0

    def _look_up(self, table: Module, ids: Array) -> Array:
        result = np.empty((len(ids), table.shape[1]), np.float32)
        for start, stop in slabs(*table.shape):
            inside = (start <= ids) & (ids < stop)
            if inside.any():
                rows = self._weights.rows(table.weight, start, stop)
                result[inside] = rows.floats()[ids[inside] - start]
        return result
