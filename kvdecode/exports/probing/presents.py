"""Which output continues which cache or state, and how."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.guesses import Growth, Guess
from kvdecode.exports.probing.numpy_runner import NumpyRunner, cache_shape, columns, sample_tokens
from kvdecode.exports.probing.repaired_graph import RepairedGraph
from kvdecode.exports.probing.states import Outputs, fitting_outputs, guess_presents, pair_states
from kvdecode.graphs.signature import Cache
from kvdecode.weights.rows import Array

_MARKED = 3


def pair_presents(reading: Guess, main: RepairedGraph) -> list[Guess]:
    """The ways to complete a reading."""
    paired = _pair_caches(reading, main)
    if not reading.states:
        return paired
    count = len(reading.caches)
    taken = {reading.call.output, *paired[0].presents}
    names = [port.name for port in main.graph.outputs if port.name not in taken]
    feeds = _marked(reading, main).feeds(sample_tokens(main.graph, reading.call, 1)[0])

    def run(states: Outputs) -> Outputs:
        _, *values = main.run(feeds | dict(states), [reading.call.output, *names])
        return dict(zip(names, values, strict=True))

    return [
        replace(each, doubts_states=is_doubtful).with_presents(each.presents[:count] + presents)
        for presents, is_doubtful in pair_states(reading.states, run)
        for each in paired
    ]


def _marked(reading: Guess, main: RepairedGraph) -> NumpyRunner:
    trial, random = NumpyRunner(reading, [main]), np.random.default_rng(0)
    trial.length = _MARKED
    trial.kv = [_marks(cache, random) for cache in reading.caches]
    return trial


def _pair_caches(reading: Guess, main: RepairedGraph) -> list[Guess]:
    """Each past is marked, and sought in the outputs."""
    if not reading.caches:
        return [reading]
    trial = _marked(reading, main)
    names = [port.name for port in main.graph.outputs if port.name != reading.call.output]
    tokens, _ = sample_tokens(main.graph, reading.call, 1)
    _, *values = main.run(trial.feeds(tokens), [reading.call.output, *names])
    outputs = dict(zip(names, values, strict=True))

    fed, front = reading.call.fixed_tokens or 1, trial.padding()
    places: dict[Growth, tuple[int, int]] = {"appended": (front, front + _MARKED + fed)}
    if reading.layout == "scattered":
        places = {"written": (0, reading.window)}
    elif reading.layout == "rolling" and fed == 1:
        places["shifted"] = (front - 1, reading.window)
    for growth, (first, size) in places.items():
        found = [
            [
                name
                for name in _shaped(outputs, cache, size)
                if _continues(outputs[name], cache, first, marks)
            ]
            for cache, marks in zip(reading.caches, trial.kv, strict=True)
        ]
        if all(found):
            return [replace(reading, growth=growth).with_presents([each[0] for each in found])]

    fitting = [_shaped(outputs, cache, fed) for cache in reading.caches]
    guesses = [] if reading.layout == "scattered" else _guesses(main.graph, reading, fitting)
    if not guesses:
        raise ModelError(f"no output continues the cache {reading.caches[0].past!r}")
    return [replace(reading, growth="new only").with_presents(presents) for presents in guesses]


def pair_start(reading: Guess, start: RepairedGraph) -> Iterator[Guess]:
    """The ways in which the outputs of a two-file decoder's first graph may begin the caches."""
    assert reading.start
    names = [port.name for port in start.graph.outputs if port.name != reading.start.output]
    if not names:
        return
    if set(reading.presents) <= set(names):
        yield replace(reading, start_presents=reading.presents)
    tokens, _ = sample_tokens(start.graph, reading.start, 1)
    feeds = NumpyRunner(reading, [start]).feeds(tokens, starts=True)
    outputs = dict(zip(names, start.run(feeds, names), strict=True))
    fitting = [_shaped(outputs, cache, reading.start.fixed_tokens or 1) for cache in reading.caches]
    for presents in _guesses(start.graph, reading, fitting):
        for more in guess_presents(reading.states, fitting_outputs(reading.states, outputs)):
            yield replace(reading, start_presents=presents + more)


def _marks(cache: Cache, random: np.random.Generator) -> Array:
    """Values that every floating-point type holds exactly, in case the graph casts them."""
    whole = random.integers(1, 128, cache_shape(cache, _MARKED))
    return (whole / 128 if "float" in cache.dtype else whole).astype(cache.dtype)


def _shaped(outputs: dict[str, Array], cache: Cache, size: int) -> list[str]:
    wanted = (cache_shape(cache, size), cache.dtype)
    return [name for name, value in outputs.items() if (value.shape, value.dtype.name) == wanted]


def _continues(output: Array, cache: Cache, first: int, marks: Array) -> bool:
    kept = np.array_equal(columns(output, cache, first, _MARKED), marks)
    return kept and bool(columns(output, cache, first + _MARKED, 1).astype(np.float32).any())


def _guesses(graph: GraphIndex, reading: Guess, fitting: list[list[str]]) -> list[tuple[str, ...]]:
    """For presents that hold nothing of the past: by name, by place in the graph, and in order."""
    by_name, by_place, in_order = list[str](), list[str](), list[str]()
    for cache, names in zip(reading.caches, fitting, strict=True):
        label = _label(cache.past)
        by_name += [name for name in names if label and _label(name) == label][:1]
        by_place += filter(None, [graph.nearest(cache.past, set(names))])
        in_order += [name for name in names if name not in in_order][:1]
    guesses = dict.fromkeys(tuple(guess) for guess in (by_name, by_place, in_order))
    return [guess for guess in guesses if len(set(guess)) == len(reading.caches)]


def _label(name: str) -> tuple[str, ...]:
    """A cache's layer and whether it holds keys or values, if its name says both."""
    words = re.findall(r"[a-z]+|\d+", name.lower().replace("key_values", ""))
    kinds = [word[0] for word in words if word in ("k", "v", "key", "value", "keys", "values")]
    return (*kinds, *filter(str.isdigit, words)) if kinds else ()
