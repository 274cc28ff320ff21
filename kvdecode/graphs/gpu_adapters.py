"""Adapters on a GPU, in shapes that do not depend on which of them a batch uses.

A token is multiplied by every adapter's `down`, side by side. A mask, gathered by its adapter's
number, keeps its own columns, and one product with all the `up` gives what is added.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from onnx import GraphProto

from kvdecode.graphs.gpu_weights import narrowed
from kvdecode.graphs.sites import Site
from kvdecode.graphs.writer import GraphParts
from kvdecode.weights.formats import PRECISIONS
from kvdecode.weights.low_rank import Unmerged
from kvdecode.weights.rows import Array, padded

_RANKS = 8  # Tensor cores want a multiple of so many.


def add(
    graph: GraphProto,
    parts: GraphParts,
    sites: Sequence[tuple[Site, str]],
    adapters: Sequence[Unmerged],
) -> None:
    """Each site comes with the input that has its rows' adapters."""
    by_output = {site.output: (site, numbers) for site, numbers in sites}
    masks: dict[object, str] = {}
    for node in graph.node:
        parts.nodes.append(node)
        if found := by_output.get(node.output[0]):
            node.name = node.output[0] = f"{node.output[0]}.base"
            _adapt(parts, *found, adapters, masks)
    del graph.node[:]
    graph.node.extend(parts.nodes)


def _adapt(
    parts: GraphParts,
    site: Site,
    numbers: str,
    adapters: Sequence[Unmerged],
    masks: dict[object, str],
) -> None:
    """Sites whose ranks are alike share a mask."""

    def stored(name: str, values: Array) -> str:
        name, start = f"{site.output}.{name}", parts.next_offset()
        values = narrowed(values, PRECISIONS[site.dtype], f"adapter of {min(site.modules)}")
        parts.put(start, values)
        parts.external(name, values.dtype, values.shape, start)
        return name

    def op(kind: str, name: str, *inputs: str) -> str:
        return parts.node("", kind, [*inputs], [f"{site.output}{name}"])

    down, up, owners, gains = _side_by_side(site, adapters)
    if (key := (numbers, site.dtype, site.factor, owners.tobytes())) not in masks:
        mask = np.float32(site.factor) * (np.arange(1 + len(adapters))[:, None] == owners)
        masks[key] = op("Gather", ".mask", stored("masks", mask), numbers)
    if site.is_lookup:
        reduced = op("Gather", ".reduced", stored("down", down.T), site.input)
    else:
        reduced = op("MatMul", ".reduced", site.input, stored("down", down.T))
    change = op("MatMul", ".change", op("Mul", ".own", reduced, masks[key]), stored("up", up))
    base = f"{site.output}.base"
    if (gains != 1).any():
        base = op("Mul", ".gained", base, op("Gather", ".gain", stored("gains", gains), numbers))
    op("Add", "", base, change)


def _side_by_side(site: Site, adapters: Sequence[Unmerged]) -> tuple[Array, Array, Array, Array]:
    """[ranks, inputs], [ranks, outputs], each rank's adapter, and gains by adapter."""
    ends = [0, *accumulate(site.modules.values())]
    gains = np.ones((1 + len(adapters), ends[-1]), np.float32)
    downs, ups, owners = [], [], []
    for number, adapter in enumerate(adapters, 1):
        for module, (start, stop) in zip(site.modules, pairwise(ends), strict=True):
            if (own := adapter.modules.get(module)) is None:
                continue
            downs.append(own.down)
            ups.append(np.pad(own.up.T, [(0, 0), (start, ends[-1] - stop)]))
            owners.append(np.full(len(own.down), number))
            if own.gains is not None:
                gains[number, start:stop] = own.gains
    down, up, owner = (padded(np.concatenate(each), _RANKS) for each in (downs, ups, owners))
    return down, up, owner, gains
