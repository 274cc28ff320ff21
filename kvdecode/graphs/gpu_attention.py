"""Attention on a GPU, in its two forms."""

from functools import cached_property

import numpy as np
from onnx import TensorProto

from kvdecode.graphs.gpu_nodes import GpuNodes
from kvdecode.graphs.gpu_support import window_of
from kvdecode.graphs.gpu_weights import add_rotary, position_runs
from kvdecode.graphs.signature import PAGED_INPUTS, Cache, Input
from kvdecode.models.modules import Norm, Place
from kvdecode.models.parts import Attention
from kvdecode.models.rotary import Rotary
from kvdecode.weights.rows import Array

_BOUNDS = "attention_metadata"
_NORMS_INSIDE_SINCE = (1, 29)
_LOWER_BOUND_SINCE = (1, 30)  # Only with this third bound does it split a long context.
_SHARED_INPUTS = (
    Input(name="input_ids", role="ids", dtype="int32", axes=("batch", "new")),
    Input(name="position_ids", role="positions", dtype="int32", axes=("batch", "new")),
    Input(name="last_positions", role="total_length", dtype="int32", axes=("batch",), offset=-1),
    Input(name="capacity", role="capacity", dtype="int32", axes=(1,)),
    Input(name="first_result", role="first_result", dtype="int32", axes=(1,)),
)


