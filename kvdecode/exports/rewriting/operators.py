"""The ONNX operators that exports work out shapes, masks and rotary tables with, in numpy.

Inputs are positional and attributes are keywords, so one that is not implemented is a TypeError.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from kvdecode.weights.formats import FLOATS
from kvdecode.weights.rows import SLAB_VALUES, Array

FLOAT_DTYPES = [format.dtype for format in FLOATS]

Operators = dict[str, Callable[..., Any]]


def _axes(axes: Any) -> Any:
    return None if axes is None else tuple(np.ravel(axes).tolist())


def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = shape.tolist()
    return x.reshape([size if size or allowzero else x.shape[i] for i, size in enumerate(sizes)])


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    cuts = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        cuts[axis] = slice(int(starts[i]), int(ends[i]), None if steps is None else int(steps[i]))
    return x[tuple(cuts)]


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    if split is None:
        split = [-(-x.shape[axis] // num_outputs)] * num_outputs
    return np.split(x, np.cumsum(split)[:-1], axis)


def _cast(x: Array, *, to: int, saturate: int = 1) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    is_weight = x.ndim == 2 and x.size > SLAB_VALUES and x.dtype in FLOAT_DTYPES
    return x if is_weight and dtype == np.float32 else x.astype(dtype, copy=False)


def _divide(a: Array, b: Array) -> Any:
    return np.sign(a) * np.sign(b) * (abs(a) // abs(b)) if a.dtype.kind in "iu" else a / b


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(
        x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        if noop_with_empty_axes and not _axes(axes):
            return x
        return reduce(x, axis=_axes(axes) or None, keepdims=bool(keepdims)).astype(x.dtype)

    return reduced


def _scatter(x: Array, indices: Array, updates: Array, *, reduction: bytes = b"none") -> Array:
    if reduction != b"none":
        raise ValueError("it has a reduction")
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _range(start: Array, end: Array, step: Array) -> Array:
    return np.arange(start.item(), end.item(), step.item(), dtype=end.dtype)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's own keywords must not pass for attributes."""
    return lambda *inputs: function(*inputs)


MOVES: Operators = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, *, axis=1: x.reshape(int(np.prod(x.shape[:axis])), -1),
    "Gather": lambda x, indices, *, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices, ...)],
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(_axes(axes)),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes)),
}
"""These only rearrange values."""

_UFUNCS: Operators = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cos": np.cos,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Where": np.where,
}

OPERATORS: Operators = {
    **MOVES,
    **{name: _plain(function) for name, function in _UFUNCS.items()},
    "Cast": _cast,
    "Constant": lambda **value: np.asarray(*value.values()),
    "ConstantOfShape": lambda shape, *, value=None: np.broadcast_to(
        np.float32(0) if value is None else value.reshape(()), tuple(shape)
    ),
    "CumSum": lambda x, axis: x.cumsum(axis.item(), x.dtype),
    "Div": _divide,
    "GatherND": lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))],
    "Max": lambda *inputs: functools.reduce(np.maximum, inputs),
    "Min": lambda *inputs: functools.reduce(np.minimum, inputs),
    "Pow": lambda x, power: (x.astype(np.float64) ** power).astype(x.dtype),
    "Range": _range,
    "ReduceMax": _reduction(np.max),
    "ReduceSum": _reduction(np.sum),
    "ScatterND": _scatter,
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Trilu": lambda x, k=0, *, upper=1: (np.triu if upper else np.tril)(x, np.asarray(k).item()),
}
