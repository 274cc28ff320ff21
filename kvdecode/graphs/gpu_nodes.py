"""The small steps that the parts of a GPU graph are written in."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from onnx import helper

from kvdecode.graphs.gpu_weights import Matrix, add_floats, add_quantised, narrowed
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.graphs.writer import GraphWriter
from kvdecode.models.modules import Linear, Module
from kvdecode.models.ops import Activation
from kvdecode.weights.formats import BF16, BLOCK, FP32, PRECISIONS, Format
from kvdecode.weights.rows import Array

_ACTIVATIONS: dict[Activation, tuple[str, dict[str, Any]]] = {
    "silu": ("com.microsoft.QuickGelu", {"alpha": 1.0}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("com.microsoft.FastGelu", {}),
    "relu": ("Relu", {}),
    "sigmoid": ("Sigmoid", {}),
}
_CANCELLING = ("silu", "gelu_tanh", "sigmoid")
"""For a negative input, CUDA takes nearly 1 from 1 in the input's type. In bf16, that leaves SiLU
5% off at -3, and 50% at -5."""
_SWIGLU_SINCE = (1, 32)


class GpuNodes:
    """Values are names. Their first axes count tokens: one if the form is paged, or else two."""

    def __init__(self, graph: GraphWriter, target: GpuTarget) -> None:
        self.graph, self.weights, self.target = graph, graph.weights, target
        self.dtype = PRECISIONS[target.dtype]
        self.capturable = target.bounds or target.form == "shared"

    def op(self, kind: str, *inputs: str | Array, more: Sequence[str] = (), **fields: Any) -> str:
        """Returns its first output, and `more` names any others. An array is a constant."""
        domain, _, kind = kind.rpartition(".")
        name = f"{kind}.{len(self.graph.nodes)}"
        names = [
            given if isinstance(given, str) else self.graph.constant(f"{name}.input{i}", given)
            for i, given in enumerate(inputs)
        ]
        return self.graph.node(domain, kind, names, [name, *more], **fields)

    def vector(self, name: str, values: Array, dtype: Format) -> str:
        return self.graph.constant(name, narrowed(values, dtype, name))

    def weight(self, module: Module, dtype: Format) -> str:
        return self.vector(module.weight, self.weights.vector(module.weight), dtype)

    def cast(self, x: str, dtype: Format) -> str:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype.dtype))

    def scaled(self, x: str, factor: float, dtype: Format) -> str:
        if factor == 1:
            return x
        return self.op("Mul", x, narrowed(np.array([factor], np.float32), dtype, "multiplier"))

    def activated(self, x: str, activation: Activation | None, dtype: Format) -> str:
        if activation is None:
            return x
        if dtype == BF16 and activation in _CANCELLING:
            return self.cast(self.activated(self.cast(x, FP32), activation, FP32), dtype)
        kind, fields = _ACTIVATIONS[activation]
        return self.op(kind, x, **fields)

    def gated(
        self, x: str, widths: Sequence[int], activation: Activation, dtype: Format, factor: float
    ) -> str:
        """The first half, activated, times the second and the factor."""
        if activation == "silu" and factor == 1 and self.target.fuses_from(_SWIGLU_SINCE):
            return self.op("com.microsoft.SwiGLU", x, activation_alpha=1.0)
        gate, up = self.split(x, widths)
        return self.op(
            "Mul", self.activated(gate, activation, dtype), self.scaled(up, factor, dtype)
        )

    def reshaped(self, x: str, *sizes: int) -> str:
        """Give each token's values this shape."""
        tokens = [0] if self.target.form == "paged" else [0, 0]
        return self.op("Reshape", x, np.array([*tokens, *sizes], np.int64))

    def split(self, x: str, widths: Sequence[int]) -> list[str]:
        """For most widths CUDA's Split uploads a table, which a captured step must not."""
        if len(widths) == 1:
            return [x]
        if len(widths) == 3 or (len(widths) == 2 and widths[0] == widths[1]):
            more = [f"{x}.part{i}" for i in range(1, len(widths))]
            return [self.op("Split", x, np.array(widths, np.int64), more=more, axis=-1), *more]
        spans = pairwise(accumulate(widths, initial=0))
        return [self.op("Slice", x, *np.array([[a], [b], [-1]], np.int32)) for a, b in spans]

    def pick(self, x: str, columns: Array) -> str:
        """Rearrange the last axis."""
        return self.op("Gather", x, columns.astype(np.int32), axis=-1)

    def rms_norm(self, x: str, weight: str | Array, size: int, epsilon: float) -> str:
        """Of each run of `size` values."""
        runs, kind = self.reshaped(x, -1, size), "SimplifiedLayerNormalization"
        return self.reshaped(
            self.op(kind, runs, weight, axis=-1, epsilon=epsilon, stash_type=1), -1
        )

    def dtype_for(self, modules: Sequence[Linear]) -> Format:
        """Small and sensitive matrices, such as routers, are multiplied in float32."""
        return FP32 if modules[0].storage == "floats" else self.dtype

    def product(self, x: str, matrix: Matrix, dtype: Format, factor: float = 1.0) -> str:
        if matrix.is_quantised:
            return self._quantised_product(self.scaled(x, factor, dtype), matrix)
        if matrix.name in self.graph.initializers:  # a tied head
            self.graph.step_bytes += 2 * int(np.prod(matrix.shape))
        else:
            self.graph.step_bytes += add_floats(self.graph, matrix, dtype)
        return self._times(x, matrix.name, dtype, factor)

    def _times(self, x: str, matrix: str, dtype: Format, factor: float = 1.0) -> str:
        if self.target.provider == "cuda":
            # MatMul's own kernel, reading the matrix as it lies: a tied head needs no second copy.
            return self.op("com.microsoft.FusedMatMul", x, matrix, transB=1, alpha=float(factor))
        # ONNX Runtime folds this when it loads the graph.
        transposed = self.op("Transpose", matrix, perm=[1, 0])
        return self.op("MatMul", self.scaled(x, factor, dtype), transposed)

    def bias(self, modules: Sequence[Linear]) -> Array | None:
        return np.concatenate(biases) if (biases := self.graph.biases(modules)) else None

    def biased(self, x: str, modules: Sequence[Linear], dtype: Format, factor: float = 1.0) -> str:
        if (bias := self.bias(modules)) is None:
            return x
        name = "+".join(module.name for module in modules)
        return self.op("Add", x, self.vector(f"{name}.bias", bias * np.float32(factor), dtype))

    def _quantised_product(self, x: str, matrix: Matrix) -> str:
        (outputs, inputs), bits, group = matrix.shape, matrix.format.bits, matrix.format.group
        filled = inputs + -inputs % BLOCK
        shape = outputs, filled // group, group * bits // 8
        self.graph.step_bytes += add_quantised(self.graph, matrix, shape, self.dtype)
        if matrix.order is not None or filled > inputs:
            # The kernels want whole blocks. The extra weights are zero, so any input will do.
            x = self.pick(
                x, np.resize(np.arange(inputs) if matrix.order is None else matrix.order, filled)
            )
        fields: dict[str, Any] = {"K": filled, "N": outputs, "bits": bits, "block_size": group}
        product = self.op("com.microsoft.MatMulNBits", x, *matrix.tensors, **fields)
        if not matrix.format.minimum:
            return product
        shares = np.full((group, 1), 1 / group, self.dtype.dtype)
        means = self.reshaped(self.op("MatMul", self.reshaped(x, -1, group), shares), -1)
        return self.op("Add", product, self._times(means, matrix.minimums, self.dtype))
