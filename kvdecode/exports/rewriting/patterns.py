"""Recognise the parts that every decoder is made of, each from its result back to its input."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvdecode.exports.rewriting.flows import Flow, Given
from kvdecode.exports.rewriting.matrices import MatrixRows
from kvdecode.models.modules import NormKind
from kvdecode.models.ops import Activation
from kvdecode.weights.rows import Array


@dataclass(frozen=True)
class FoundLinear:
    input: Flow
    weight: MatrixRows
    bias: Array | None


@dataclass(frozen=True)
class FoundNorm:
    input: Flow
    kind: NormKind
    epsilon: float
    weight: Array
    bias: Array | None


def with_given(x: Flow, op: str) -> tuple[Flow, Given | None]:
    """The two operands, if `x` is `op` on a flow and a known value in either order."""
    match x.operands(op):
        case [Flow() as inner, Given() as given] | [Given() as given, Flow() as inner]:
            return inner, given
    return x, None


def unscaled(x: Flow) -> tuple[Flow, float]:
    """What `x` is a constant multiple of, and that multiple."""
    if x.is_mixed:
        return x, 1
    inner, given = with_given(x, "Mul")
    factor = given.scalar if given else None
    match x.operands("Div"):
        case [Flow() as inner, Given(scalar=float(divisor))] if divisor:
            factor = 1 / divisor
    if not factor:
        return x, 1
    inner, more = unscaled(inner)
    return inner, factor * more


def uncapped(x: Flow, tolerance: float) -> tuple[Flow, float, float | None]:
    """The `y`, scale and cap in `y * scale` or in `cap * tanh(y * scale / cap)`."""
    x, outer = unscaled(x)
    match x.operands("Tanh"):
        case [Flow() as inside]:
            x.expect(outer > 0, "a cap")
            inside, inner = unscaled(inside)
            return inside, 1 if abs(inner * outer - 1) < tolerance else inner * outer, outer
    return x, outer, None


def vector(given: Given) -> Array:
    """A known operand that is the same for every token and head."""
    values = given.values.astype(np.float32).reshape(-1, given.result.shape[-1])
    given.result.expect((values == values[0]).all(), "a weight that all tokens share")
    first: Array = values[0]
    return first


def rows_read(x: Flow, op: str, what: str) -> tuple[Flow, Array]:
    """For [tokens, n] results of a matrix: each token's input, and which n outputs they are."""
    x.expect(x.term.op == op, what)
    source = x.term.operands[0]
    assert isinstance(source, Flow)
    rows, columns = np.divmod(x.index, x.term.shape[-1])
    x.expect((rows == rows[:, :1]).all() and (columns == columns[0]).all(), what)
    return source.reshape(math.prod(x.term.shape[:-1]), -1)[rows[:, 0]], columns[0]


def is_linear(x: Flow) -> bool:
    return with_given(x, "Add")[0].term.op == "Linear"


def linear(x: Flow) -> FoundLinear:
    x, bias = with_given(x, "Add")
    source, outputs = rows_read(x, "Linear", "a product with weights")
    return FoundLinear(source, MatrixRows(x.term.detail, outputs), vector(bias) if bias else None)


def is_norm(x: Flow) -> bool:
    return with_given(with_given(x, "Add")[0], "Mul")[1] is not None


def norm(x: Flow) -> FoundNorm:
    """Over the last axis."""
    scaled, bias = with_given(x, "Add")
    unit, gain = with_given(scaled, "Mul")
    scaled.expect(gain, "a norm")
    assert gain is not None
    source, root = _quotient(unit)
    (shifted,) = root.flows("Sqrt", "a norm")
    variance, epsilon = with_given(shifted, "Add")
    shifted.expect(epsilon and (epsilon.scalar or 0) > 0, "adding a norm's epsilon")
    assert epsilon is not None and epsilon.scalar is not None
    match (squares := _averaged(variance)).operands("Pow"):
        case [Flow() as base, Given(scalar=2)]:
            squares.expect(base.same(source), "a norm")
        case _:
            squares.expect(all(map(source.same, squares.flows("Mul", "a norm"))), "a norm")
    kind: NormKind = "rms"
    match source.operands("Sub"):
        case [Flow() as raw, Flow() as mean]:
            source.expect(_averaged(mean).same(raw), "a layer norm")
            source, kind = raw, "layer"
    x.expect(kind == "layer" or bias is None, "an RMS norm, which has no bias")
    return FoundNorm(source, kind, epsilon.scalar, vector(gain), vector(bias) if bias else None)


def _quotient(x: Flow) -> list[Flow]:
    if x.term.op == "Div":
        return x.flows("Div", "a norm")
    factors = x.flows("Mul", "a norm")
    for one, other in (factors, factors[::-1]):
        match other.operands("Div", "Reciprocal"):
            case [Given(scalar=1), Flow() as divisor] | [Flow() as divisor]:
                return [one, divisor]
    x.expect(False, "a norm")
    return factors


def _averaged(mean: Flow) -> Flow:
    """The vectors whose means are repeated along the last axis."""
    mean.expect(mean.term.op == "Mean" and (mean.labels == mean.labels[..., :1]).all(), "a norm")
    source = mean.term.operands[0]
    assert isinstance(source, Flow)
    return source.reshape(-1, source.shape[-1])[mean.index[..., 0]]


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


_erf = np.vectorize(math.erf)
_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "relu": lambda x: np.maximum(x, 0),
}
_CURVES: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": _erf,
    "Sigmoid": _sigmoid,
    "Relu": _ACTIVATIONS["relu"],
    "Gelu": _ACTIVATIONS["gelu"],
    "FastGelu": _ACTIVATIONS["gelu_tanh"],
}
_SAMPLES = np.outer([-1, 1], np.geomspace(1e-2, 1e6, 100)).ravel()


def activation(x: Flow, tolerance: float) -> tuple[Activation, list[FoundLinear]]:
    """An MLP's hidden values, from its gate and its up, or from its up alone.

    There are many ways to spell an activation, so it is told by its values.
    """
    sources: dict[bytes, Flow] = {}

    def evaluate(y: Flow | Given, samples: list[Array]) -> Array:
        if isinstance(y, Given):
            y.result.expect(y.scalar is not None, "part of an activation")
            return np.array(y.scalar)
        if is_linear(y):
            sources.setdefault(key := y.labels.tobytes(), y)
            y.expect(len(sources) <= len(samples), "a gate or an up projection")
            return samples[list(sources).index(key)]
        y.expect(y.term.op in _CURVES, "part of an activation")
        return _CURVES[y.term.op](*(evaluate(each, samples) for each in y.operands(y.term.op)))

    errors: dict[tuple[Activation, int], float] = {}
    for order in (1, -1):
        with np.errstate(all="ignore"):
            found = evaluate(x, [_SAMPLES[:, None], _SAMPLES[::9]][::order])
            found = found / _SAMPLES[::9] if len(sources) == 2 else found
        for name, function in _ACTIVATIONS.items():
            error = abs(found - function(_SAMPLES)[:, None]) / (1 + abs(_SAMPLES[:, None]))
            errors[name, order] = np.nan_to_num(error, nan=np.inf).max()
    name, order = min(errors, key=errors.__getitem__)
    x.expect(errors[name, order] < tolerance, f"one of: {', '.join(_ACTIVATIONS)}")
    return name, [linear(source) for source in sources.values()][::order]
