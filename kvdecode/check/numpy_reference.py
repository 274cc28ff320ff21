"""A built model's reference: one pass in numpy, over a slab of the weights at a time.

Models differ a hundredfold in what rounding does to them. So each sequence goes through twice,
exactly and in bf16, and the difference sets the tolerance.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from kvdecode.check.agreement import distances
from kvdecode.check.plan import Plan
from kvdecode.models.modules import Linear, Module, Norm, Place
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.calibration.numpy_ops import Lazy, NumpyOps
from kvdecode.weights.calibration.threads import Run, workers
from kvdecode.weights.formats import BF16
from kvdecode.weights.interface import Weights
from kvdecode.weights.low_rank import LowRank, Unmerged
from kvdecode.weights.rows import Array, slabs


def reference(
    weights: Weights, plan: Plan, threads: int, adapters: Sequence[Unmerged] = ()
) -> tuple[Array, float, float | None]:
    """The logits, and how far bf16 moves a usual row and, without experts, the worst."""
    with workers(threads) as run, np.errstate(all="ignore"):
        ops = _TwinOps(weights, plan, run, adapters)
        logits = ops.evaluate(weights.spec.forward(ops))
    starts = [0, *accumulate(map(len, plan.sequences))]
    rows = np.array([starts[sequence] + position for sequence, position in plan.places])
    noise = distances(logits[rows + starts[-1]], logits[rows])
    routes = any(isinstance(m, Linear) and m.experts > 1 for m in weights.spec.modules.values())
    return logits[rows], float(np.quantile(noise, 0.75)), None if routes else float(noise.max())


class _TwinOps(NumpyOps):
    """The plan's sequences, and then their twins, whose values are rounded after each operation."""

    def __init__(
        self, weights: Weights, plan: Plan, run: Run, adapters: Sequence[Unmerged]
    ) -> None:
        super().__init__(weights, plan.sequences * 2, run, self._expert)
        self._twins, self._columns = sum(map(len, plan.sequences)), plan.columns
        numbers = [plan.adapter_of(number) for number in range(len(plan.sequences))] * 2
        self._adapters = [
            (span, adapters[n - 1]) for span, n in zip(self._spans, numbers, strict=True) if n
        ]

    def norm(self, x: Lazy, norm: Norm) -> Lazy:
        return self._rounded(super().norm(x, norm))

    def attend(self, qkv: Lazy, attention: Attention, at: Place) -> Lazy:
        return self._rounded(super().attend(qkv, attention, at))

    def add(self, stream: Lazy, branch: Lazy, scale: float) -> Lazy:
        return self._rounded(super().add(stream, branch, scale))

    def linear(
        self, x: Lazy, modules: Sequence[Linear], activation: Activation | None = None
    ) -> Lazy:
        inputs = self.evaluate(x)
        products = [self._product(inputs, module) for module in modules]
        if activation is None:
            return self._held(np.hstack(products))
        up = products[1] if products[1:] else np.ones_like(products[0])
        return self._rounded(self.gate(self._held(up), self._held(products[0]), activation))

    def _product(self, inputs: Array, module: Linear) -> Array:
        """Of the head, only the plan's columns."""
        name = module.weight if module.weight in self._weights.shapes else EMBEDDING
        spans = (
            self._columns if module.weight == HEAD else [slice(*s) for s in slabs(*module.shape)]
        )
        parts: dict[int, Array] = {}

        def multiply(span: slice) -> None:
            parts[span.start] = inputs @ self._weights.rows(name, span.start, span.stop).floats().T

        self._run(multiply, spans)
        product: Array = np.hstack([parts[span.start] for span in spans])
        columns = np.r_[*spans]
        for tokens, own in self._adapted(module):
            product[tokens] *= 1 if own.gains is None else own.gains[columns]
            product[tokens] += inputs[tokens] @ own.down.T @ own.up[columns].T
        product += self._bias(module)
        return product

    def _look_up(self, table: Module, ids: Array) -> Array:
        rows = super()._look_up(table, ids)
        for tokens, own in self._adapted(table):
            rows[tokens] *= 1 if own.gains is None else own.gains
            rows[tokens] += own.down.T[ids[tokens]] @ own.up.T
        return rows

    def _adapted(self, module: Module) -> Iterator[tuple[slice, LowRank]]:
        for tokens, adapter in self._adapters:
            if own := adapter.modules.get(module.name):
                yield tokens, own

    def _expert(self, inputs: Array, modules: Sequence[Linear], expert: int) -> list[Array]:
        """One that no token chose is not read."""

        def matrix(module: Linear) -> Array:
            outputs = module.shape[0] // module.experts
            values, first = np.zeros((outputs, module.shape[1]), np.float32), expert * outputs

            def read(span: slice) -> None:
                rows = self._weights.rows(module.weight, first + span.start, first + span.stop)
                values[span] = rows.floats()

            self._run(read, [slice(*span) for span in slabs(*values.shape) if len(inputs)])
            return values

        return [*map(matrix, modules)]

    def _held(self, values: Array) -> Lazy:
        return self._rounded(Lazy(values.shape[1], values.__getitem__))

    def _rounded(self, x: Lazy) -> Lazy:
        def of(span: slice) -> Array:
            if span.start < self._twins:
                return x.of(span)
            return x.of(span).astype(BF16.dtype).astype(np.float32)

        return Lazy(x.width, of)
