"""What an input other than a cache may be. Each guess has a cost: the lowest is tried first."""

from collections.abc import Iterator

from kvdecode.exports.probing.graph_index import GraphIndex, Port, says
from kvdecode.graphs.signature import Axis, Input, Role

BATCH_NAMES = r"batch|^(b|bs|bsz)$"
TIME_NAMES = r"seq|len|time|tok|past|total|^[stpl]$"
AGAINST_ITS_NAME = 8.0

_NAMES = {
    "has_past": r"use_?cache|branch|(has|use|with)_?past",
    "zeros": r"token_?type|segment|logits_to_keep",
    "mask": r"mask|bias",
    "length": r"len(gth)?s?(_k)?$|offset|start_?pos|n_past",
    "positions": r"position|(^|_)pos(_|$)",
    "past": r"past|cache|kv|key|value",
    "hidden": r"hidden|embed",
    "ids": r"input_?ids|token",
}
_MASK_OPS = {"Where", "Equal", "Not", "And", "Or", "Sub", "ReduceSum", "CumSum"}
_ADDED_TO_BLOCK = {"float16": -6e4} | dict.fromkeys(("bfloat16", "float32", "float64"), -1e30)
_ADDED_TO_BLOCK |= dict.fromkeys(("int32", "int64"), -1e9)

# 0 stands for whatever size is declared.
_PER_TOKEN: list[tuple[Axis, ...]] = [("batch", "new"), ("new", "batch"), ("new",)]
_PER_SEQUENCE: list[tuple[Axis, ...]] = [(), ("batch",), ("batch", 1)]
_MASKS: list[tuple[Axis, ...]] = [
    ("total",),
    ("batch", "total"),
    ("new", "total"),
    ("total", "batch"),
    ("batch", "new", "total"),
    ("batch", 1, "total"),
    (0, "new", "total"),
    ("batch", 0, "new", "total"),
    ("batch", 1, 1, "total"),
]
_LENGTHS: list[tuple[Role, int, str]] = [
    ("past_length", 0, r"past|offset|start|cache"),
    ("total_length", 0, r"total|kv"),
    ("total_length", -1, r"seqlens"),
    ("new_length", 0, r"new|input|query"),
]


def named_kind(port: Port) -> str | None:
    return next((kind for kind, pattern in _NAMES.items() if says(port.name, pattern)), None)


def guess_inputs(graph: GraphIndex, port: Port) -> list[tuple[float, Input]]:
    named = named_kind(port)
    guesses = []
    for kind, role, offset, cost, templates in _kinds(graph, port):
        if named == kind:
            cost /= 4
        elif named and {named, kind} != {"positions", "length"}:
            cost += AGAINST_ITS_NAME
        fitting = [axes for template in templates if (axes := _fit(template, port)) is not None]
        for rank, axes in enumerate(fitting):
            guess = Input(name=port.name, role=role, dtype=port.dtype, axes=axes, offset=offset)
            guesses.append((cost + rank / 2 + _clashes(axes, port), guess))
    return guesses


def mask_values(mask: Input) -> list[tuple[float, float]]:
    """The pairs of (visible, blocked) to try.

    Ones and zeros go first. They hide nothing when they are added to the scores, which shows,
    whereas an additive mask in their place can nearly work.
    """
    if mask.dtype not in _ADDED_TO_BLOCK:
        return [(1, 0), (0, 1)]
    return [(1, 0), (0, _ADDED_TO_BLOCK[mask.dtype]), (0, 1)]


def _kinds(
    graph: GraphIndex, port: Port
) -> Iterator[tuple[str, Role, int, float, list[tuple[Axis, ...]]]]:
    used_by, table = graph.used_by(port.name), graph.table(port.name)
    masks = bool(used_by & _MASK_OPS) or port.dtype in ("bool", "uint8")
    masks = masks or (not port.is_float and _gates(graph, port))
    if table is None:
        yield "mask", "mask", 0, 0.5 if masks else 2, _MASKS
        yield "mask", "new_mask", 0, 1.5 if masks else 3, _PER_TOKEN
    if not used_by or named_kind(port) == "zeros" or (table is not None and table.dims[0] <= 4):
        yield "zeros", "zeros", 0, 0.5 if used_by else 3, _PER_TOKEN + _PER_SEQUENCE
    if port.is_float:
        widths = [d for d in port.dims[-1:] if isinstance(d, int)] or graph.widths[:3]
        for rank, width in enumerate(widths):
            yield "hidden", "hidden", 0, 1 + rank, [(*axes, width) for axes in _PER_TOKEN]
    elif "If" in used_by or port.dtype == "bool":
        yield "has_past", "has_past", 0, 0, [(), (1,)]
    if port.dtype == "bool" or (port.is_float and len(port.dims) > 2):
        return
    if not port.is_float:
        yield "ids", "ids", 0, 0 if port == _likeliest_ids(graph) else 4, _PER_TOKEN
    # Multimodal rotary embeddings take a position for each axis, and text has the same on all.
    is_open = all(isinstance(dim, str) for dim in port.dims[:1])
    counts = () if port.is_float else (3, 4, 1) if is_open else (0,)
    stacked: list[tuple[Axis, ...]] = [(count, "batch", "new") for count in counts]
    yield "positions", "positions", 0, 2 if masks else 1, _PER_TOKEN + stacked
    for rank, (role, offset, pattern) in enumerate(_LENGTHS):
        cost = 1 if says(port.name, pattern) else 2 + rank / 4
        yield "length", role, offset, cost + (len(port.dims) == 2), _PER_SEQUENCE


def _gates(graph: GraphIndex, port: Port) -> bool:
    """Whether it multiplies activations, as a mask does before a recurrent layer."""
    products = [node for node, _ in graph.uses(port.name) if node.op_type == "Mul"]
    others = (other for other in graph.inputs.values() if other != port)
    content = [other.name for other in others if len(other.dims) > 2 and other.is_float]
    activations = graph.reached(content, through_shapes=False) if products else set()
    return any(activations.intersection(node.input) for node in products)


def _likeliest_ids(graph: GraphIndex) -> Port | None:
    """No run tells ids from positions if both pick rows of a table, so the tables must."""

    def merit(port: Port) -> tuple[int, ...]:
        table = graph.table(port.name)
        if table is None:
            return ()
        return (
            (table.dims[0],) == graph.result.dims[-1:],
            table.dims[-1],
            not says(table.name, r"wpe|pos"),
            len(graph.consumers[table.name]),
            table.dims[0],
        )

    return max((p for p in graph.inputs.values() if "int" in p.dtype), key=merit, default=None)


def _fit(template: tuple[Axis, ...], port: Port) -> tuple[Axis, ...] | None:
    if len(template) != len(port.dims):
        return None
    axes: list[Axis] = []
    for axis, dim in zip(template, port.dims, strict=True):
        if axis in ("batch", 1) and isinstance(dim, int) and dim != 1:
            return None
        axes.append(axis or (dim if isinstance(dim, int) else 1))
    return tuple(axes)


def _clashes(axes: tuple[Axis, ...], port: Port) -> float:
    cost = 0.0
    for axis, dim in zip(axes, port.dims, strict=True):
        if says(dim, BATCH_NAMES):
            cost += axis != "batch"
        elif says(dim, TIME_NAMES):
            cost += axis not in ("new", "total")
    return cost
