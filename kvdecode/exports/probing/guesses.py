"""Whole readings of a graph's inputs, from the likeliest down."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from kvdecode.exports.probing.cache_inputs import (
    CacheGroup,
    fixed_window,
    group_inputs,
    guess_pasts,
    likely_sizes,
)
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.input_roles import guess_inputs
from kvdecode.exports.probing.states import StateGroup, guess_states
from kvdecode.graphs.signature import Cache, Call, FixedState, Input, Layout

Growth: TypeAlias = Literal["appended", "new only", "shifted", "written"]
"""A present is: the past and then the new columns; those alone; the first, less as many columns
from its front; the past with the new columns written into it."""

_MOST_COMBINATIONS = 30_000
_TRIAL_WINDOW = 16

_InputGuess: TypeAlias = Input | CacheGroup | StateGroup


@dataclass(frozen=True, kw_only=True)
class Guess:
    """A guess at how to call the graph as it was exported, which a signature may not express."""

    call: Call
    layout: Layout
    caches: tuple[Cache, ...] = ()
    states: tuple[FixedState, ...] = ()
    doubts_states: bool = False
    """Only feeding several tokens at once can show that the states have the right presents."""
    window: int = 0
    growth: Growth = "appended"
    least_past: int = 0
    start: Call | None = None
    start_presents: tuple[str, ...] = ()
    """What the graph that starts a sequence calls each of the `presents`."""

    @property
    def presents(self) -> tuple[str, ...]:
        """The caches', and then the states'."""
        return (*(c.present for c in self.caches), *(state.present for state in self.states))

    def with_presents(self, names: Sequence[str]) -> "Guess":
        """The states keep theirs if there are names only for the caches."""
        name = iter((*names, *self.presents[len(names) :]))
        caches = tuple(replace(cache, present=next(name)) for cache in self.caches)
        states = tuple(replace(state, present=next(name)) for state in self.states)
        return replace(self, caches=caches, states=states)


def token_input(call: Call) -> Input:
    return next(given for given in call.inputs if given.role in ("ids", "hidden"))


def readings(graph: GraphIndex, sizes: tuple[int, ...]) -> Iterator[tuple[float, Guess]]:
    """Each reading that the fixed sizes allow, with its cost."""
    open_sizes = likely_sizes(graph, sizes)
    slots: list[list[tuple[float, _InputGuess]]] = []
    for ports in group_inputs(graph):
        guesses: list[tuple[float, _InputGuess]] = [*guess_pasts(graph, ports, open_sizes)]
        guesses += guess_states(graph, ports, open_sizes)
        if len(ports) == 1:
            guesses += guess_inputs(graph, ports[0])
        slots.append(sorted(guesses, key=lambda guess: guess[0]))
    for cost, picked in itertools.islice(_cheapest_first(slots), _MOST_COMBINATIONS):
        for reading in _assemble(graph, picked):
            if _fits(graph, reading):
                yield cost, reading


def _cheapest_first(
    slots: Sequence[Sequence[tuple[float, _InputGuess]]],
) -> Iterator[tuple[float, list[_InputGuess]]]:
    """Every way to pick one guess from each sorted slot."""
    if not all(slots):
        return
    heap = [(0.0, (0,) * len(slots), 0)]
    while heap:
        cost, picks, last_moved = heapq.heappop(heap)
        yield cost, [slot[pick][1] for slot, pick in zip(slots, picks, strict=True)]
        for moved in range(last_moved, len(slots)):  # in order, so that none is reached twice
            slot, pick = slots[moved], picks[moved]
            if pick + 1 < len(slot):
                following = (*picks[:moved], pick + 1, *picks[moved + 1 :])
                heapq.heappush(heap, (cost + slot[pick + 1][0] - slot[pick][0], following, moved))


def _assemble(graph: GraphIndex, picked: list[_InputGuess]) -> Iterator[Guess]:
    inputs = tuple(guess for guess in picked if isinstance(guess, Input))
    found = {cache.past: cache for guess in picked if isinstance(guess, tuple) for cache in guess}
    caches = tuple(found[name] for name in graph.inputs if name in found)
    fixed = {s.past: s for guess in picked if isinstance(guess, StateGroup) for s in guess.states}
    states = tuple(fixed[name] for name in graph.inputs if name in fixed)
    if not states and any(given.role == "new_mask" for given in inputs):
        return
    tokens = [given for given in inputs if given.role in ("ids", "hidden")]
    windows = {fixed_window(graph, cache) for cache in caches}
    if len(tokens) != 1 or len(windows) > 1:
        return
    new = graph.inputs[tokens[0].name].dims[tokens[0].axes.index("new")]
    call = Call(
        inputs=inputs,
        output=graph.result.name,
        time_first=tokens[0].axes[:2] == ("new", "batch"),
        fixed_tokens=new if isinstance(new, int) else 0,
    )
    guess = Guess(call=call, layout="growing", caches=caches, states=states)
    if not caches:
        yield guess if states else replace(guess, layout="none")
    elif window := windows.pop():
        yield replace(guess, layout="rolling", window=window)
        yield replace(guess, layout="scattered", window=window)
    else:
        yield guess
        if not graph.used_by(caches[0].past) & {"Concat", "GroupQueryAttention"}:
            yield replace(guess, layout="scattered", window=_TRIAL_WINDOW)


def _fits(graph: GraphIndex, reading: Guess) -> bool:
    new = reading.call.fixed_tokens
    totals = {"rolling": new and reading.window + new, "scattered": reading.window, "none": new}
    fixed: dict[object, int] = {"new": new, "total": totals.get(reading.layout, 0)}
    return all(
        dim == fixed.get(axis, dim)
        for given in reading.call.inputs
        for axis, dim in zip(given.axes, graph.inputs[given.name].dims, strict=True)
        if isinstance(dim, int)
    )
