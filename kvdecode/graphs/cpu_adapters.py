"""Adapters for the CPU's stages. csrc/kernels/adapters.h says how they are multiplied.

All their values are one tensor of bytes. A stage's table has a row for each adapter: where its part
starts in lines of 64 bytes, whether it has gains, and its rank in each module. That part is:

    a product   the modules' `down` as one int16 matrix, `up` by tile, and any fp32 gains
    a lookup    fp32 [ids][rank], [rank][outputs], and any gains
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from onnx import GraphProto, helper

from kvdecode.graphs.cpu_packing import TILE, by_column, fuse, pack
from kvdecode.graphs.sites import Site
from kvdecode.graphs.writer import GraphParts
from kvdecode.weights.formats import INT16
from kvdecode.weights.low_rank import LowRank, Unmerged
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, padded

_DATA = "adapters.data"
_LINE = 64


def add(
    graph: GraphProto,
    parts: GraphParts,
    sites: Sequence[tuple[Site, str]],
    adapters: Sequence[Unmerged],
) -> None:
    """Each site comes with the input that has its rows' adapters."""
    (node,) = graph.node
    inputs, end = {name: place for place, name in enumerate(node.input)}, 0
    for site, numbers in sites:
        table = []
        for adapter in adapters:
            own = [adapter.modules.get(module) for module in site.modules]
            has_gains = any(each and each.gains is not None for each in own)
            table.append(
                [end // _LINE, has_gains, *(len(each.down) if each else 0 for each in own)]
            )
            for array in _arrays(site, own, has_gains):
                end = parts.put(end, array.ravel())
            end = parts.put(end, np.zeros(-end % _LINE, np.uint8))
        ends = [TILE // 2, TILE] if site.gated else [*accumulate(site.modules.values())]
        name = f"adapters.{site.stage}"
        operands = {
            "adapters": numbers,
            "adapter_table": parts.constant(f"{name}.table", np.array(table, np.int32)),
            "module_ends": parts.constant(f"{name}.ends", np.array(ends, np.int32)),
            "adapter_data": _DATA,
        }
        node.attribute.extend(
            helper.make_attribute(f"{site.stage}.{field}", inputs.setdefault(given, len(inputs)))
            for field, given in operands.items()
        )
    node.input[:] = inputs
    parts.external(_DATA, np.dtype(np.uint8), [end], 0)


def _arrays(site: Site, own: Sequence[LowRank | None], has_gains: bool) -> Iterator[Array]:
    present = [each for each in own if each]
    if not present:
        return
    widths = [*zip(own, site.modules.values(), strict=True)]
    if site.is_lookup:
        yield from (present[0].down.T, present[0].up.T)
    else:
        downs = np.concatenate([padded(each.down, TILE) for each in present])
        yield pack(convert(downs, INT16))
        rank = max(len(each.down) for each in present)
        ups = [each.up if each else np.zeros((width, rank), np.float32) for each, width in widths]
        yield _packed_up(fuse([padded(up, 1, rank + -rank % TILE) for up in ups], site.gated))
    if has_gains:
        gains = [
            each.gains if each and each.gains is not None else np.ones(width, np.float32)
            for each, width in widths
        ]
        yield padded(fuse(gains, site.gated), TILE)


def _packed_up(up: Array) -> Array:
    """As `pack` would, but it pads the inputs to whole blocks."""
    rows = convert(padded(up, TILE), INT16)
    assert rows.scales is not None
    lanes = [np.ascontiguousarray(part).view(np.uint32) for part in (rows.values, rows.scales)]
    return by_column(np.concatenate(lanes, axis=1), len(rows.values) // TILE)