class GpuAttention:
    """Adds attention nodes, and knows the inputs and the caches that they give the graph.

    The kernels write the cache that they read. So a layer that borrows keys and values has a cache
    too, and fills it with its lender's.
    """

    def __init__(self, nodes: GpuNodes) -> None:
        self._nodes, self._paged = nodes, nodes.target.form == "paged"
        self._tables: dict[Rotary, list[str]] = {}
        self._keys_and_values: dict[int, list[str]] = {}
        count = 3 if nodes.target.fuses_from(_LOWER_BOUND_SINCE) else 2
        bound = Input(name=_BOUNDS, role="bounds", dtype="int32", axes=(count,))
        bounds = (bound,) * nodes.target.bounds
        self.inputs = PAGED_INPUTS + bounds if self._paged else _SHARED_INPUTS
        self.caches: list[Cache] = []
        mixers = [block.mixer for block in nodes.weights.spec.blocks]
        self._lenders = {mixer.borrows for mixer in mixers if isinstance(mixer, Attention)}

    def add(self, qkv: str, attention: Attention, at: Place) -> str:
        """Normalise, rotate, write the caches and attend. Zeros fill heads that are too small."""
        attended = self._attend(self._prepared(qkv, attention, at), attention, at)
        if _head_size(attention) == attention.head_size:
            return attended
        return self._nodes.pick(attended, np.flatnonzero(_used(attention, attention.heads)))

    def wanted_rows(self, x: str) -> str:
        """Keep the tokens whose logits the step asks for."""
        graph, name = self._nodes.graph, f"{x}.wanted"
        if self._paged:
            return graph.node("", "Gather", [x, "logit_rows"], [name], axis=0)
        end = graph.constant("results.end", np.array([np.iinfo(np.int32).max], np.int32))
        axis = graph.constant("results.axis", np.array([1], np.int32))
        return graph.node("", "Slice", [x, "first_result", end, axis], [name])

    def _prepared(self, qkv: str, attention: Attention, at: Place) -> list[str]:
        """Do what the attention kernel cannot. Returns its inputs, which may still be one."""
        nodes, size = self._nodes, attention.head_size
        norms = [] if self._normalises_inside(attention, at) else attention.norms(at)
        heads = [attention.heads, attention.kv_heads, attention.kv_heads]
        projections = 1 if attention.borrows is not None else 3 - attention.key_is_value
        rotary = None if _rotates_inside(attention) else attention.rotary
        changes = norms or rotary or attention.value_norm or attention.growth
        if projections == 3 and not changes and at.index not in self._lenders:
            return [self._filled(qkv, sum(heads), attention)]
        parts = nodes.split(qkv, [count * size for count in heads[:projections]])
        if projections == 2:
            parts.append(parts[1])
        for i, norm in enumerate(norms):
            parts[i] = self._normalised(parts[i], norm)
        if attention.value_norm and projections > 1:
            parts[2] = nodes.rms_norm(parts[2], np.ones(size, nodes.dtype.dtype), size, at.epsilon)
        if attention.growth:
            parts[0] = nodes.op("Mul", parts[0], self._growth(attention, *attention.growth))
        for i in range(min(projections, 2)) if rotary else ():
            parts[i] = self._rotated(parts[i], heads[i], attention)
        parts = [self._filled(*part, attention) for part in zip(parts, heads, strict=False)]
        self._keys_and_values[at.index] = parts[1:]
        owner = at.index if attention.borrows is None else attention.borrows
        return [parts[0], *self._keys_and_values[owner]]

    def _normalises_inside(self, attention: Attention, at: Place) -> bool:
        """The kernel can, if nothing outside it comes after the norms or reads the keys.

        GroupQueryAttention could too, but would then give up its fast way of decoding.
        """
        has_kernel = self._paged and self._nodes.target.fuses_from(_NORMS_INSIDE_SINCE)
        turns_outside = attention.rotary is not None and not _rotates_inside(attention)
        is_filled = _head_size(attention) > attention.head_size
        has_more = turns_outside or is_filled or attention.growth or at.index in self._lenders
        return has_kernel and len(attention.norms(at)) == 2 and not has_more

    def _normalised(self, x: str, norm: Norm) -> str:
        weight = self._nodes.weight(norm, self._nodes.dtype)
        return self._nodes.rms_norm(x, weight, norm.shape[0], norm.epsilon)

    def _growth(self, attention: Attention, rate: float, period: int) -> str:
        nodes, name = self._nodes, f"growth.{rate}.{period}"
        if name not in nodes.graph.initializers:
            positions = np.concatenate(
                [*map(np.arange, position_runs(nodes.graph, attention.rotary))]
            )
            factors = 1 + rate * np.log1p(positions[:, None] // period, dtype=np.float32)
            nodes.vector(name, factors, nodes.dtype)
        return nodes.op("Gather", name, "position_ids", axis=0)

    def _rotated(self, x: str, heads: int, attention: Attention) -> str:
        """The kernel wants a batch axis, so in the paged form each token is a sequence."""
        assert attention.rotary
        rotated = self._nodes.op(
            "com.microsoft.RotaryEmbedding",
            self._nodes.op("Reshape", x, np.array([0, -1, heads * attention.head_size], np.int64)),
            self._positions,
            *self._waves(attention.rotary),
            num_heads=heads,
            rotary_embedding_dim=2 * attention.rotary.pairs,
        )
        return self._nodes.reshaped(rotated, -1)

    @cached_property
    def _positions(self) -> str:
        batch = self._nodes.op("Reshape", "position_ids", np.array([0, -1], np.int64))
        return self._nodes.op("Cast", batch, to=TensorProto.INT64)

    def _filled(self, x: str, heads: int, attention: Attention) -> str:
        if _head_size(attention) == attention.head_size:
            return x
        nodes, used = self._nodes, _used(attention, heads)
        return nodes.op("Mul", nodes.pick(x, used.cumsum() - 1), used.astype(nodes.dtype.dtype))

    def _attend(self, parts: list[str], attention: Attention, at: Place) -> str:
        nodes, paged = self._nodes, self._paged
        heads, size = attention.kv_heads, _head_size(attention)
        if paged:
            op, lengths = "PagedAttention", ["cumulative_lengths", "past_lengths", "page_table"]
        else:
            op, lengths = "GroupQueryAttention", ["last_positions", "capacity"]
        window = window_of(attention, nodes.weights.spec)
        if window and nodes.target.provider == "webgpu":
            nodes.capturable = False  # or it ignores the window
        caches = [
            Cache(
                past=f"past.{at.index}.{kind}",
                present=f"present.{at.index}.{kind}",
                dtype=nodes.dtype.dtype.name,
                shape=(1, heads, size) if paged else (1, heads, 1, size),
                batch_axis=None if paged else 0,
                time_axis=0 if paged else 2,
                window=window,
            )
            for kind in ("key", "value")
        ]
        self.caches += caches
        inputs = [*parts, "", ""][:3] + [cache.past for cache in caches] + lengths
        if attention.rotary and _rotates_inside(attention):
            inputs += self._waves(attention.rotary)
        if sinks := attention.sinks(at):
            inputs += [""] * (11 - len(inputs)) + [nodes.weight(sinks, nodes.dtype)]
        fields = {}
        if self._normalises_inside(attention, at):
            norms = attention.norms(at)
            inputs += [""] * (12 - len(inputs)) + [nodes.weight(n, nodes.dtype) for n in norms]
            fields["qk_norm_epsilon"] = float(norms[0].epsilon)
        if paged and nodes.target.bounds:
            inputs += [""] * (16 - len(inputs)) + [_BOUNDS]
        return nodes.graph.node(
            "com.microsoft",
            op,
            inputs,
            [f"attention.{at.index}", *(cache.present for cache in caches)],
            num_heads=attention.heads,
            kv_num_heads=heads,
            scale=attention.scale,
            do_rotary=int(_rotates_inside(attention)),
            local_window_size=window or -1,
            softcap=float(attention.score_cap or 0),
            **fields,
        )

    def _waves(self, rotary: Rotary) -> list[str]:
        if rotary not in self._tables:
            name = f"rotary.{len(self._tables)}"
            self._tables[rotary] = add_rotary(self._nodes.graph, name, rotary, self._nodes.dtype)
        return self._tables[rotary]


def _head_size(attention: Attention) -> int:
    """The size of a cached head. The kernels take multiples of 8."""
    return attention.head_size + -attention.head_size % 8


def _rotates_inside(attention: Attention) -> bool:
    """The attention kernels turn multiples of 16 dimensions, and know only true positions."""
    if (rotary := attention.rotary) is None or len(rotary.tables()) > 1:
        return False
    return attention.head_size % 16 == 0 and rotary.pairs % 8 == 0


def _used(attention: Attention, heads: int) -> Array:
    """Which columns of so many filled heads are the model's own."""
    return np.tile(np.arange(_head_size(attention)) < attention.head_size, heads)
