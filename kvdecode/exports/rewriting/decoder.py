"""Recover a spec and its tensors from a graph, if every term in it plays a part in that spec."""

from dataclasses import dataclass, replace

import numpy as np

from kvdecode.exports.rewriting import patterns
from kvdecode.exports.rewriting.attention import Table, TracedAttention, attention, table
from kvdecode.exports.rewriting.constants import Constants
from kvdecode.exports.rewriting.flows import Flow
from kvdecode.exports.rewriting.matrices import Dense, MatrixRows, Quantised
from kvdecode.exports.rewriting.patterns import FoundLinear, FoundNorm
from kvdecode.exports.rewriting.positions import Positions
from kvdecode.exports.rewriting.refusal import require
from kvdecode.exports.rewriting.trace import Program, Trace
from kvdecode.models.config import MAX_HEAD_SIZE
from kvdecode.models.parts import Mlp
from kvdecode.models.spec import EMBEDDING, HEAD, POSITIONS, Block, Spec
from kvdecode.weights.rows import Array

_NEW, _PAST = 3, 2


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    """It never says that the head is tied, which only the values can show."""
    matrices: dict[str, MatrixRows]
    vectors: dict[str, Array]
    switch: int | None
    """As in `Signature`."""
    constants: Constants
    """The files that the matrices are views of."""


@dataclass(frozen=True)
class _Branch:
    """What attention or an MLP adds to the residual stream."""

    result: Flow
    scale: float
    post_norm: FoundNorm | None
    last: FoundLinear


def recover(program: Program) -> Decoder:
    return _Recovery(program).decoder()


