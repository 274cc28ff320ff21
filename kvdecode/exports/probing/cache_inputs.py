"""Which inputs may be caches, and with what shapes. As in `input_roles`, each guess has a cost."""

import itertools
import math
from collections import Counter, defaultdict
from typing import TypeAlias

import onnx

from kvdecode.exports.probing.graph_index import GraphIndex, Port, says, whole_attribute
from kvdecode.exports.probing.input_roles import (
    AGAINST_ITS_NAME,
    BATCH_NAMES,
    TIME_NAMES,
    named_kind,
)
from kvdecode.graphs.signature import Cache, FixedState

_EXTENDERS = {"Concat", "ScatterND", "ScatterElements", "TensorScatter", "GroupQueryAttention"}
ATTENTION = "(?<!Linear)Attention"
_COMMON_SIZES = (2, 4, 8, 16, 32, 64, 128, 12, 80, 96, 256)
_MOST_SIZES = 20
_LEAST_WINDOW = 6

CacheGroup: TypeAlias = tuple[Cache, ...]
"""Caches of one shape, not yet paired with their presents."""


def group_inputs(graph: GraphIndex) -> list[list[Port]]:
    """The inputs, with lookalike caches together, so that layers share one guess."""
    groups: dict[object, list[Port]] = defaultdict(list)
    for port in graph.inputs.values():
        key: object = port.name
        if _may_be_past(port) and (named_kind(port) in (None, "past") or _is_numbered(port)):
            fixed = tuple(dim if isinstance(dim, int) else 0 for dim in port.dims)
            key = (port.dtype, fixed, _time_costs(graph, port), _is_extended(graph, port))
        groups[key].append(port)
    return list(groups.values())


def guess_pasts(
    graph: GraphIndex, ports: list[Port], sizes: list[int]
) -> list[tuple[float, CacheGroup]]:
    port = ports[0]
    if not _may_be_past(port) or _is_convolved(graph, port):
        return []
    named = named_kind(port)
    base = 0.0 if named == "past" or _is_extended(graph, port) else 3.0
    base += AGAINST_ITS_NAME if named not in (None, "past") else 0
    guesses = []
    for time_axis, time_cost in enumerate(_time_costs(graph, port)):
        window = port.dims[time_axis]
        if isinstance(window, int) and window < _LEAST_WINDOW:
            continue
        choices = [size_costs(dim, sizes) for dim in port.dims]
        if isinstance(window, int):
            favour_one_sequence(port, choices)
        choices[time_axis] = [(0, 1)]
        for picked in itertools.islice(itertools.product(*choices), _MOST_SIZES**3):
            shape = tuple(size for _, size in picked)
            guesses.append((base + time_cost + sum(cost for cost, _ in picked), time_axis, shape))
    return [(cost, _pasts(ports, axis, shape)) for cost, axis, shape in sorted(guesses)[:2000]]


def fixed_window(graph: GraphIndex, cache: Cache) -> int:
    """The size that the graph declares for the time axis, or 0 if it is open."""
    size = graph.inputs[cache.past].dims[cache.time_axis]
    return size if isinstance(size, int) else 0


def may_fix_caches(graph: GraphIndex) -> bool:
    """Not if the graph has no attention, or a cache that plainly grows."""

    def grows(port: Port) -> bool:
        names = [dim for dim in port.dims if isinstance(dim, str)]
        has_time = len(names) > 1 or any(says(name, TIME_NAMES) for name in names)
        is_cache = _may_be_past(port) and not _is_convolved(graph, port)
        return has_time and is_cache and _is_extended(graph, port)

    attends = any(says(op, "Softmax") or says(op, ATTENTION) for op in graph.ops)
    hides_nodes = bool(graph.model.functions)
    return (attends or hides_nodes) and not any(map(grows, graph.inputs.values()))


