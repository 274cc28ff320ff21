"""How many tokens a sequence may have."""

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.exports.probing.cache_inputs import fixed_window
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.guesses import Guess
from kvdecode.exports.probing.numpy_runner import NumpyRunner, cache_shape, sample_tokens
from kvdecode.exports.probing.repaired_graph import RepairedGraph

_ROTARY_TABLES = {"GroupQueryAttention": (7,), "RotaryEmbedding": (1, 2), "MRotaryEmbedding": (2,)}
_LEAST_TABLE = 8
_LONGEST_PROBE = 4096
_MOST_RESERVED_ROWS = 2
"""Some models, such as OPT, start at the third row of their table."""


def length_limit(
    reading: Guess, pieces: list[RepairedGraph], configured: int | None
) -> tuple[int, str] | None:
    """The lowest limit that is known, and where it comes from."""
    limits = [(configured, "the config")] if configured else []
    graph, fixed = pieces[0].graph, reading.call.fixed_tokens
    if reading.layout == "rolling":
        limits.append((reading.window + 1, "the fixed cache"))
    elif reading.layout == "scattered" and fixed_window(graph, reading.caches[0]):
        limits.append((reading.window - max(fixed - 1, 0), "the fixed cache"))
    elif reading.layout == "none" and fixed:
        limits.append((fixed, "the fixed input"))
    limits += [(rows, "a rotary table") for rows in _rotary_rows(graph)]

    for rows in sorted(_indexed_sizes(graph, reading)):
        if limits and rows >= min(limits)[0] + _MOST_RESERVED_ROWS:
            break
        if reading.window or fixed > 1 or rows > _LONGEST_PROBE:
            limits.append((rows, "a position table"))
        elif not _reaches(reading, pieces, rows + 1):
            tried = range(rows, rows - _MOST_RESERVED_ROWS - 1, -1)
            fit = next((n for n in tried if _reaches(reading, pieces, n)), None)
            limits += [(fit, "a position table")] if fit else []
    return min(limits, key=lambda limit: limit[0], default=None)


def _rotary_rows(graph: GraphIndex) -> set[int]:
    """Fused ops are taken at their word, since not all of them check their positions."""
    tables = [
        graph.weight(node.input[index])
        for node in graph.nodes
        for index in _ROTARY_TABLES.get(node.op_type, ())
        if index < len(node.input)
    ]
    return {table.dims[0] for table in tables if table is not None and len(table.dims) == 2}


def _indexed_sizes(graph: GraphIndex, reading: Guess) -> set[int]:
    """The sizes of constants that are indexed or cut by where tokens are, not by what they are."""
    content = [g.name for g in reading.call.inputs if g.role in ("ids", "hidden", "zeros")]
    varying = graph.reached(graph.inputs, through_shapes=True)
    varying -= graph.reached(content, through_shapes=False)
    sizes = set()
    for node in graph.nodes:
        if node.op_type in ("Gather", "GatherBlockQuantized", "Slice"):
            table = graph.weight(node.input[0])
            if table is not None and len(table.dims) >= 2 and varying & set(node.input[1:]):
                sizes.add(next((size for size in table.dims if size > 1), 1))
    return {size for size in sizes if size >= _LEAST_TABLE}


def _reaches(reading: Guess, pieces: list[RepairedGraph], length: int) -> bool:
    trial = NumpyRunner(reading, pieces)
    if reading.presents:
        trial.length = length - 1
        trial.kv = [np.zeros(cache_shape(c, length - 1), c.dtype) for c in reading.caches]
    try:
        trial.feed(sample_tokens(pieces[0].graph, reading.call, length - trial.length)[0])
    except ModelError:
        return False
    return True