class _Recovery:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._trace = Trace(program, _NEW, 0 if program.only == "starts" else _PAST, hollow=False)
        self._matrices: dict[str, MatrixRows] = {}
        self._vectors: dict[str, Array] = {}
        self._norms: list[FoundNorm] = []
        self._stream: list[Flow] = []
        """What the layers so far have added up."""

    def decoder(self) -> Decoder:
        signature, tolerance = self._program.signature, self._program.tolerance
        logits = self._trace.flow(signature.call.output).reshape(-1, signature.width)
        logits, logit_scale, logit_cap = patterns.uncapped(logits, tolerance)
        head = patterns.linear(logits)
        logits.expect(head.bias is None or not head.bias.any(), "an output head without a bias")
        self._matrices[HEAD] = head.weight
        final = self._norm("final_norm", patterns.norm(head.input))
        embedded, *added = map(_every_token, _addends(final.input))
        embedding_scale, learned = self._embedding(embedded)

        branches = [_branch(each) for each in added]
        attending = [each for each in branches if each.last.input.term.op == "Product"]
        mlps = [each for each in branches if each.last.input.term.op != "Product"]
        require(
            0 < len(attending) == len(mlps) == len(signature.caches) / 2,
            "its layers do not each have attention, an MLP, keys and values",
        )
        attentions = [attention(each.last.input, self._trace, tolerance) for each in attending]
        self._stream = [embedded]
        blocks = [
            self._block(f"layers.{index}", *parts)
            for index, parts in enumerate(zip(attentions, attending, mlps, strict=True))
        ]
        require(len({n.epsilon for n in self._norms}) == 1, "its norms have different epsilons")

        positions = Positions(self._program, self._trace.ledger, attentions, learned)
        if positions.table is not None:
            self._matrices[POSITIONS] = MatrixRows(
                Dense(positions.table), np.arange(signature.max_length)
            )
        spec = Spec(
            vocab_size=signature.width,
            width=embedded.shape[1],
            max_length=signature.max_length,
            blocks=tuple(positions.completed(index, each) for index, each in enumerate(blocks)),
            norm=final.kind,
            epsilon=final.epsilon,
            tied=False,
            learned_positions=learned is not None,
            sensitive_head=learned is not None,
            embedding_scale=embedding_scale,
            logit_scale=logit_scale,
            logit_cap=logit_cap,
        )
        self._check_shapes(spec)
        return Decoder(
            spec, self._matrices, self._vectors, positions.switch, self._program.constants
        )

    def _embedding(self, x: Flow) -> tuple[float, Table | None]:
        x, positions = patterns.with_given(x, "Add")
        x, scale = patterns.unscaled(x)
        ids, columns = patterns.rows_read(x, "Lookup", "a token's embedding")
        matrix = x.term.detail
        x.expect(ids.term.op == "Ids" and np.array_equal(ids.index.flat, range(_NEW)), "embedding")
        if isinstance(matrix, Quantised) and 0 <= matrix.shape[1] - len(columns) < matrix.block:
            matrix = replace(matrix, shape=(matrix.shape[0], len(columns)))  # without its padding
        x.expect(np.array_equal(columns, range(matrix.shape[1])), "a whole embedding")
        self._matrices[EMBEDDING] = MatrixRows(matrix, np.arange(matrix.shape[0]))
        return scale, table(positions) if positions else None

    def _block(self, at: str, found: TracedAttention, first: _Branch, second: _Branch) -> Block:
        name, hidden = patterns.activation(second.last.input, self._program.tolerance)
        projections = dict(zip(("gate", "up")[-len(hidden) :], hidden, strict=True))
        before = _addends(self._read_by(at, "attention_norm", found.projections))
        between = _addends(self._read_by(at, "mlp_norm", projections))
        parallel = len(between) == len(before)
        stream = self._stream if parallel else [*self._stream, first.result]
        first.result.expect(_are_same(before, self._stream), "reading the residual stream")
        second.result.expect(_are_same(between, stream), "reading the residual stream")
        second.result.expect(
            first.scale == second.scale and bool(first.post_norm) == bool(second.post_norm),
            "added in the same way as attention",
        )
        self._stream += [first.result, second.result]

        require(found.mixer.head_size <= MAX_HEAD_SIZE, f"its heads are over {MAX_HEAD_SIZE} wide")
        for module, norm in found.norms.items():
            self._norm(f"{at}.{module}", norm, "rms")
        if first.post_norm and second.post_norm:
            self._norm(f"{at}.attention_post_norm", first.post_norm)
            self._norm(f"{at}.mlp_post_norm", second.post_norm)
        mixer = replace(
            found.mixer,
            qkv_bias=self._linears(at, found.projections),
            output_bias=self._linears(at, {"output": first.last}),
        )
        mlp = Mlp(
            width=hidden[0].weight.shape[0],
            activation=name,
            gated=len(hidden) == 2,
            bias=self._linears(at, projections | {"down": second.last}),
        )
        return Block(mixer, mlp, first.post_norm is not None, parallel, first.scale)

    def _read_by(self, at: str, name: str, projections: dict[str, FoundLinear]) -> Flow:
        """The input of the one norm that all the projections read."""
        normed, *others = (each.input for each in projections.values())
        normed.expect(all(normed.same(other) for other in others), "every projection's input")
        return self._norm(f"{at}.{name}", patterns.norm(normed)).input

    def _norm(self, name: str, norm: FoundNorm, kind: str | None = None) -> FoundNorm:
        self._norms.append(norm)
        require(norm.kind == (kind or self._norms[0].kind), "its norms are of different kinds")
        self._vectors[f"{name}.weight"] = norm.weight
        if norm.kind == "layer":
            self._bias(name, norm.bias, len(norm.weight))
        return norm

    def _linears(self, at: str, modules: dict[str, FoundLinear]) -> bool:
        """Keep modules that the spec gives a bias to all of or to none, and say which."""
        biased = any(each.bias is not None for each in modules.values())
        for module, each in modules.items():
            self._matrices[f"{at}.{module}.weight"] = each.weight
            if biased:
                self._bias(f"{at}.{module}", each.bias, each.weight.shape[0])
        return biased

    def _bias(self, name: str, values: Array | None, size: int) -> None:
        self._vectors[f"{name}.bias"] = np.zeros(size, np.float32) if values is None else values

    def _check_shapes(self, spec: Spec) -> None:
        shapes = {name: each.shape for name, each in (self._matrices | self._vectors).items()}
        for name, shape in spec.shapes().items():
            require(shapes[name] == shape, f"its {name} is {list(shapes[name])}, not {list(shape)}")


def _every_token(x: Flow) -> Flow:
    """Some exports keep only the last token's row before their head."""
    if len(x.labels) == _NEW:
        return x
    whole = x.ledger.whole(x.number).reshape(_NEW, -1)
    x.expect(whole[-1:].same(x), "the last token's state")
    return whole


def _addends(x: Flow) -> list[Flow]:
    """What a residual stream is the sum of, in the order of the graph."""
    found, waiting = [], [x]
    while waiting:
        match (x := waiting.pop()).operands("Add"):
            case [Flow() as one, Flow() as other]:
                waiting += [one, other]
            case _:
                found.append(x)
    return sorted(found, key=lambda each: each.number)


def _are_same(ones: list[Flow], others: list[Flow]) -> bool:
    others = sorted(others, key=lambda each: each.number)
    return len(ones) == len(others) and all(map(Flow.same, ones, others))


def _branch(result: Flow) -> _Branch:
    x, scale = patterns.unscaled(result)
    post_norm = patterns.norm(x) if patterns.is_norm(x) else None
    return _Branch(result, scale, post_norm, patterns.linear(post_norm.input if post_norm else x))
