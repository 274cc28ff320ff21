"""What the graph does with positions, at lengths that no probe could afford to run.

Masks and rotary tables do not depend on the tokens, so hollow traces give them for any length.
The windows and frequencies are read off those, and must then explain them everywhere.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from kvdecode.exports.rewriting.attention import Table, TracedAttention
from kvdecode.exports.rewriting.flows import Ledger
from kvdecode.exports.rewriting.refusal import require
from kvdecode.exports.rewriting.trace import Program, Trace
from kvdecode.models.rotary import Rotary
from kvdecode.models.spec import Block
from kvdecode.weights.rows import Array

_BLOCKED = -1e4
"""A score this low has no weight."""
_LONGEST_FIT = (1 << 15) + 1
"""Frequencies are fitted to at most so many positions, which must pass any switch."""
_CHUNK = 8192
_WHOLE_MASK = 512
_FEW = 4
_FLOAT32_STEP = 2.0**-23


class Positions:
    def __init__(
        self,
        program: Program,
        base: Ledger,
        layers: Sequence[TracedAttention],
        learned: Table | None,
    ) -> None:
        self._program, self._base, self._layers = program, base, layers
        self._learned = learned
        self._length = length = program.signature.max_length

        end = self._ending(length, 1)
        seen = [int(_visible(layer, end)[-1].sum()) for layer in layers]
        self._windows = [count if count < length else None for count in seen]
        require(all(seen), "its mask hides every token")
        self.table = learned.read(Trace(program, length, 0)) if learned else None

        longest = min(length, _LONGEST_FIT)
        self.switch = self._find_switch(longest)
        short = Trace(program, self.switch or min(length, _CHUNK + 1), 0)
        long = Trace(program, longest, 0) if self.switch else None
        self._fitted = (long or short).new
        self._rotaries = [_fit(layer, short, long) for layer in layers]
        self._verify()

    def completed(self, index: int, block: Block) -> Block:
        return block.with_mixer(window=self._windows[index], rotary=self._rotaries[index])

    def _ending(self, total: int, new: int) -> Trace:
        if self._program.only == "starts":
            return Trace(self._program, total, 0)
        new = min(new, total) if self._program.signature.continues_with_many else 1
        return Trace(self._program, new, total - new)

    def _find_switch(self, longest: int) -> int | None:
        """The greatest length at which the second token turns as it does in a short sequence."""
        waves = next((layer.waves for layer in self._layers if layer.waves), None)
        if waves is None:
            return None

        def turn(length: int) -> Array:
            return waves[1][1].read(Trace(self._program, length, 0), slice(1, 2))

        def has_switched(length: int) -> bool:
            return not np.array_equal(turn(length), usual)

        usual = turn(2)
        if not has_switched(longest):
            return None
        return bisect_left(range(longest), True, lo=2, key=has_switched) - 1

    def _verify(self) -> None:
        for past in range(0, self._length, _CHUNK):
            self._verify_tables(Trace(self._program, min(_CHUNK, self._length - past), past))
        for trace in self._telling_traces():
            self._verify_tables(trace)
            self._verify_masks(trace)
            self._verify_constants(trace)

    def _telling_traces(self) -> Iterator[Trace]:
        """A graph can change its ways at some length only by holding a number near it."""
        tensors = self._program.tensors.values()
        small = [t for t in tensors if isinstance(t, np.ndarray) and t.size <= _FEW]
        numbers = {abs(float(number)) for tensor in small for number in tensor.flat}
        marks = {int(n) + 2 for n in numbers if _FEW < n < self._length - 2}
        yield Trace(self._program, 1, 0)
        if self._program.only != "continues" or self._program.signature.continues_with_many:
            yield Trace(self._program, min(_WHOLE_MASK, self._length), 0)
        for total in sorted({*marks, self._length}):
            yield self._ending(total, _FEW)

    def _verify_tables(self, trace: Trace) -> None:
        rows, where = np.arange(trace.past, trace.total), _where(trace)
        if self._learned is not None and self.table is not None:
            alike = np.array_equal(self._learned.read(trace), self.table[rows])
            require(alike, f"its position embeddings are not one table {where}")
        passed: dict[tuple[Rotary, np.ufunc], Array] = {}
        for index, (layer, rotary) in enumerate(zip(self._layers, self._rotaries, strict=True)):
            for wave, table in layer.waves:
                assert rotary is not None
                found = table.read(trace)
                if np.array_equal(found, passed.get((rotary, wave), ())):
                    continue
                frequencies = rotary.at_length(trace.total)
                angles = np.outer(rows.astype(np.float32), np.array(frequencies, np.float32))
                expected = rotary.scale * wave(angles)
                # Rounding grows with the angle, and the fit's error with the position.
                slack = 4 * _FLOAT32_STEP * angles
                slack += self._program.tolerance * (1 + rows[:, None] / self._fitted)
                require(
                    found.shape == angles.shape
                    and (abs(found - expected) <= rotary.scale * slack).all(),
                    f"the rotary angles of layer {index} do not grow evenly {where}",
                )
                passed[rotary, wave] = found

    def _verify_masks(self, trace: Trace) -> None:
        age = np.arange(trace.past, trace.total)[:, None] - np.arange(trace.total)
        for index, (layer, window) in enumerate(zip(self._layers, self._windows, strict=True)):
            require(
                np.array_equal(_visible(layer, trace), (age >= 0) & (age < (window or np.inf))),
                f"the mask of layer {index} is not causal with one window {_where(trace)}",
            )

    def _verify_constants(self, trace: Trace) -> None:
        """Whatever else was taken from the base trace must not depend on its lengths."""
        explained = {self._learned.number} if self._learned else set()
        for layer in self._layers:
            explained.update(table.number for _, table in layer.waves)
            explained.update(number for mask in layer.masks for number in mask.numbers)
        expected = {self._base.knowns[number] for number in explained}
        for number, known in enumerate(self._base.knowns):
            if known.varies and known not in expected:
                alike = np.array_equal(trace.known(number), known.values)
                require(alike, f"a scale or a slice in its layers changes {_where(trace)}")


def _where(trace: Trace) -> str:
    return f"in a sequence of {trace.total} tokens"


def _visible(layer: TracedAttention, trace: Trace) -> Array:
    """[new, total]: the scores that count, provided that the others are blocked in every head."""
    shape = trace.new, trace.total
    added, kept = np.zeros(shape, np.float32), np.ones(shape, bool)
    for mask in reversed(layer.masks):
        first, *filler = (trace.known(number) for number in mask.numbers)
        if mask.op == "Add":
            with np.errstate(over="ignore"):
                added = added + first
        elif mask.op == "Where":
            added = np.where(first == mask.keeps, added, filler[0])
            kept = kept & (first == mask.keeps)
        else:
            require((first <= _BLOCKED).all(), "its attention scores have a lower bound")
    visible = kept & (added == 0)
    require((visible | (added <= _BLOCKED)).all(), "it adds a bias to its attention scores")
    heads = visible.reshape(-1, *shape)
    require(
        (heads == heads[0]).all() and trace.term(layer.softmax).shape[-2:] == shape,
        f"its heads do not all see the whole cache {_where(trace)}",
    )
    first_head: Array = heads[0]
    return first_head


def _fit(layer: TracedAttention, short: Trace, long: Trace | None) -> Rotary | None:
    if not layer.waves:
        return None
    (_, cos), (_, sin) = layer.waves[:2]
    scale = float(cos.read(short, slice(1))[0, 0])
    require(scale > 0, "its rotary angles do not start at zero")
    beyond = (short.new, _frequencies(cos, sin, long)) if long else None
    return Rotary(_frequencies(cos, sin, short), scale, beyond)


def _frequencies(cos: Table, sin: Table, trace: Trace) -> tuple[float, ...]:
    """Each doubling of the position halves the error. It also multiplies without rounding."""
    positions = 1 << np.arange((trace.new - 1).bit_length())
    waves = (table.read(trace, positions).astype(np.float64) for table in (sin, cos))
    estimate = np.zeros(len(cos.columns))
    for position, angle in zip(positions, np.arctan2(*waves), strict=True):
        estimate += ((angle - estimate * position + np.pi) % (2 * np.pi) - np.pi) / position
    return tuple(estimate.astype(np.float32).tolist())
