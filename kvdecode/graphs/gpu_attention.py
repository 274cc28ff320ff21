"""Attention on a GPU, in its two forms: all that differs between them is here."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from onnx import TensorProto

from kvdecode.errors import DeviceError
from kvdecode.graphs.gpu_weights import add_rotary, add_vector
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.graphs.writer import PAGED_INPUTS, Dimensions, GraphWriter
from kvdecode.models.spec import Layer, Spec
from kvdecode.weights.rows import FLOATS, Array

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
    """The size of a cached head. The kernels take multiples of 8."""
    return layer.head_size + -layer.head_size % 8


def fitted(target: GpuTarget, spec: Spec) -> GpuTarget:
    """The target, in a form whose attention computes this model. Refuses where there is none."""
    for layer in spec.layers:
        if layer.head_size > _MAX_HEAD_SIZE:
            raise DeviceError(
                f"The model's head size is {layer.head_size}, and attention on a GPU takes at most "
                f"{_MAX_HEAD_SIZE}. Use device cpu."
            )
        if target.provider == "webgpu" and layer.score_cap is not None:
            raise DeviceError(
                "The model caps its attention scores (attn_logit_softcapping), which WebGPU's "
                "attention cannot do. Use device cpu or cuda."
            )
    return (
        replace(target, form="shared", bounds=False) if has_frail_window(target, spec) else target
    )


def has_frail_window(target: GpuTarget, spec: Spec) -> bool:
    """WebGPU computes a window only in GroupQueryAttention, and only with capture off.

    Anywhere else it gives wrong values, and no error.
    """
    return target.provider == "webgpu" and any(_window(spec, layer) for layer in spec.layers)


def pick(graph: GraphWriter, x: str, columns: Array, name: str) -> str:
    """Rearrange the last axis."""
    indices = graph.constant(f"{name}.columns", columns.astype(np.int32))
    return graph.node("", "Gather", [x, indices], [name], axis=-1)


def _window(spec: Spec, layer: Layer) -> int | None:
    """A window that no sequence outgrows would only rule out the faster kernels."""
    return layer.window if layer.window is not None and layer.window < spec.max_length else None


def _rotates_inside(layer: Layer) -> bool:
    """The attention kernels turn multiples of 16 dimensions, and know only true positions."""
    if layer.rotary is None or layer.long_rotary is not None:
        return False
    return layer.head_size % 16 == 0 and len(layer.rotary) % 8 == 0


class Attention:
    """Adds attention nodes, and knows the inputs and outputs that they give the graph."""

    def __init__(self, graph: GraphWriter, target: GpuTarget) -> None:
        self._graph, self._target, self._spec = graph, target, graph.weights.spec
        self._paged = target.form == "paged"
        self._token_axes = [0] if self._paged else [0, 0]  # as Reshape keeps them
        self._rotaries: dict[object, list[str]] = {}
        self.inputs = dict(PAGED_INPUTS if self._paged else _SHARED_INPUTS)
        if self._paged and target.bounds:
            self.inputs["attention_metadata"] = [2]
        self.results = ["results"] if self._paged else ["batch", "results"]
        self.caches: dict[str, Dimensions] = {}

    def add(self, qkv: str, index: int, layer: Layer) -> str:
        """Normalise, rotate, write the caches and attend. Zeros fill heads that are too small."""
        at = f"layers.{index}"
        parts = [self._filled(x, heads, layer) for x, heads in self._prepared(qkv, at, layer)]
        attended = self._attend(parts, index, layer)
        if head_size(layer) == layer.head_size:
            return attended
        columns = np.flatnonzero(_used(layer, layer.heads))
        return pick(self._graph, attended, columns, f"{attended}.cut")

    def wanted_rows(self, x: str) -> str:
        """Keep the tokens whose logits the step asks for."""
        graph, name = self._graph, f"{x}.wanted"
        if self._paged:
            return graph.node("", "Gather", [x, "logit_rows"], [name], axis=0)
        end = graph.constant("results.end", np.array([np.iinfo(np.int32).max], np.int32))
        axis = graph.constant("results.axis", np.array([1], np.int32))
        return graph.node("", "Slice", [x, "first_result", end, axis], [name])

    def _prepared(self, qkv: str, at: str, layer: Layer) -> list[tuple[str, int]]:
        """Do what the attention kernel cannot. Returns its inputs, with their numbers of heads."""
        rotates_outside = layer.rotary is not None and not _rotates_inside(layer)
        if not layer.qk_norm and not rotates_outside:
            return [(qkv, layer.heads + 2 * layer.kv_heads)]
        names = [f"{at}.query", f"{at}.key", f"{at}.value"]
        heads = [layer.heads, layer.kv_heads, layer.kv_heads]
        widths = self._graph.constant(f"{qkv}.widths", np.array(heads, np.int64) * layer.head_size)
        self._graph.node("", "Split", [qkv, widths], names, axis=-1)
        for i in (0, 1):
            if layer.qk_norm:
                names[i] = self._normalised(names[i], layer)
            if rotates_outside:
                names[i] = self._rotated(names[i], heads[i], layer)
        return list(zip(names, heads, strict=True))

    def _normalised(self, module: str, layer: Layer) -> str:
        name = f"{module}_norm"
        values = self._graph.weights.vector(f"{name}.weight")
        weight = add_vector(self._graph, f"{name}.weight", values, self._target.dtype)
        by_head = self._reshaped(module, [*self._token_axes, -1, layer.head_size])
        op, epsilon = "SimplifiedLayerNormalization", self._spec.epsilon
        self._graph.node("", op, [by_head, weight], [name], axis=-1, epsilon=epsilon, stash_type=1)
        return self._reshaped(name, [*self._token_axes, -1])

    def _rotated(self, x: str, heads: int, layer: Layer) -> str:
        """The kernel wants a batch axis, so in the paged form each token is a sequence."""
        assert layer.rotary is not None
        batch = self._reshaped(x, [0, -1, heads * layer.head_size])
        rotated = self._graph.node(
            CONTRIB,
            "RotaryEmbedding",
            [batch, self._positions, *self._tables(layer)],
            [f"{x}.rotated"],
            num_heads=heads,
            rotary_embedding_dim=2 * len(layer.rotary),
        )
        return self._reshaped(rotated, [*self._token_axes, -1])

    @cached_property
    def _positions(self) -> str:
        batch = self._reshaped("position_ids", [0, -1])
        return self._graph.node("", "Cast", [batch], ["position_ids.wide"], to=TensorProto.INT64)

    def _filled(self, x: str, heads: int, layer: Layer) -> str:
        if head_size(layer) == layer.head_size:
            return x
        used = _used(layer, heads)
        spread = pick(self._graph, x, used.cumsum() - 1, f"{x}.spread")
        mask = self._graph.constant(f"{x}.mask", used.astype(FLOATS[self._target.dtype]))
        return self._graph.node("", "Mul", [spread, mask], [f"{x}.filled"])

    def _attend(self, parts: list[str], index: int, layer: Layer) -> str:
        shape: Dimensions
        if self._paged:
            op, lengths = "PagedAttention", ["cumulative_lengths", "past_lengths", "page_table"]
            shape = ["pages", "page_tokens", layer.kv_heads, head_size(layer)]
        else:
            op, lengths = "GroupQueryAttention", ["last_positions", "capacity"]
            shape = ["batch", layer.kv_heads, "cache_tokens", head_size(layer)]
        caches = [f"{index}.key", f"{index}.value"]
        self.caches |= dict.fromkeys(caches, shape)
        inputs = [*parts, "", ""][:3] + [f"past.{each}" for each in caches] + lengths
        if _rotates_inside(layer):
            inputs += self._tables(layer)
        if "attention_metadata" in self.inputs:
            inputs += [""] * (16 - len(inputs)) + ["attention_metadata"]
        return self._graph.node(
            CONTRIB,
            op,
            inputs,
            [f"layers.{index}.attention", *(f"present.{each}" for each in caches)],
            num_heads=layer.heads,
            kv_num_heads=layer.kv_heads,
            scale=layer.attention_scale,
            do_rotary=int(_rotates_inside(layer)),
            local_window_size=_window(self._spec, layer) or -1,
            softcap=float(layer.score_cap or 0),
        )

    def _tables(self, layer: Layer) -> list[str]:
        key = layer.rotary, layer.long_rotary, layer.rotary_scale
        if key not in self._rotaries:
            name = f"rotary.{len(self._rotaries)}"
            self._rotaries[key] = add_rotary(self._graph, name, layer, self._target.dtype)
        return self._rotaries[key]

    def _reshaped(self, x: str, shape: list[int]) -> str:
        sizes = self._graph.constant(f"{x}.shape", np.array(shape, np.int64))
        return self._graph.node("", "Reshape", [x, sizes], [f"{x}.reshaped"])


def _used(layer: Layer, heads: int) -> Array:
    """Which columns of so many filled heads are the model's own."""
    return np.tile(np.arange(head_size(layer)) < layer.head_size, heads)
