"""Attention on a GPU, in its two forms: all that differs between them is here."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from onnx import TensorProto

from kvdecode.errors import DeviceError
from kvdecode.graphs.gpu_weights import add_rotary, add_vector
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.graphs.signature import PAGED_INPUTS, Cache, Input, Layout
from kvdecode.graphs.writer import GraphWriter
from kvdecode.models.modules import Norm, Paged
from kvdecode.models.parts import Attention
from kvdecode.models.rotary import Rotary
from kvdecode.weights.formats import PRECISIONS
from kvdecode.weights.rows import Array

CONTRIB = "com.microsoft"

_MAX_HEAD_SIZE = 256
_BOUNDS = Input(name="attention_metadata", role="bounds", dtype="int32", axes=(2,))
_SHARED_INPUTS = (
    Input(name="input_ids", role="ids", dtype="int32", axes=("batch", "new")),
    Input(name="position_ids", role="positions", dtype="int32", axes=("batch", "new")),
    Input(name="last_positions", role="total_length", dtype="int32", axes=("batch",), offset=-1),
    Input(name="capacity", role="capacity", dtype="int32", axes=(1,)),
    Input(name="first_result", role="first_result", dtype="int32", axes=(1,)),
)


def pick(graph: GraphWriter, x: str, columns: Array, name: str) -> str:
    """Rearrange the last axis."""
    indices = graph.constant(f"{name}.columns", columns.astype(np.int32))
    return graph.node("", "Gather", [x, indices], [name], axis=-1)


class GpuAttention:
    """Adds attention nodes, and knows the inputs and the caches that they give the graph."""

    def __init__(self, graph: GraphWriter, target: GpuTarget) -> None:
        self._graph, self._target, self._dtype = graph, target, PRECISIONS[target.dtype]
        # WebGPU computes a window only in GroupQueryAttention, and only with capture off.
        # Anywhere else it gives wrong values, and no error.
        states = [each for each in graph.weights.spec.states() if isinstance(each, Paged)]
        is_frail = target.provider == "webgpu" and any(map(self._window, states))
        self._paged = target.form == "paged" and not is_frail
        self._token_axes = [0] if self._paged else [0, 0]  # as Reshape keeps them
        self._tables: dict[Rotary, list[str]] = {}
        self.layout: Layout = "paged" if self._paged else "shared"
        self.inputs = PAGED_INPUTS + (_BOUNDS,) * target.bounds if self._paged else _SHARED_INPUTS
        self.capturable = target.bounds if self._paged else not is_frail
        self.caches: list[Cache] = []

    def add(self, qkv: str, attention: Attention, state: Paged, norms: Sequence[Norm]) -> str:
        """Normalise, rotate, write the caches and attend. Zeros fill heads that are too small."""
        self._check(attention)
        prepared = self._prepared(qkv, attention, norms)
        attended = self._attend([self._filled(*part, state) for part in prepared], attention, state)
        if _head_size(state) == state.head_size:
            return attended
        columns = np.flatnonzero(_used(state, attention.heads))
        return pick(self._graph, attended, columns, f"{attended}.cut")

    def wanted_rows(self, x: str) -> str:
        """Keep the tokens whose logits the step asks for."""
        graph, name = self._graph, f"{x}.wanted"
        if self._paged:
            return graph.node("", "Gather", [x, "logit_rows"], [name], axis=0)
        end = graph.constant("results.end", np.array([np.iinfo(np.int32).max], np.int32))
        axis = graph.constant("results.axis", np.array([1], np.int32))
        return graph.node("", "Slice", [x, "first_result", end, axis], [name])

    def _check(self, attention: Attention) -> None:
        if attention.head_size > _MAX_HEAD_SIZE:
            raise DeviceError(
                f"The model's head size is {attention.head_size}, and attention on a GPU takes at "
                f"most {_MAX_HEAD_SIZE}. Use device cpu."
            )
        if self._target.provider == "webgpu" and attention.score_cap is not None:
            raise DeviceError(
                "The model caps its attention scores (attn_logit_softcapping), which WebGPU's "
                "attention cannot do. Use device cpu or cuda."
            )

    def _window(self, state: Paged) -> int | None:
        """A window that no sequence outgrows would only rule out the faster kernels."""
        return state.window if (state.window or 0) < self._graph.weights.spec.max_length else None

    def _prepared(
        self, qkv: str, attention: Attention, norms: Sequence[Norm]
    ) -> list[tuple[str, int]]:
        """Do what the attention kernel cannot. Returns its inputs, with their numbers of heads."""
        heads, size = [attention.heads, attention.kv_heads, attention.kv_heads], attention.head_size
        rotary = None if _rotates_inside(attention) else attention.rotary
        if not norms and rotary is None:
            return [(qkv, sum(heads))]
        names = [f"{qkv}.query", f"{qkv}.key", f"{qkv}.value"]
        widths = self._graph.constant(f"{qkv}.widths", np.array(heads, np.int64) * size)
        self._graph.node("", "Split", [qkv, widths], names, axis=-1)
        for i in (0, 1):
            if norms:
                names[i] = self._normalised(names[i], norms[i])
            if rotary is not None:
                names[i] = self._rotated(names[i], heads[i], size, rotary)
        return list(zip(names, heads, strict=True))

    def _normalised(self, x: str, norm: Norm) -> str:
        graph, op = self._graph, "SimplifiedLayerNormalization"
        weight = add_vector(graph, norm.weight, graph.weights.vector(norm.weight), self._dtype)
        by_head = self._reshaped(x, [*self._token_axes, -1, *norm.shape])
        graph.node(
            "", op, [by_head, weight], [norm.name], axis=-1, epsilon=norm.epsilon, stash_type=1
        )
        return self._reshaped(norm.name, [*self._token_axes, -1])

    def _rotated(self, x: str, heads: int, head_size: int, rotary: Rotary) -> str:
        """The kernel wants a batch axis, so in the paged form each token is a sequence."""
        rotated = self._graph.node(
            CONTRIB,
            "RotaryEmbedding",
            [self._reshaped(x, [0, -1, heads * head_size]), self._positions, *self._waves(rotary)],
            [f"{x}.rotated"],
            num_heads=heads,
            rotary_embedding_dim=2 * rotary.pairs,
        )
        return self._reshaped(rotated, [*self._token_axes, -1])

    @cached_property
    def _positions(self) -> str:
        batch = self._reshaped("position_ids", [0, -1])
        return self._graph.node("", "Cast", [batch], ["position_ids.wide"], to=TensorProto.INT64)

    def _filled(self, x: str, heads: int, state: Paged) -> str:
        if _head_size(state) == state.head_size:
            return x
        used = _used(state, heads)
        spread = pick(self._graph, x, used.cumsum() - 1, f"{x}.spread")
        mask = self._graph.constant(f"{x}.mask", used.astype(self._dtype.dtype))
        return self._graph.node("", "Mul", [spread, mask], [f"{x}.filled"])

    def _attend(self, parts: list[str], attention: Attention, state: Paged) -> str:
        heads, size, paged = state.heads, _head_size(state), self._paged
        if paged:
            op, lengths = "PagedAttention", ["cumulative_lengths", "past_lengths", "page_table"]
        else:
            op, lengths = "GroupQueryAttention", ["last_positions", "capacity"]
        caches = [
            Cache(
                past=f"past.{state.name}.{kind}",
                present=f"present.{state.name}.{kind}",
                dtype=self._dtype.dtype.name,
                shape=(1, heads, size) if paged else (1, heads, 1, size),
                batch_axis=None if paged else 0,
                time_axis=0 if paged else 2,
                window=self._window(state),
            )
            for kind in ("key", "value")
        ]
        self.caches += caches
        inputs = [*parts, "", ""][:3] + [cache.past for cache in caches] + lengths
        if attention.rotary and _rotates_inside(attention):
            inputs += self._waves(attention.rotary)
        if _BOUNDS in self.inputs:
            inputs += [""] * (16 - len(inputs)) + [_BOUNDS.name]
        return self._graph.node(
            CONTRIB,
            op,
            inputs,
            [f"attention.{state.name}", *(cache.present for cache in caches)],
            num_heads=attention.heads,
            kv_num_heads=heads,
            scale=attention.scale,
            do_rotary=int(_rotates_inside(attention)),
            local_window_size=self._window(state) or -1,
            softcap=float(attention.score_cap or 0),
        )

    def _waves(self, rotary: Rotary) -> list[str]:
        if rotary not in self._tables:
            name = f"rotary.{len(self._tables)}"
            self._tables[rotary] = add_rotary(self._graph, name, rotary, self._dtype)
        return self._tables[rotary]

    def _reshaped(self, x: str, shape: list[int]) -> str:
        sizes = self._graph.constant(f"{x}.shape", np.array(shape, np.int64))
        return self._graph.node("", "Reshape", [x, sizes], [f"{x}.reshaped"])


def _head_size(state: Paged) -> int:
    """The size of a cached head. The kernels take multiples of 8."""
    return state.head_size + -state.head_size % 8


def _rotates_inside(attention: Attention) -> bool:
    """The attention kernels turn multiples of 16 dimensions, and know only true positions."""
    if (rotary := attention.rotary) is None or len(rotary.tables()) > 1:
        return False
    return attention.head_size % 16 == 0 and rotary.pairs % 8 == 0


def _used(state: Paged, heads: int) -> Array:
    """Which columns of so many filled heads are the model's own."""
    return np.tile(np.arange(_head_size(state)) < state.head_size, heads)
