"""How far two right ways to feed the same tokens may differ, given an export's arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.weights.rows import Array

_SHARED_SCALES = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_COARSE = {"INT8", "UINT8", "INT4", "UINT4", "FLOAT8E4M3FN", "BFLOAT16"}


@dataclass(frozen=True)
class Noise:
    """Bounds on `distance` between right results."""

    usual: float
    most: float
    shares_scales: bool = False
    """Activations are rounded on one scale for a whole run, so every token sways the others."""


def expected_noise(graph: GraphIndex) -> Noise:
    if graph.ops & _SHARED_SCALES:
        return Noise(0.1, 0.7, shares_scales=True)
    kinds = {tensor.data_type for tensor in graph.constants.values() if len(tensor.dims) >= 2}
    types = {name for name, kind in TensorProto.DataType.items() if kind in kinds}
    types |= {port.dtype.upper() for port in graph.inputs.values() if len(port.dims) > 2}
    if types & _COARSE:
        return Noise(0.04, 0.3)
    if "FLOAT16" in types:
        return Noise(5e-3, 3e-2)
    return Noise(2e-5, 1e-3)


def distance(expected: Sequence[Array] | Array, got: Sequence[Array] | Array) -> float:
    """The largest difference between paired arrays or rows, as a share of their spread."""
    worst = 0.0
    for one, other in zip(expected, got, strict=True):
        one, other = one.astype(np.float64), other.astype(np.float64)
        if one.shape != other.shape or not np.isfinite(one + other).all():
            return float("inf")
        worst = max(worst, float(np.std(one - other) / (np.std(one) + 1e-30)))
    return worst