def batch_axes(graph: GraphIndex, cache: Cache | FixedState) -> list[int]:
    """The axes that may count sequences, the likeliest first."""
    port, time_axis = graph.inputs[cache.past], getattr(cache, "time_axis", None)
    free = [i for i, dim in enumerate(port.dims) if isinstance(dim, str) and i != time_axis]
    return sorted(free, key=lambda i: (not says(port.dims[i], BATCH_NAMES), cache.shape[i] != 1))


def likely_sizes(graph: GraphIndex, configured: tuple[int, ...]) -> list[int]:
    """Values for the sizes that a cache leaves open, such as a head's, the likeliest first."""
    heads = {
        count
        for node in graph.nodes
        for name in ("kv_num_heads", "num_heads", "q_num_heads")
        if (count := whole_attribute(node, name))
    }
    written: Counter[int] = Counter()
    for tensor in graph.constants.values():
        is_small = math.prod(tensor.dims) <= 6 and not tensor.external_data
        if tensor.data_type == onnx.TensorProto.INT64 and is_small:
            values = onnx.numpy_helper.to_array(tensor).ravel().tolist()
            written.update(value for value in values if 1 < value <= 8192)
    hidden = graph.widths[:1]
    stated = [*configured, *sorted(heads)]
    divided = [width // count for width in hidden for count in stated if width % count == 0]
    ordered = [1, *stated, *divided, *(value for value, _ in written.most_common(8)), *hidden]
    return list(dict.fromkeys([*ordered, *_COMMON_SIZES]))[:_MOST_SIZES]


def _may_be_past(port: Port) -> bool:
    return len(port.dims) >= 2 and (port.is_float or port.dtype in ("int8", "uint8"))


def _is_numbered(port: Port) -> bool:
    """As a layer's state is, even one called hidden_state.0."""
    return port.is_float and says(port.name, r"state.*\d|\d.*state")


def _is_extended(graph: GraphIndex, port: Port) -> bool:
    return any(
        node.op_type in _EXTENDERS or (node.op_type == "MultiHeadAttention" and index in (6, 7))
        for node, index in graph.uses(port.name)
    )


def _is_convolved(graph: GraphIndex, port: Port) -> bool:
    joined = [node.output[0] for node, _ in graph.uses(port.name) if node.op_type == "Concat"]
    return any("Conv" in op for name in (port.name, *joined) for op in graph.used_by(name))


def _time_costs(graph: GraphIndex, port: Port) -> tuple[float, ...]:
    rank = len(port.dims)
    joined = {
        (whole_attribute(node, "axis") or 0) % rank
        for node, _ in graph.consumers[port.name]
        if node.op_type == "Concat"
    }
    return tuple(
        2.0 * (bool(joined) and axis not in joined)
        + (2 if isinstance(dim, int) else 0 if says(dim, TIME_NAMES) else 1)
        + 3 * says(dim, BATCH_NAMES)
        + 0.25 * (axis != rank - 2)
        for axis, dim in enumerate(port.dims)
    )


def size_costs(dim: int | str, sizes: list[int]) -> list[tuple[float, int]]:
    if isinstance(dim, int):
        return [(0, dim)]
    doubt = 3 if says(dim, BATCH_NAMES) and not says(dim, r"head|\*") else 0
    return [(rank / 8 + (doubt if rank else 0), size) for rank, size in enumerate(sizes)]


def favour_one_sequence(port: Port, choices: list[list[tuple[float, int]]]) -> None:
    """Of a tensor with no open length, the first open size counts sequences, unless one says so."""
    free = [axis for axis, dim in enumerate(port.dims) if isinstance(dim, str)]
    if free and not any(says(dim, BATCH_NAMES) for dim in port.dims):
        choices[free[0]] = [(cost + 3 * (size > 1), size) for cost, size in choices[free[0]]]


def _pasts(ports: list[Port], time_axis: int, shape: tuple[int, ...]) -> CacheGroup:
    return tuple(
        Cache(
            past=port.name,
            present="",
            dtype=port.dtype,
            shape=shape,
            batch_axis=None,
            time_axis=time_axis,
        )
        for port in ports
    )
