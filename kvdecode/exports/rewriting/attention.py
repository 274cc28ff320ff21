"""Recognise a layer's attention, from its result back to its three projections."""

from dataclasses import dataclass

import numpy as np

from kvdecode.exports.rewriting import patterns
from kvdecode.exports.rewriting.flows import Flow, Given
from kvdecode.exports.rewriting.patterns import FoundLinear, FoundNorm
from kvdecode.exports.rewriting.refusal import require
from kvdecode.exports.rewriting.trace import Trace
from kvdecode.models.parts import Attention
from kvdecode.weights.rows import Array

_SUMS = {"Add": 1, "Sub": -1}


@dataclass(frozen=True)
class Table:
    """Some columns of a known value that has a row for each new token."""

    number: int
    columns: Array

    def read(self, trace: Trace, rows: Array | slice = slice(None)) -> Array:
        whole: Array = trace.known(self.number).reshape(trace.new, -1)
        return whole[rows].take(self.columns, axis=1)


@dataclass(frozen=True)
class Mask:
    """Known values that are added to the scores, choose between them and a filler, or are their
    lower bound."""

    op: str
    numbers: tuple[int, ...]
    keeps: bool
    """For a choice, the condition's value where a score is kept."""


@dataclass(frozen=True)
class TracedAttention:
    mixer: Attention
    """As yet without its biases, its window and its rotary."""
    projections: dict[str, FoundLinear]
    norms: dict[str, FoundNorm]
    waves: list[tuple[np.ufunc, Table]]
    """A cosine and a sine for each half of the queries, and then of the keys."""
    masks: list[Mask]
    """The last to be applied comes first."""
    softmax: int
    """The number of its term."""


def table(given: Given) -> Table:
    """`given.result` has the tokens on its first axis, and the columns on its last."""
    shape, result = given.known.values.shape, given.result
    places = given.arranged(np.arange(np.prod(shape)).reshape(shape))
    places = places.reshape(len(places), -1, places.shape[-1])
    width, columns = np.prod(shape) // len(places), places[0, 0]
    rows = np.arange(len(places))[:, None, None]
    result.expect(width and (places == rows * width + columns).all(), "a table of positions")
    return Table(result.ledger.knowns.index(given.known), columns)


def attention(x: Flow, trace: Trace, tolerance: float) -> TracedAttention:
    """`x` is [new tokens, heads * head size]."""
    size = x.term.shape[-1]
    x.expect(x.shape[1] % size == 0, "attention")
    weights, values = _factors(x.reshape(trace.new, -1, size).swap(0, 1))
    x.expect(weights.shape[2] == trace.total, "attention to every cached token")
    softmax = _without_nans(weights)
    softmax.expect(_is_in_order(softmax), "a softmax")
    (masked,) = softmax.flows("Softmax", "a softmax")
    scores, masks = _unmasked(masked)
    scores, scale, cap = patterns.uncapped(scores, tolerance)
    (queries, query_scale), (keys, key_scale) = map(patterns.unscaled, _factors(scores))
    scale *= query_scale * key_scale
    scores.expect(queries.shape[2] == size and scale > 0, "attention scores")

    keys, values = _new_tokens(keys, trace), _new_tokens(values.swap(1, 2), trace)
    x.expect(keys.shape == values.shape, "attention with a value for each key")
    projections, norms, waves = {}, {}, []
    for name, heads in {"query": queries.swap(0, 1), "key": keys}.items():
        heads, own = _unrotated(heads)
        waves.append(own)
        if patterns.is_norm(heads):
            norms[f"{name}_norm"] = patterns.norm(heads)
            heads = norms[f"{name}_norm"].input
        projections[name] = patterns.linear(heads.reshape(trace.new, -1))
    projections["value"] = patterns.linear(values.reshape(trace.new, -1))
    x.expect(len(norms) != 1 and len(waves[0]) == len(waves[1]), "treating queries like keys")
    mixer = Attention(
        heads=len(queries.labels),
        kv_heads=keys.shape[1],
        head_size=size,
        scale=scale,
        qk_norm=bool(norms),
        score_cap=cap,
    )
    return TracedAttention(mixer, projections, norms, waves[0] + waves[1], masks, softmax.number)


