"""The samples' residual stream, carried through the model as its matrices are rounded.

Each matrix is fitted to the inputs that it will really get: those that the rounded ones before it
give. Only the stream and one part of one layer are in memory.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from kvdecode.architectures.spec import EMBEDDING, POSITIONS, Layer
from kvdecode.builder.calibration.forward import ACTIVATIONS, attend, normalise
from kvdecode.builder.calibration.rounding import Rounding
from kvdecode.builder.calibration.workers import Run
from kvdecode.builder.matrix import Array, Rows, slabs
from kvdecode.builder.quantise import expand
from kvdecode.builder.weights import Weights

DAMPING = 0.01

Rounded = tuple[str, Rows]
Linear = Callable[[Array], Array]


class Stream:
    def __init__(self, exact: Weights, sequences: Sequence[Sequence[int]], run: Run) -> None:
        self._exact, self._spec, self._run = exact, exact.spec, run
        ends = list(accumulate(map(len, sequences)))
        self._sequences = [slice(*bounds) for bounds in pairwise([0, *ends])]
        self._x = self._look_up(EMBEDDING, np.concatenate(sequences))
        if self._spec.learned_positions:
            positions = np.concatenate([np.arange(len(ids)) for ids in sequences])
            self._x += self._look_up(POSITIONS, positions)

    def layers(self) -> Iterator[Rounded]:
        """Round each layer's matrices, in the order of `Spec.shapes`."""
        for index, layer in enumerate(self._spec.layers):
            at = f"layers.{index}"
            yield from self._add(f"{at}.output", (yield from self._attention(at, layer)))
            yield from self._add(f"{at}.down", (yield from self._mlp(at, layer)))

    def head(self, damping: float) -> Rounding:
        """How to round the output head, once the layers are done."""
        return Rounding(self._normalised("final_norm"), damping, self._run)

    def _attention(self, at: str, layer: Layer) -> Generator[Rounded, None, Array]:
        x = self._normalised(f"{at}.attention_norm")
        query, key, value = yield from self._linears(x, f"{at}.query", f"{at}.key", f"{at}.value")
        width = layer.heads * layer.head_size
        return self._map(lambda x: attend(query(x), key(x), value(x), layer), x, width)

    def _mlp(self, at: str, layer: Layer) -> Generator[Rounded, None, Array]:
        x, activate = self._normalised(f"{at}.mlp_norm"), ACTIVATIONS[layer.activation]
        if layer.gated:
            gate, up = yield from self._linears(x, f"{at}.gate", f"{at}.up")
            return self._map(lambda x: activate(gate(x)) * up(x), x, layer.mlp_width)
        (up,) = yield from self._linears(x, f"{at}.up")
        return self._map(lambda x: activate(up(x)), x, layer.mlp_width)

    def _add(self, module: str, x: Array) -> Iterator[Rounded]:
        (linear,) = yield from self._linears(x, module)

        def add(tokens: slice) -> None:
            self._x[tokens] += linear(x[tokens])

        self._run(add, self._sequences)

    def _linears(self, x: Array, *modules: str) -> Generator[Rounded, None, list[Linear]]:
        """Round the modules that read `x`, and return what they now compute."""
        rounding, linears = Rounding(x, DAMPING, self._run), []
        names = [f"{module}.weight" for module in modules]
        sizes = [self._exact.shapes[name][0] for name in names]
        parts = [self._exact.rows(name, 0, n).values for name, n in zip(names, sizes, strict=True)]
        stacked = rounding.round(np.concatenate(parts, dtype=np.float32))
        for module, bounds in zip(modules, pairwise([0, *accumulate(sizes)]), strict=True):
            rows = stacked.part(*bounds)
            yield f"{module}.weight", rows
            linears.append(self._linear(module, rows))
        return linears

    def _linear(self, module: str, rows: Rows) -> Linear:
        matrix, bias = expand(rows).T, self._bias(module)
        return lambda x: x @ matrix if bias is None else x @ matrix + bias

    def _normalised(self, module: str) -> Array:
        weight, bias = self._exact.vector(f"{module}.weight"), self._bias(module)
        result = self._map(lambda x: normalise(x, self._spec) * weight, self._x, self._spec.width)
        if bias is not None:
            result += bias
        return result

    def _bias(self, module: str) -> Array | None:
        name = f"{module}.bias"
        return self._exact.vector(name) if name in self._exact.shapes else None

    def _map(self, function: Callable[[Array], Array], x: Array, width: int) -> Array:
        result = np.empty((len(x), width), np.float32)

        def fill(tokens: slice) -> None:
            result[tokens] = function(x[tokens])

        self._run(fill, self._sequences)
        return result

    def _look_up(self, table: str, ids: Array) -> Array:
        result = np.empty((len(ids), self._spec.width), np.float32)
        for start, stop in slabs(*self._exact.shapes[table]):
            inside = (start <= ids) & (ids < stop)
            result[inside] = self._exact.rows(table, start, stop).values[ids[inside] - start]
        return result
