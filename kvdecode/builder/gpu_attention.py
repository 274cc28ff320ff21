"""Attention on a GPU, in its two forms: all that differs between them is here."""

import numpy as np

from kvdecode.architectures.spec import Layer
from kvdecode.builder.gpu_weights import add_rotary
from kvdecode.builder.graph import PAGED_INPUTS, Dimensions, Graph
from kvdecode.builder.matrix import FLOATS, Array, padded
from kvdecode.errors import DeviceError
from kvdecode.manifest import GpuTarget

CONTRIB = "com.microsoft"
_MAX_HEAD_SIZE = 256
_SHARED_INPUTS: dict[str, Dimensions] = {
    "input_ids": ["batch", "new"],
    "position_ids": ["batch", "new"],
    "last_positions": ["batch"],
    "capacity": [1],
    "first_result": [1],
}


def head_size(layer: Layer) -> int:
    """The size of a cached head. The kernels take multiples of 8, and of 16 to rotate them."""
    if layer.head_size > _MAX_HEAD_SIZE:
        raise DeviceError(
            f"The model's head size is {layer.head_size}, and attention on a GPU takes at most "
            f"{_MAX_HEAD_SIZE}. Use device cpu."
        )
    return layer.head_size + -layer.head_size % (8 if layer.rotary is None else 16)


def pick(graph: Graph, x: str, columns: Array, name: str) -> str:
    """Rearrange the last axis."""
    indices = graph.constant(f"{name}.columns", columns.astype(np.int32))
    return graph.node("", "Gather", [x, indices], [name], axis=-1)


class Attention:
    """Adds attention nodes, and knows the inputs and outputs that they give the graph."""

    def __init__(self, graph: Graph, target: GpuTarget) -> None:
        self._graph, self._target = graph, target
        self._paged = target.form == "paged"
        self._rotaries: dict[tuple[float, ...], list[str]] = {}
        self.inputs = dict(PAGED_INPUTS if self._paged else _SHARED_INPUTS)
        if self._paged and target.bounds:
            self.inputs["attention_metadata"] = [2]
        self.results = ["results"] if self._paged else ["batch", "results"]
        self.caches: dict[str, Dimensions] = {}

    def add(self, qkv: str, index: int, layer: Layer) -> str:
        """Rotate, write the caches and attend. Zeros fill heads that are too small."""
        name, size = f"layers.{index}.attention", head_size(layer)
        if size == layer.head_size:
            return self._attend(qkv, index, layer, name)
        # Rotation pairs a head's two halves, so each half is filled separately.
        pieces = 1 if layer.rotary is None else 2
        used = np.arange(size // pieces) < layer.head_size // pieces
        mask = np.tile(used, pieces * (layer.heads + 2 * layer.kv_heads))
        spread = pick(self._graph, qkv, mask.cumsum() - 1, f"{qkv}.spread")
        ones = self._graph.constant(f"{qkv}.mask", mask.astype(FLOATS[self._target.dtype]))
        filled = self._graph.node("", "Mul", [spread, ones], [f"{qkv}.filled"])
        attended = self._attend(filled, index, layer, name)
        return pick(
            self._graph, attended, np.flatnonzero(mask[: layer.heads * size]), f"{name}.cut"
        )

    def wanted_rows(self, x: str) -> str:
        """Keep the tokens whose logits the step asks for."""
        graph, name = self._graph, f"{x}.wanted"
        if self._paged:
            return graph.node("", "Gather", [x, "logit_rows"], [name], axis=0)
        end = graph.constant("results.end", np.array([np.iinfo(np.int32).max], np.int32))
        axis = graph.constant("results.axis", np.array([1], np.int32))
        return graph.node("", "Slice", [x, "first_result", end, axis], [name])

    def _attend(self, qkv: str, index: int, layer: Layer, name: str) -> str:
        shape: Dimensions
        if self._paged:
            op, lengths = "PagedAttention", ["cumulative_lengths", "past_lengths", "page_table"]
            shape = ["pages", "page_tokens", layer.kv_heads, head_size(layer)]
        else:
            op, lengths = "GroupQueryAttention", ["last_positions", "capacity"]
            shape = ["batch", layer.kv_heads, "cache_tokens", head_size(layer)]
        caches = [f"{index}.key", f"{index}.value"]
        self.caches |= dict.fromkeys(caches, shape)
        inputs = [qkv, "", "", *(f"past.{each}" for each in caches), *lengths, *self._rotary(layer)]
        if "attention_metadata" in self.inputs:
            inputs += [""] * (16 - len(inputs)) + ["attention_metadata"]
        return self._graph.node(
            CONTRIB,
            op,
            inputs,
            [name, *(f"present.{each}" for each in caches)],
            num_heads=layer.heads,
            kv_num_heads=layer.kv_heads,
            scale=layer.attention_scale,
            do_rotary=int(layer.rotary is not None),
        )

    def _rotary(self, layer: Layer) -> list[str]:
        if layer.rotary is None:
            return []
        if layer.rotary not in self._rotaries:
            frequencies = padded(np.array(layer.rotary, np.float32), head_size(layer) // 2)
            name = f"rotary.{len(self._rotaries)}"
            tables = add_rotary(self._graph, name, frequencies, self._target.dtype)
            self._rotaries[layer.rotary] = tables
        return self._rotaries[layer.rotary]
