"""Exports whose results depend on how long a run is, as with LongRoPE and dynamic NTK scaling.

Such a graph would give the first chunks of a long prompt the short tables, and its cache goes stale
when a sequence passes the switch. To find a switch without running thousands of tokens, a number
is added to each length that meets a threshold, and runs of a few tokens show when that matters.

If there are just two sides, the same edit is the repair: the engine says that a sequence is long by
shifting its positions, and the shift is what is added. Otherwise the length is held.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeAlias

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper

from kvdecode.errors import ModelError
from kvdecode.exports.probing.graph_index import graphs_in
from kvdecode.exports.probing.guesses import Guess
from kvdecode.exports.probing.numpy_runner import NumpyRunner, sample_tokens
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.exports.probing.repairs import add_input
from kvdecode.exports.probing.thresholds import Hazard, find_thresholds
from kvdecode.exports.probing.tolerance import Noise, distance
from kvdecode.graphs.signature import Call, Input
from kvdecode.weights.rows import Array

_SHIFTED, _UNSHIFTED = "kvdecode/shifted_position", "kvdecode/position"
_FAR = 1 << 18
"""How far to look if nothing states a limit, unless the graph holds a larger number."""
_LONGEST = 1 << 30
_SEARCHED = 5
"""The search for a reading has compared feeding at once and one by one up to this length."""
_WHOLE_RUN = 256

_Kind: TypeAlias = tuple[object, ...]
_Run: TypeAlias = tuple[int, int]
"""So many cached tokens, and so many new ones."""


@dataclass(frozen=True, kw_only=True)
class Switch:
    length: int | None = None
    """The greatest length that makes no difference, if a greater one within the limit does."""
    inputs: tuple[Input, ...] = ()
    """Those that the repair needs. Without them, no sequence may be long."""
    hazards: frozenset[Hazard] = frozenset()

    def held(self, stated: int | None, limit: int | None) -> tuple[int, str] | None:
        """The length beyond which the logits could be wrong, and what to say of that.

        `stated` is the switch that the config asks for.
        """
        if self.inputs:
            return None
        if length := self.length:
            why = "its graph computes every token differently, in a way that a cache cannot follow"
        elif (length := stated) and (limit is None or length < limit):
            why = (
                "its config asks for other rotary frequencies, and its graph does not switch "
                "to them"
            )
        else:
            return None
        return length, (
            f"This export is held to {length} tokens: in a longer sequence {why} (LongRoPE or "
            "dynamic rotary scaling). For more, give the checkpoint that it was made from."
        )


def study_switch(
    reading: Guess, pieces: list[RepairedGraph], limit: int | None, noise: Noise, many: bool
) -> Switch:
    """Leaves the pieces repaired if they can be. With `many`, a sequence can be fed at once."""
    calls = [call for call in (reading.call, reading.start) if call]
    thresholds = {
        threshold: numbers
        for piece, call in zip(pieces, calls, strict=True)
        for threshold, numbers in find_thresholds(_inlined(piece.graph.model), call).items()
    }
    if not thresholds:
        return Switch()
    many = many and not any(call.fixed_tokens for call in calls)
    numbers = {int(n) for each in thresholds.values() for n in each if n < (limit or _LONGEST)}
    limit = limit or max(_FAR, 2 * max(numbers, default=0))
    kinds = list(dict.fromkeys(threshold.kind for threshold in thresholds))

    def edit(kept: Sequence[_Kind]) -> None:
        for piece, call in zip(pieces, calls, strict=True):
            piece.edit(partial(_add_shift, call=call, kinds=kinds, kept=kept))

    def undo() -> None:
        for piece in pieces:
            piece.undo()

    edit(kinds)
    probe = _Probe(reading, pieces, kinds, numbers, limit, many)
    kept = tuple(kind for kind in kinds if probe.may_switch(kind))
    short = probe.switch(kept)
    repairable = short is not None and many and probe.has_two_sides(kept, short, noise)
    if many and len(kept) < len(kinds):
        probe.refuse_drift(min(short or limit, _WHOLE_RUN), noise)
    hazards = frozenset().union(*(each.hazards for each in thresholds if each.kind in kept))
    if not repairable:
        undo()
        return Switch(length=short, hazards=hazards)
    if len(kept) < len(kinds):
        undo()
        edit(kept)
    return Switch(length=short, inputs=_inputs(kinds), hazards=hazards)


class _Probe:
    """Runs of one shape differ in no bit unless what is added matters, however coarse the graph."""

    def __init__(
        self,
        reading: Guess,
        pieces: list[RepairedGraph],
        kinds: list[_Kind],
        numbers: set[int],
        limit: int,
        many: bool,
    ) -> None:
        self._reading, self._pieces, self._kinds, self._limit = reading, pieces, kinds, limit
        self._marks = sorted({n + step for n in numbers for step in (0, 1, 2)})
        self._runs: list[_Run] = [(1, 1), (0, 2), (0, 3)] if many else [(1, 1), (2, 1)]
        self._tokens, _ = sample_tokens(pieces[0].graph, reading.call, _WHOLE_RUN)
        self._outputs = cache(self._feed)

    def may_switch(self, kind: _Kind) -> bool:
        """Not if it is a position, which matters at once, or a size that no run changes."""
        lengths = self._switches((kind,))
        margins = {length - sum(run) for run, length in lengths.items()}
        if len(lengths) == len(self._runs) and len(margins) == 1:
            return False
        return all(length >= _SEARCHED for length in lengths.values())

    def switch(self, kinds: tuple[_Kind, ...]) -> int | None:
        lengths = self._switches(kinds)
        fewer, more = (lengths.get(run, 0) for run in self._runs[-2:])
        if 0 < more < fewer:  # What it measures grows faster than the length.
            raise self._refusal("from a length that cannot be found")
        return min(lengths.values(), default=None)

    def has_two_sides(self, kinds: tuple[_Kind, ...], short: int, noise: Noise) -> bool:
        """Whether adding `short` makes every run, of whatever length, compute as a long one."""
        lengths = self._switches(kinds)
        if len(lengths) < len(self._runs) or {lengths[0, 2], lengths[0, 3]} != {short}:
            return False
        totals = [*(n for n in self._marks if n > short), self._limit + short]
        for run in self._runs:
            long = self._outputs(kinds, run, short, short)
            added = [max(total - sum(run), short) for total in totals]
            added += [short + 1 - sum(run)] * (run[0] == 0)
            if not long or not all(_same(long, self._outputs(kinds, run, n, short)) for n in added):
                return False
        stepped, at_once = (self._outputs(kinds, run, short, short) for run in ((1, 1), (0, 2)))
        return distance(at_once, stepped) <= noise.most

    def refuse_drift(self, length: int, noise: Noise) -> None:
        """A length that matters from the start may matter too little to show in a few tokens."""
        count = max(length // 8, 1)
        outputs = []
        for fed in (count, length):
            trial = NumpyRunner(self._reading, self._pieces)
            trial.extra = self._shift((), 0)
            rows = trial.feed(self._tokens[:fed])
            outputs.append(trial.cached(count) or [rows[: count * (len(rows) == fed > 1)]])
        if all(each.size for each, *_ in outputs) and distance(*outputs) > noise.most:
            raise self._refusal("at every length")

    def _switches(self, kinds: tuple[_Kind, ...]) -> dict[_Run, int]:
        """For each run that ever differs, the greatest length that it can be made up to."""
        lengths = {}
        for run in self._runs:

            def differs(total: int, run: _Run = run) -> bool:
                usual = self._outputs((), run, 0, 0)
                return not _same(usual, self._outputs(kinds, run, total - sum(run), 0))

            low = sum(run)
            for high in (*(n for n in self._marks if sum(run) < n < self._limit), self._limit):
                if high > low and differs(high):
                    lengths[run] = bisect_left(range(high), True, lo=low + 1, key=differs) - 1
                    break
                low = high
        return lengths

    def _feed(self, kinds: tuple[_Kind, ...], run: _Run, added: int, before: int) -> list[Array]:
        """The last output and the caches, or nothing if it fails. `before` is for the past."""
        (past, new), trial = run, NumpyRunner(self._reading, self._pieces)
        try:
            if past:
                trial.extra = self._shift(kinds, before)
                trial.step(self._tokens[:past])
            trial.extra = self._shift(kinds, added)
            return [
                trial.feed(self._tokens[past : past + new])[-1],
                *trial.kv,
                *trial.states.values(),
            ]
        except ModelError:
            return []

    def _shift(self, kinds: tuple[_Kind, ...], added: int) -> dict[str, Array]:
        """The inputs that add a number to the lengths of these kinds, and to no position."""
        shifts = [added if kind in kinds else 0 for kind in self._kinds]
        return {_SHIFTED: np.array([*shifts, 0], np.int64), _UNSHIFTED: np.zeros(1, np.int64)}

    def _refusal(self, where: str) -> ModelError:
        return ModelError(
            f"{self._pieces[0].graph.path} computes a token differently as more are fed with it, "
            f"{where}, so no cache can serve it. Give the checkpoint that it was made from."
        )


def _same(one: list[Array], other: list[Array]) -> bool:
    return [each.tobytes() for each in one] == [each.tobytes() for each in other]


def _inputs(kinds: Sequence[_Kind]) -> tuple[Input, Input]:
    """They differ by the shift: once for each kind of threshold, and then for the positions."""
    return (
        Input(name=_SHIFTED, role="positions", dtype="int64", axes=(len(kinds) + 1,)),
        Input(name=_UNSHIFTED, role="past_length", dtype="int64", axes=(1,)),
    )


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _add_shift(
    model: onnx.ModelProto, call: Call, kinds: list[_Kind], kept: Sequence[_Kind]
) -> list[str]:
    """Add the shift to the lengths that meet thresholds, and take it off the graph's positions."""
    if model.functions:
        model.CopyFrom(_inlined(model))
    thresholds = [each for each in find_thresholds(model, call) if each.kind in kept]
    shifts = "kvdecode/shifts"
    added = [helper.make_node("Sub", [_SHIFTED, _UNSHIFTED], [shifts])]

    @cache
    def shift(index: int, dtype: int) -> str:
        name = f"{shifts}/{index}/{dtype}"
        scalar = helper.make_tensor(name, TensorProto.INT64, [], [index])
        added.append(helper.make_node("Constant", [], [f"{name}/index"], value=scalar))
        added.append(helper.make_node("Gather", [shifts, f"{name}/index"], [f"{name}/whole"]))
        added.append(helper.make_node("Cast", [f"{name}/whole"], [name], to=dtype))
        return name

    for number, each in enumerate(thresholds):
        operands = [each.node.input[each.operand], shift(kinds.index(each.kind), each.dtype)]
        longer = each.node.input[each.operand] = f"kvdecode/longer/{number}"
        owner = next(g for g in graphs_in(model.graph) if any(n is each.node for n in g.node))
        place = next(i for i, node in enumerate(owner.node) if node is each.node)
        op = "Sub" if each.node.op_type == "Slice" else "Add"  # A longer run's tail starts sooner.
        owner.node.insert(place, helper.make_node(op, operands, [longer]))

    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    renamed = {i.name: f"kvdecode/{i.name}" for i in call.inputs if i.role == "positions"}
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for name, own in renamed.items():
        added.append(helper.make_node("Sub", [name, shift(len(kinds), types[name])], [own]))
    for given in _inputs(kinds):
        add_input(model, given)
    for place, node in enumerate(added):
        model.graph.node.insert(place, node)
    return ["A switch such as LongRoPE's follows the length of the whole sequence."]
