"""The CPU's back end: one node, whose stages run under one team of threads. See csrc/ops/."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import TypeAlias

import numpy as np

from kvdecode.graphs.cpu_packing import TILE, fusable, fuse, fused_format, packed_slabs
from kvdecode.graphs.key_gains import key_gains
from kvdecode.graphs.manifest import KvDtype
from kvdecode.graphs.signature import PAGED_INPUTS, Cache, FixedState, Input, Role
from kvdecode.graphs.writer import GraphWriter, new_graph
from kvdecode.models.modules import Linear, Module, Norm, Paged, Place, Shape, Taps
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention, Experts, Recurrence
from kvdecode.models.rotary import Rotary
from kvdecode.weights.formats import INT16
from kvdecode.weights.interface import Weights, input_order
from kvdecode.weights.rows import Array, padded

_INPUTS = (
    *PAGED_INPUTS,
    Input(name="window_table", role="window_table", dtype="int32", axes=("batch", "any")),
    Input(name="slot_reads", role="slot_reads", dtype="int32", axes=("batch",)),
    Input(name="slot_writes", role="slot_writes", dtype="int32", axes=("new",)),
)
_Fields: TypeAlias = dict[str, object]


def write(weights: Weights, folder: Path, *, words: bool = False) -> None:
    """Write the packed weights, a graph for each KV dtype, and the manifest.

    With `words`, a model of 16-bit floats is packed as 16-bit integers.
    """
    words = words and weights.precision in ("fp16", "bf16", "fp8")
    with new_graph(weights, weights.precision, folder) as graph:
        weights.spec.forward(ops := CpuOps(graph, words))
    first: KvDtype = "fp32" if weights.precision == "fp32" else "fp16"
    kv_dtypes: list[KvDtype] = [first, "fp32", "fp16", "int16", "int8"]
    inputs = [given for given in _INPUTS if given.name in ops.inputs]
    graphs = {
        dtype: graph.signature(
            "paged", inputs, [_cache(c, dtype, ops.gains[c.name]) for c in ops.caches], ops.states
        )
        for dtype in kv_dtypes
    }
    graph.save(folder, graphs, weights.precision, capturable=False, words=words)


@dataclass(frozen=True)
class _Columns:
    """Some or all of the result of a stage. Those are numbered from -1 down."""

    stage: int
    width: int
    start: int = 0


@dataclass(frozen=True)
class _Normed:
    x: "_Value"
    norm: Norm


@dataclass(frozen=True)
class _Product:
    x: "_Value"
    modules: Sequence[Linear]
    activation: Activation | None


_Value: TypeAlias = _Columns | _Normed | _Product
"""The last two wait to be used, because one stage computes a product with what surrounds it."""


class CpuOps:
    """Implements `Ops`. It packs a matrix when a stage needs it, so the file is in that order."""

    def __init__(self, graph: GraphWriter, words: bool) -> None:
        self._words = words
        self.inputs: dict[str, int] = {}
        self.caches: list[Paged] = []
        self.gains: dict[str, Array | None] = {}
        self.states: list[FixedState] = []
        self._graph, self._weights = graph, graph.weights
        self._outputs = {"logits": 0}
        self._stages: list[_Fields] = []
        self._angles: dict[Rotary, int] = {}

    def embed(self, tokens: Module, scale: float, positions: Module | None) -> _Value:
        def look_up(role: Role, table: Module, **more: object) -> _Columns:
            matrix = self._matrix([table.weight], False)
            self._graph.site([table], stage=len(self._stages))
            return self._stage("embed", table.shape[1], ids=self._given(role), **matrix, **more)

        x = look_up("ids", tokens, scale=scale)
        return look_up("positions", positions, residual=x) if positions else x

    def norm(self, x: _Value, norm: Norm) -> _Value:
        return _Normed(x, norm)

    def linear(
        self, x: _Value, modules: Sequence[Linear], activation: Activation | None = None
    ) -> _Value:
        spans = fusable(self._weights, self._graph.matrices(modules))
        if len(spans) == 1:
            return _Product(x, modules, activation)
        x = replace(x, x=self._computed(x.x)) if isinstance(x, _Normed) else self._computed(x)
        joined, *others = (self._project(_Product(x, modules[span], None)) for span in spans)
        if activation is not None:
            return self.gate(others[0], joined, activation)
        for other in others:
            joined = self._stage("join", joined.width + other.width, left=joined, right=other)
        return joined

    def split(self, x: _Value, widths: Sequence[int]) -> list[_Value]:
        whole = self._computed(x)
        starts = accumulate(widths, initial=whole.start)
        return [_Columns(whole.stage, *span) for span in zip(widths, starts, strict=False)]

    def gate(self, x: _Value, by: _Value, activation: Activation | None) -> _Value:
        gate = self._computed(by)
        return self._mix(x, gate=gate, gate_width=gate.width, activation=activation)

    def scale(self, x: _Value, factor: float | Module) -> _Value:
        if isinstance(factor, Module):
            factor = float(self._weights.vector(factor.weight)[0])
        return self._mix(x, scale=factor)

    def add(self, stream: _Value, branch: _Value, scale: float) -> _Value:
        more: _Fields = {"residual": self._computed(stream), "scale": scale}
        match branch:
            case _Normed(_Product() as product, Norm(group=None) as norm):
                more |= {"post_norm": self._vector(norm), "epsilon": norm.epsilon}
                return self._project(product, **more)
            case _Product():
                return self._project(branch, **more)
        return self._mix(branch, **more)

    def attend(self, qkv: _Value, attention: Attention, at: Place) -> _Value:
        cache, norms, size = attention.cache(at), attention.norms(at), attention.head_size
        self.caches += attention.states(at)
        if attention.borrows is None:
            self.gains[cache.name] = key_gains(self._weights, attention, at)
        gains = self.gains[cache.name]
        query_norm, key_norm, *_ = *map(self._vector, norms), None, None
        rate, period = attention.growth or (None, None)
        ones = np.ones(size, np.float32)
        return self._stage(
            "attend",
            attention.heads * size,
            angles=attention.rotary and self._rotate(attention.rotary),
            qkv=self._computed(qkv),
            projections=1 if attention.borrows is not None else 3 - attention.key_is_value,
            **self._state(cache.name),
            row_starts=self._given("row_starts"),
            past_lengths=self._given("past_length"),
            page_table=self._given("window_table" if cache.window else "page_table"),
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=self._constant(f"ones.{size}", ones) if attention.value_norm else None,
            key_gains=None if gains is None else self._constant(f"gains.{cache.name}", gains),
            epsilon=norms[0].epsilon if norms else at.epsilon,
            sinks=self._vector(attention.sinks(at)),
            heads=attention.heads,
            kv_heads=cache.heads,
            head_size=size,
            window=cache.window,
            scale=attention.scale,
            score_cap=attention.score_cap,
            growth_rate=rate,
            growth_period=period,
        )

    def convolve(self, x: _Value, taps: Taps, activation: Activation | None) -> _Value:
        by_tap = self._weights.vector(taps.weight).reshape(taps.channels, -1).T
        return self._stage(
            "convolve",
            taps.channels,
            input=self._computed(x),
            taps=self._constant(taps.weight, by_tap),
            bias=self._bias(taps),
            activation=activation,
            **self._slots(taps.state.name, taps.state.shape),
        )

    def scan(
        self,
        query: _Value,
        key: _Value,
        value: _Value,
        decay: _Value,
        rate: _Value | None,
        part: Recurrence,
        at: Place,
    ) -> _Value:
        given = {"query": query, "key": key, "value": value, "decay": decay, "rate": rate}
        strips = -(-part.value_size // TILE)  # csrc/kernels/recurrent.h gives the layout
        return self._stage(
            "scan",
            part.value_width,
            **{name: x and self._computed(x) for name, x in given.items()},
            decay_bias=self._vector(part.decay_bias(at)),
            decay_log=self._vector(part.decay_log(at)),
            skip=self._vector(part.skip(at)),
            heads=part.heads,
            key_heads=part.key_heads,
            key_size=part.key_size,
            value_size=part.value_size,
            **self._slots(part.matrices(at).name, (part.heads * strips, part.key_size * TILE)),
        )

    def experts(self, x: _Value, scores: _Value, part: Experts, at: Place) -> _Value:
        routes = self._stage(
            "route",
            part.chosen,
            scores=self._computed(scores),
            count=part.count,
            chosen=part.chosen,
            weighing=part.weighing,
            score_scale=part.score_scale,
            choice_bias=self._vector(part.choice_bias(at)),
            normalises=int(part.normalises),
            weight_scale=part.weight_scale,
            expert_scales=self._vector(part.expert_scales(at)),
        )
        alpha, limit = part.clamp or (None, None)
        share, up, down = part.chosen / part.count, part.gate_and_up(at), part.down(at)
        self._graph.unused += round(3 * prod(down.shape) * (1 - share))
        inward = self._product(_Product(x, up, part.activation), share)
        inward |= {"alpha": alpha, "limit": limit}
        outward = self._weighted([down], False, share)
        outward = {f"down.{name}": field for name, field in outward.items()}
        return self._stage(
            "experts", at.width, routes=routes, count=part.count, **inward, **outward
        )

    def wanted(self, x: _Value) -> _Value:
        if not isinstance(x, _Columns):
            return replace(x, x=self.wanted(x.x))
        self._graph.has_only_results = True
        return self._stage("pick", x.width, input=x, width=x.width, rows=self._given("result_rows"))

    def logits(self, x: _Value, scale: float, cap: float | None) -> _Value:
        assert isinstance(x, _Product)
        result = self._project(x, scale=scale, cap=cap)
        attributes = {
            f"{index}.{name}": value
            for index, stage in enumerate(self._stages)
            for name, value in stage.items()
        }
        names = [*self.inputs], [*self._outputs]
        self._graph.node("kvdecode", "Stages", *names, count=len(self._stages), **attributes)
        return result

    def _computed(self, x: _Value) -> _Columns:
        if isinstance(x, _Columns):
            return x
        return self._project(x) if isinstance(x, _Product) else self._mix(x)

    def _mix(self, x: _Value, **fields: object) -> _Columns:
        """The stage for all that works on a row without a matrix."""
        if isinstance(x, _Normed):
            norm, x = x.norm, x.x
            assert norm.kind == "rms", "only a product takes a layer norm"
            fields |= {"norm_weight": self._vector(norm), "epsilon": norm.epsilon}
            fields["group"] = norm.group or norm.shape[0]
        given = self._computed(x)
        return self._stage("mix", given.width, input=given, width=given.width, **fields)

    def _project(self, product: _Product, **after: object) -> _Columns:
        fields = self._product(product)
        widths = [module.shape[0] for module in product.modules]
        self._graph.site(product.modules, stage=len(self._stages), gated=bool(fields["gated"]))
        return self._stage(
            "project", widths[0] if fields["gated"] else sum(widths), **fields | after
        )

    def _product(self, product: _Product, share: float = 1) -> _Fields:
        x = product.x
        fields: _Fields = {"activation": product.activation}
        if isinstance(x, _Normed) and x.norm.group in (None, product.modules[0].shape[1]):
            norm, x = x.norm, x.x
            fields |= {"norm": norm.kind, "epsilon": norm.epsilon}
            fields |= {"norm_weight": self._vector(norm), "norm_bias": self._bias(norm)}
        fields["input"] = self._computed(x)
        gated = product.activation is not None and len(product.modules) == 2
        return fields | self._weighted(product.modules, gated, share)

    def _weighted(self, modules: Sequence[Linear], gated: bool, share: float) -> _Fields:
        """A step reads only that share of the matrices."""
        graph, experts = self._graph, modules[0].experts
        fields: _Fields = {"gated": int(gated)}
        if biases := graph.biases(modules):
            fused = padded(fuse([bias.reshape(experts, -1).T for bias in biases], gated), TILE)
            fields["bias"] = self._constant(modules[0].bias, fused.T.ravel())
        matrices = graph.matrices(modules)
        fields |= self._matrix(matrices, gated, experts)
        graph.step_bytes += round(graph.initializers[matrices[0]].dims[0] * share)
        return fields

    def _rotate(self, rotary: Rotary) -> int:
        """The angles of the step's tokens, which layers that rotate alike share."""
        if rotary not in self._angles:
            name, tables = f"rotary.{len(self._angles)}", rotary.tables()
            self._graph.rotaries.append(rotary)
            self._angles[rotary] = self._stage(
                "rotary",
                rotary.pairs,
                ids=self._given("positions"),
                first_ids=self._constant(f"{name}.first_ids", np.array([*tables], np.int32)),
                frequencies=self._constant(name, np.array([*tables.values()], np.float32)),
                scale=rotary.scale,
            ).stage
        return self._angles[rotary]

    def _matrix(self, parts: Sequence[str], gated: bool, experts: int = 1) -> _Fields:
        """A stage's attributes for these matrices as one, which takes the name of the first."""
        graph, shapes = self._graph, [self._weights.shapes[part] for part in parts]
        format = fused_format(self._weights, parts)
        module = self._weights.spec.modules[parts[0]]
        is_router = isinstance(module, Linear) and module.storage == "floats"
        if self._words and format.bits == 16 and not is_router:
            format = INT16
        if parts[0] not in graph.initializers:
            start = end = graph.next_offset()
            for packed, values in packed_slabs(self._weights, parts, format, gated, experts):
                end = graph.put(end, packed)
                graph.advance(values)
            graph.external(parts[0], np.dtype(np.uint8), [end - start], start)
        order = input_order(self._weights, parts[0]) if format.ordered else None
        return {
            "weights": self._input(parts[0]),
            "order": None if order is None else self._constant(f"{parts[0]}.order", order),
            "inputs": shapes[0][1],
            "outputs": (shapes[0][0] if gated else sum(rows for rows, _ in shapes)) // experts,
            **asdict(format),
        }

    def _slots(self, name: str, shape: Shape) -> _Fields:
        ends = {"past": f"past.{name}", "present": f"present.{name}"}
        self.states.append(FixedState(**ends, dtype="float32", shape=shape, batch_axis=None))
        roles: list[Role] = ["row_starts", "slot_reads", "slot_writes"]
        return self._state(name) | {role: self._given(role) for role in roles}

    def _state(self, name: str) -> _Fields:
        present = self._outputs.setdefault(f"present.{name}", len(self._outputs))
        return {"past": self._input(f"past.{name}"), "present": present}

    def _vector(self, module: Module | None) -> int | None:
        if module is None:
            return None
        return self._constant(module.weight, self._weights.vector(module.weight))

    def _bias(self, module: Module) -> int | None:
        name = module.bias
        return self._constant(name, self._weights.vector(name)) if module.has_bias else None

    def _constant(self, name: str, values: Array) -> int:
        if name not in self._graph.initializers:
            self._graph.constant(name, values)
        return self._input(name)

    def _given(self, role: Role) -> int:
        return self._input(next(given.name for given in _INPUTS if given.role == role))

    def _input(self, name: str) -> int:
        """The node's inputs are numbered from 0 up."""
        return self.inputs.setdefault(name, len(self.inputs))

    def _stage(self, kind: str, width: int, /, **fields: object) -> _Columns:
        stage: _Fields = {"kind": kind}
        for name, value in fields.items():
            if isinstance(value, _Columns):
                stage |= {name: value.stage} | (
                    {f"{name}.start": value.start} if value.start else {}
                )
            elif value is not None:
                stage[name] = value
        self._stages.append(stage)
        return _Columns(-len(self._stages), width)


def _cache(state: Paged, dtype: KvDtype, gains: Array | None) -> Cache:
    return Cache(
        past=f"past.{state.name}",
        present=f"present.{state.name}",
        dtype=dtype.replace("fp", "float"),
        shape=(1, 2, state.heads, state.head_size),
        batch_axis=None,
        time_axis=0,
        window=state.window,
        key_gains=() if gains is None or dtype != "int8" else tuple(gains.ravel().tolist()),
    )
