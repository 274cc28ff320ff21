"""State of a fixed size, such as a recurrent layer's: which inputs may hold it, and which output
continues each. Unlike a cache, it is not found again in its output, so influence must tell.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.exports.probing.cache_inputs import (
    ATTENTION,
    favour_one_sequence,
    may_fix_caches,
    size_costs,
)
from kvdecode.exports.probing.graph_index import GraphIndex, Port, says
from kvdecode.exports.probing.input_roles import named_kind
from kvdecode.graphs.signature import FixedState
from kvdecode.weights.rows import Array

_MOST_OPEN = 3
_LEAST_CELLS = 16
_MOST_SHAPES = 500
_BEHIND_A_FIXED_CACHE = 6.0
"""A cache of a fixed size would pass for state too, until a sequence outgrew it."""
_TENSES = {"past", "present", "new", "next", "prev", "in", "out", "input", "output", "updated"}
_TENSES |= {"key", "values"}  # of past_key_values.0.conv_state

Outputs: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class StateGroup:
    """States of one shape, not yet paired with their presents."""

    states: tuple[FixedState, ...]


def guess_states(
    graph: GraphIndex, ports: list[Port], sizes: list[int]
) -> list[tuple[float, StateGroup]]:
    port = ports[0]
    unknown = sum(isinstance(dim, str) for dim in port.dims)
    if not port.is_float or not port.dims or unknown > _MOST_OPEN:
        return []
    if any(says(op, ATTENTION) for op in graph.used_by(port.name)):
        return []
    base = _BEHIND_A_FIXED_CACHE * may_fix_caches(graph) + 3 * max(unknown - 1, 0)
    base += 3 * (named_kind(port) not in (None, "past"))
    choices = [size_costs(dim, sizes) for dim in port.dims]
    favour_one_sequence(port, choices)
    shapes = sorted(
        (base + sum(cost for cost, _ in picked), tuple(size for _, size in picked))
        for picked in itertools.product(*choices)
    )
    return [(cost, _group(ports, shape)) for cost, shape in shapes[:_MOST_SHAPES]]


def pair_states(
    states: Sequence[FixedState], run: Callable[[Outputs], Outputs]
) -> list[tuple[tuple[str, ...], bool]]:
    """The ways to name each state's present, the likeliest first, and whether each is in doubt.

    `run` takes values for the states, and gives the outputs that are not spoken for.
    """
    random = np.random.default_rng(0)

    def noise(state: FixedState) -> Array:
        return random.uniform(0.1, 1, state.shape).astype(state.dtype)

    given = {state.past: noise(state) for state in states}
    usual = run(given)
    fitting = fitting_outputs(states, usual)
    for state, names in zip(states, fitting, strict=True):
        if not names:
            raise ModelError(f"no output continues the state {state.past!r}")
    effects: list[dict[str, bool]] = []
    for state in states:
        other = noise(state)
        changed = run(given | {state.past: other})
        effects.append(
            {
                name: _follows(other - given[state.past], changed[name], values)
                for name, values in usual.items()
                if changed[name].tobytes() != values.tobytes()
            }
        )
    pairs = [(i, name) for i, names in enumerate(fitting) for name in names]
    doubt = _doubt(states, effects)
    first = _first_come(sorted(pairs, key=doubt))
    second = _first_come(sorted(pairs, key=lambda pair: (doubt(pair), -pair[0])))
    backwards = [(i, name) for i, names in enumerate(fitting) for name in reversed(names)]
    third = _first_come(sorted(backwards, key=doubt))
    plain = guess_presents(states, fitting)
    is_sure = first == second == third or first in plain
    guesses = dict.fromkeys([first, *plain, second, third])
    return [(each, not is_sure or each != first) for each in guesses if len(each) == len(states)]


def fitting_outputs(states: Sequence[FixedState], outputs: Outputs) -> list[list[str]]:
    forms = {name: (value.shape, value.dtype.name) for name, value in outputs.items()}
    return [[name for name in forms if forms[name] == (s.shape, s.dtype)] for s in states]


def guess_presents(states: Sequence[FixedState], fitting: list[list[str]]) -> list[tuple[str, ...]]:
    """Without a run: by name, and in order."""
    pairs = [(i, name) for i, names in enumerate(fitting) for name in names]
    by_name = [(i, name) for i, name in pairs if _label(name) == _label(states[i].past)]
    guesses = dict.fromkeys(map(_first_come, (by_name, pairs)))
    return [guess for guess in guesses if len(guess) == len(states)]


def _doubt(
    states: Sequence[FixedState], effects: list[dict[str, bool]]
) -> Callable[[tuple[int, str]], tuple[int, ...]]:
    """The last layer's state changes the fewest outputs, and the most states change its present.

    Depth decides, since a present need not depend on its own past: it may be just the last input.
    """
    causes = Counter(name for changed in effects for name in changed)

    def doubt(pair: tuple[int, str]) -> tuple[int, ...]:
        index, name = pair
        unshared = set(_label(name)) ^ set(_label(states[index].past))
        words = sum(map(str.isalpha, unshared))
        own = effects[index]
        return not own.get(name), len(own), -causes[name], words, name not in own

    return doubt


def _first_come(pairs: Iterable[tuple[int, str]]) -> tuple[str, ...]:
    taken: dict[int, str] = {}
    for index, name in pairs:
        if index not in taken and name not in taken.values():
            taken[index] = name
    return tuple(taken[index] for index in sorted(taken))


def _follows(cause: Array, changed: Array, usual: Array) -> bool:
    """Whether each cell moves with that of the past, as in a state that decays."""
    if cause.shape != usual.shape or cause.size < _LEAST_CELLS:
        return False
    return bool(np.mean((cause > 0) == (changed > usual)) > 0.9)


def _label(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z]+|\d+", name.lower()) if word not in _TENSES]


def _group(ports: list[Port], shape: tuple[int, ...]) -> StateGroup:
    return StateGroup(
        tuple(
            FixedState(past=port.name, present="", dtype=port.dtype, shape=shape, batch_axis=None)
            for port in ports
        )
    )
