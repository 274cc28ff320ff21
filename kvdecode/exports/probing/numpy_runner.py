"""One sequence on a raw session, fed with numpy as a `Guess` says. It is for probes only."""

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.guesses import Guess, token_input
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.graphs.signature import Cache, Call, Input
from kvdecode.weights.rows import Array


class NumpyRunner:
    def __init__(
        self, reading: Guess, pieces: list[RepairedGraph], blocked: int | None = None
    ) -> None:
        """A second piece is the graph of `reading.start`. The masks hide the position `blocked`."""
        self._reading, self._pieces, self._blocked = reading, pieces, blocked
        self.extra: dict[str, Array] = {}
        """Values for the inputs that a repair has added."""
        self.length = 0
        self.kv = [np.zeros(cache_shape(cache, 0), cache.dtype) for cache in reading.caches]
        """The sequence's own columns of each cache."""
        self.states = {state.past: np.zeros(state.shape, state.dtype) for state in reading.states}
        self.output_shape: tuple[int, ...] = ()
        self._earlier: list[Array] = []

    def feed(self, tokens: Array) -> Array:
        """Append ids or hidden states. Returns their output rows, or only the last one's."""
        reading, count = self._reading, len(tokens)
        if reading.layout == "none":
            self._earlier.append(tokens)
            tokens = np.concatenate(self._earlier)
        call, piece, presents = reading.call, self._pieces[0], reading.presents
        if reading.start and not self.length:
            call, piece, presents = reading.start, self._pieces[1], reading.start_presents
        starts = piece is not self._pieces[0]
        feeds = self.feeds(tokens, starts) | self.extra
        output, *grown = piece.run(feeds, [call.output, *presents])

        fed = call.fixed_tokens or len(tokens)
        self.output_shape = output.shape
        if not output.size or output.size // output.shape[-1] not in (1, fed):
            raise ModelError(f"{call.output!r} has the shape {output.shape} for {fed} tokens")
        if grown:
            self._keep(grown, count, fed, starts)
        return output.reshape(-1, output.shape[-1])[: len(tokens)][-count:].astype(np.float32)

    def step(self, tokens: Array) -> Array:
        """Like `feed`, a token at a time."""
        return np.concatenate([self.feed(token[None]) for token in tokens])

    def feeds(self, tokens: Array, starts: bool = False) -> dict[str, Array]:
        """The inputs of the next run, or with `starts` those of a two-file decoder's first."""
        reading = self._reading
        call = reading.start if starts and reading.start else reading.call
        fed = call.fixed_tokens or len(tokens)
        front = 0 if starts else self.padding()
        scatters = reading.layout == "scattered" and not starts
        total = reading.window if scatters else front + self.length + fed
        if len(tokens) > fed or front < 0 or self.length + fed > total:
            raise ModelError(f"there is no room for {self.length + len(tokens)} tokens")
        feeds = {given.name: self._fill(given, tokens, fed, front, total) for given in call.inputs}
        for cache, kept in [] if starts else zip(reading.caches, self.kv, strict=True):
            past = np.zeros(cache_shape(cache, total if scatters else total - fed), cache.dtype)
            columns(past, cache, front, self.length)[...] = kept
            feeds[cache.past] = past
        return feeds if starts else feeds | self.states

    def cached(self, count: int) -> list[Array]:
        """What each cache holds for so many of the first tokens."""
        pairs = zip(self.kv, self._reading.caches, strict=True)
        return [columns(values, cache, 0, count) for values, cache in pairs]

    def padding(self) -> int:
        """The columns of the past that come before the sequence's own."""
        reading = self._reading
        return reading.window - self.length if reading.layout == "rolling" else reading.least_past

    def _fill(self, given: Input, tokens: Array, fed: int, front: int, total: int) -> Array:
        sizes = {"batch": 1, "new": fed, "total": total}
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in given.axes]
        positions = self.length + np.arange(fed)
        if given.role in ("ids", "hidden"):
            padded = np.zeros((fed, *tokens.shape[1:]), given.dtype)
            padded[: len(tokens)] = tokens
            return padded.reshape(shape)
        if given.role == "mask":
            seen = np.arange(total) - front
            last = positions[:, None] if "new" in given.axes else self.length + len(tokens) - 1
            visible = (seen >= 0) & (seen <= last) & (seen != self._blocked)
            values = np.where(visible, given.visible, given.blocked)
        elif given.role == "new_mask":
            values = np.arange(fed) < len(tokens)
        elif given.role == "positions":
            values = positions
        else:
            lengths = {
                "has_past": int(self.length > 0),
                "past_length": self.length,
                "new_length": len(tokens),
                "total_length": self.length + len(tokens),
            }
            return np.full(shape, lengths.get(given.role, 0) + given.offset, given.dtype)
        varying = [sizes[axis] if isinstance(axis, str) else 1 for axis in given.axes]
        return np.broadcast_to(values.reshape(varying), shape).astype(given.dtype, order="C")

    def _keep(self, presents: list[Array], count: int, fed: int, starts: bool) -> None:
        reading, past = self._reading, self.padding() + self.length
        first, size = {
            "appended": (past, past + fed),
            "new only": (0, fed),
            "shifted": (past - fed, past),
            "written": (self.length, reading.window),
        }["new only" if starts else reading.growth]
        for index, (cache, present) in enumerate(zip(reading.caches, presents, strict=False)):
            if present.shape != cache_shape(cache, size):
                raise ModelError(
                    f"{cache.present!r} has the shape {present.shape}, "
                    f"not {cache_shape(cache, size)}"
                )
            added = columns(present, cache, first, count)
            self.kv[index] = np.concatenate([self.kv[index], added], cache.time_axis)
        for state, present in zip(reading.states, presents[len(reading.caches) :], strict=True):
            if present.shape != state.shape:
                raise ModelError(
                    f"{state.present!r} has the shape {present.shape}, not {state.shape}"
                )
            self.states[state.past] = present
        self.length += count


def cache_shape(cache: Cache, length: int) -> tuple[int, ...]:
    return (*cache.shape[: cache.time_axis], length, *cache.shape[cache.time_axis + 1 :])


def columns(values: Array, cache: Cache, first: int, count: int) -> Array:
    return values[(slice(None),) * cache.time_axis + (slice(first, first + count),)]


def sample_tokens(graph: GraphIndex, call: Call, count: int) -> tuple[Array, Array]:
    """Two seeded sequences of ids or hidden states that differ at every position."""
    given, random = token_input(call), np.random.default_rng(0)
    if given.role == "hidden":
        one, other = random.standard_normal((2, count, int(given.axes[-1])), np.float32)
        return one, other
    table = graph.table(given.name)
    limit = max(2, min(1000, 32 if table is None else table.dims[0]))
    ids = np.resize(random.permutation(limit), count)
    return ids, (ids + random.integers(1, limit, count)) % limit
