"""The samples' residual stream, carried through the model as its matrices are rounded.

Each matrix is fitted to the inputs that it will really get: those that the rounded ones before it
give. Only the stream and one part of one layer are in memory.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from kvdecode.models.spec import EMBEDDING, POSITIONS, Layer
from kvdecode.weights.base import Weights
from kvdecode.weights.calibration.forward import ACTIVATIONS, attend, normalise, normalise_heads
from kvdecode.weights.calibration.gptq import Rounding
from kvdecode.weights.calibration.threads import Run
from kvdecode.weights.quantise import expand
from kvdecode.weights.rows import Array, Rows, slabs

DAMPING = 0.01

Rounded = tuple[str, Rows]
Function = Callable[[Array], Array]


class Stream:
    def __init__(self, exact: Weights, sequences: Sequence[Sequence[int]], run: Run) -> None:
        self._exact, self._spec, self._run = exact, exact.spec, run
        ends = list(accumulate(map(len, sequences)))
        self._sequences = [slice(*bounds) for bounds in pairwise([0, *ends])]
        self._x = self._look_up(EMBEDDING, np.concatenate(sequences))
        self._x *= self._spec.embedding_scale
        if self._spec.learned_positions:
            positions = np.concatenate([np.arange(len(ids)) for ids in sequences])
            self._x += self._look_up(POSITIONS, positions)

    def layers(self) -> Iterator[Rounded]:
        """Round each layer's matrices, in the order of `Spec.shapes`."""
        for index, layer in enumerate(self._spec.layers):
            yield from self._layer(f"layers.{index}", layer)

    def head(self, damping: float) -> Rounding:
        """How to round the output head, once the layers are done."""
        return Rounding(self._normalised("final_norm"), damping, self._run)

    def _layer(self, at: str, layer: Layer) -> Iterator[Rounded]:
        x = yield from self._attention(at, layer)
        before = self._normalised(f"{at}.mlp_norm") if layer.parallel else None
        yield from self._add(f"{at}.output", x, f"{at}.attention_post_norm", layer)
        x = self._normalised(f"{at}.mlp_norm") if before is None else before
        x = yield from self._mlp(at, x, layer)
        yield from self._add(f"{at}.down", x, f"{at}.mlp_post_norm", layer)

    def _attention(self, at: str, layer: Layer) -> Generator[Rounded, None, Array]:
        x = self._normalised(f"{at}.attention_norm")
        query, key, value = yield from self._linears(x, f"{at}.query", f"{at}.key", f"{at}.value")
        if layer.qk_norm:
            query = self._with_head_norm(query, f"{at}.query_norm")
            key = self._with_head_norm(key, f"{at}.key_norm")
        width = layer.heads * layer.head_size
        return self._map(lambda x: attend(query(x), key(x), value(x), layer, self._spec), x, width)

    def _with_head_norm(self, linear: Function, module: str) -> Function:
        weight = self._exact.vector(f"{module}.weight")
        return lambda x: normalise_heads(linear(x), weight, self._spec)

    def _mlp(self, at: str, x: Array, layer: Layer) -> Generator[Rounded, None, Array]:
        activate = ACTIVATIONS[layer.activation]
        if layer.gated:
            gate, up = yield from self._linears(x, f"{at}.gate", f"{at}.up")
            return self._map(lambda x: activate(gate(x)) * up(x), x, layer.mlp_width)
        (up,) = yield from self._linears(x, f"{at}.up")
        return self._map(lambda x: activate(up(x)), x, layer.mlp_width)

    def _add(self, module: str, x: Array, post_norm: str, layer: Layer) -> Iterator[Rounded]:
        (linear,) = yield from self._linears(x, module)
        finish = self._norm(post_norm) if layer.post_norms else lambda x: x

        def add(tokens: slice) -> None:
            self._x[tokens] += finish(linear(x[tokens])) * layer.residual_scale

        self._run(add, self._sequences)

    def _linears(self, x: Array, *modules: str) -> Generator[Rounded, None, list[Function]]:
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

    def _linear(self, module: str, rows: Rows) -> Function:
        matrix, bias = expand(rows).T, self._bias(module)
        return lambda x: x @ matrix if bias is None else x @ matrix + bias

    def _normalised(self, module: str) -> Array:
        return self._map(self._norm(module), self._x, self._spec.width)

    def _norm(self, module: str) -> Function:
        weight, bias = self._exact.vector(f"{module}.weight"), self._bias(module)
        return lambda x: normalise(x, self._spec) * weight + (0 if bias is None else bias)

    def _bias(self, module: str) -> Array | None:
        name = f"{module}.bias"
        return self._exact.vector(name) if name in self._exact.shapes else None

    def _map(self, function: Function, x: Array, width: int) -> Array:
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