def _factors(x: Flow) -> tuple[Flow, Flow]:
    """For [heads, m, n] products: the [heads, m, k] and [heads, n, k] that they multiply."""
    x.expect(x.term.op == "Product", "a product in attention")
    left, right = x.term.operands
    assert isinstance(left, Flow) and isinstance(right, Flow)
    rows, columns = x.term.shape[-2:]
    row = x.index // columns
    column = row // rows * columns + x.index % columns
    x.expect((row == row[..., :1]).all() and (column == column[:, :1]).all(), "a product by heads")
    depth = left.shape[-1]
    return left.reshape(-1, depth)[row[..., 0]], right.reshape(-1, depth)[column[:, 0]]


def _is_in_order(x: Flow) -> bool:
    """Whether `x` is all of its term, whose last two axes it shares."""
    whole = x.ledger.whole(x.number)
    return whole.shape[-2:] == x.shape[-2:] and whole.reshape(-1).same(x.reshape(-1))


def _without_nans(x: Flow) -> Flow:
    """PyTorch zeroes the weights of a query that sees nothing, which only padding does."""
    match x.operands("Where"):
        case [Flow() as test, Given(scalar=0), Flow() as weights]:
            match test.operands("IsNaN"):
                case [Flow() as tested] if tested.same(weights):
                    return weights
    return x


def _unmasked(x: Flow) -> tuple[Flow, list[Mask]]:
    masks = []
    while operands := x.operands("Add", "Where", "Max"):
        flows = [each for each in operands if isinstance(each, Flow)]
        known = [each.known for each in operands if isinstance(each, Given)]
        chooses = x.term.op != "Where" or isinstance(operands[0], Given)
        fits = len(flows) == 1 and len(operands) == 2 + (x.term.op == "Where")
        x.expect(fits and chooses and _is_in_order(x), "a mask")
        numbers = tuple(map(x.ledger.knowns.index, known))
        masks.append(Mask(x.term.op, numbers, keeps=operands[1] is flows[0]))
        x = flows[0]
    return x, masks


def _new_tokens(x: Flow, trace: Trace) -> Flow:
    """From each query head's [all tokens, head size] to [new tokens, KV heads, head size]."""
    heads, past = len(x.labels), x[:, : trace.past]
    group = heads // len(np.unique(x.labels[:, 0, 0]))
    distinct = x[::group]
    in_runs = distinct[np.arange(heads) // group].same(x)
    require(in_runs, "its KV heads are not shared by runs of query heads")
    if trace.past:
        past.expect(past.term.op == "Past", "a cache")
        whole = trace.ledger.whole(past.number)
        past.expect(distinct[None, :, : trace.past].same(whole), "[batch, heads, tokens, size]")
        past.expect(trace.flow(past.term.detail).same(distinct[None]), "a cache that only grows")
    else:
        is_kept = any(map(distinct[None].same, trace.presents()))
        require(is_kept, "it starts its cache with other values than it attends to")
    return distinct[:, trace.past :].swap(0, 1)


def _unrotated(x: Flow) -> tuple[Flow, list[tuple[np.ufunc, Table]]]:
    terms = [x.ledger.terms[number] for number in x.numbers[0, 0]]
    turns = [all(isinstance(each, Flow) for each in t.operands) and t.op in _SUMS for t in terms]
    pairs = sum(turns) // 2
    if not pairs:
        return x, []
    low, high = x[..., :pairs], x[..., pairs : 2 * pairs]
    (minus, second, sin), (plus, first, cos) = sorted(_products(low), key=lambda each: each[0])
    (sign, same, cos_too), (sign_too, other, sin_too) = sorted(
        _products(high), key=lambda each: not each[1].same(second)
    )
    signs = (minus, plus, sign, sign_too) == (-1, 1, 1, 1)
    high.expect(signs and same.same(second) and other.same(first), "a rotation")
    labels = np.concatenate([first.labels, second.labels, x.labels[..., 2 * pairs :]], axis=-1)
    waves = [(np.cos, cos), (np.sin, sin), (np.cos, cos_too), (np.sin, sin_too)]
    return Flow(labels, x.ledger), [(wave, table(given)) for wave, given in waves]


def _products(x: Flow) -> list[tuple[int, Flow, Given]]:
    """The sign, the flow and the known factor of both products in a sum."""
    x.expect(x.term.op in _SUMS, "a rotation")
    found = []
    for sign, product in zip((1, _SUMS[x.term.op]), x.flows(x.term.op, "a rotation"), strict=True):
        flow, wave = patterns.with_given(product, "Mul")
        product.expect(wave, "a rotation")
        assert wave is not None
        match flow.operands("Neg"):
            case [Flow() as flow]:
                sign = -sign
        found.append((sign, flow, wave))
    return found
