"""The CPU's back end: one node, whose stages run under one team of threads. See csrc/ops/."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from kvdecode.graphs.cpu_packing import TILE, fuse, fused_format, packed_slabs
from kvdecode.graphs.manifest import KvDtype
from kvdecode.graphs.signature import PAGED_INPUTS, Cache
from kvdecode.graphs.writer import GraphWriter, new_graph
from kvdecode.models.modules import Linear, Module, Norm, Paged
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention
from kvdecode.models.rotary import Rotary
from kvdecode.weights.base import Weights
from kvdecode.weights.formats import PRECISIONS
from kvdecode.weights.rows import Array, padded


def write(weights: Weights, folder: Path) -> None:
    """Write the packed weights, a graph for each KV dtype, and the manifest."""
    with new_graph(weights, weights.precision, folder) as graph:
        weights.spec.forward(ops := CpuOps(graph))
    first: KvDtype = "fp32" if weights.precision == "fp32" else "fp16"
    kv_dtypes: list[KvDtype] = [first, "fp32", "fp16", "int8"]
    graphs = {
        dtype: graph.signature("paged", PAGED_INPUTS, [_cache(s, dtype) for s in ops.states])
        for dtype in kv_dtypes
    }
    graph.save(folder, graphs, weights.precision, capturable=False)


@dataclass(frozen=True)
class _Normed:
    x: "_Value"
    norm: Norm


@dataclass(frozen=True)
class _Product:
    x: "_Value"
    modules: Sequence[Linear]
    activation: Activation | None


_Value: TypeAlias = int | _Normed | _Product
"""A number is an input of the node, from 0 up, or the result of a stage, from -1 down. The others
wait to be used, because one stage computes a product with what surrounds it."""


class CpuOps:
    """Implements `Ops`. It packs a matrix when a stage needs it, so the file is in that order."""

    def __init__(self, graph: GraphWriter) -> None:
        self.states: list[Paged] = []
        self._graph, self._weights = graph, graph.weights
        self._inputs = {given.name: place for place, given in enumerate(PAGED_INPUTS)}
        self._step = {given.role: place for place, given in enumerate(PAGED_INPUTS)}
        self._stages: list[dict[str, object]] = []
        self._angles: dict[Rotary, int] = {}

    def embed(self, tokens: Module, scale: float, positions: Module | None) -> _Value:
        def look_up(ids: int, table: Module, **more: object) -> int:
            return self._stage("embed", ids=ids, **self._matrix([table.weight], False), **more)

        x = look_up(self._step["ids"], tokens, scale=scale)
        return look_up(self._step["positions"], positions, residual=x) if positions else x

    def norm(self, x: _Value, norm: Norm) -> _Value:
        return _Normed(x, norm)

    def linear(
        self, x: _Value, modules: Sequence[Linear], activation: Activation | None = None
    ) -> _Value:
        return _Product(x, modules, activation)

    def attend(
        self, qkv: _Value, attention: Attention, state: Paged, norms: Sequence[Norm]
    ) -> _Value:
        self.states.append(state)
        query_norm, key_norm = [self._vector(norm.weight) for norm in norms] or (None, None)
        return self._stage(
            "attend",
            angles=attention.rotary and self._rotate(attention.rotary),
            qkv=self._computed(qkv),
            past=self._input(f"past.{state.name}"),
            present=len(self.states),
            row_starts=self._step["row_starts"],
            past_lengths=self._step["past_length"],
            page_table=self._step["page_table"],
            query_norm=query_norm,
            key_norm=key_norm,
            epsilon=norms[0].epsilon if norms else None,
            heads=attention.heads,
            kv_heads=state.heads,
            head_size=state.head_size,
            window=state.window,
            scale=attention.scale,
            score_cap=attention.score_cap,
        )

    def add(self, stream: _Value, branch: _Value, scale: float) -> _Value:
        more: dict[str, object] = {}
        if isinstance(branch, _Normed):
            more = {"post_norm": self._vector(branch.norm.weight), "epsilon": branch.norm.epsilon}
            branch = branch.x
        return self._project(branch, residual=self._computed(stream), scale=scale, **more)

    def wanted(self, x: _Value) -> _Value:
        if not isinstance(x, int):
            return replace(x, x=self.wanted(x.x))
        return self._stage("pick", input=x, rows=self._step["result_rows"])

    def logits(self, x: _Value, scale: float, cap: float | None) -> _Value:
        result = self._project(x, scale=scale, cap=cap)
        attributes = {
            f"{index}.{name}": value
            for index, stage in enumerate(self._stages)
            for name, value in stage.items()
        }
        outputs = ["logits", *(f"present.{state.name}" for state in self.states)]
        self._graph.node(
            "kvdecode", "Stages", [*self._inputs], outputs, count=len(self._stages), **attributes
        )
        return result

    def _computed(self, x: _Value) -> int:
        return x if isinstance(x, int) else self._project(x)

    def _project(self, product: _Value, **after: object) -> int:
        assert isinstance(product, _Product), "no stage computes a norm without a product"
        x, modules = product.x, product.modules
        if isinstance(x, _Normed):
            norm, x = x.norm, x.x
            after |= {"norm": norm.kind, "epsilon": norm.epsilon}
            after["norm_weight"] = self._vector(norm.weight)
            after["norm_bias"] = self._vector(norm.bias) if norm.has_bias else None
        given = self._computed(x)
        gated = product.activation is not None and len(modules) == 2
        if biases := self._graph.biases(modules):
            after["bias"] = self._constant(modules[0].bias, padded(fuse(biases, gated), TILE))
        matrices = self._graph.matrices(modules)
        matrix = self._matrix(matrices, gated)
        self._graph.step_bytes += self._graph.initializers[matrices[0]].dims[0]
        return self._stage(
            "project",
            input=given,
            gated=int(gated),
            activation=product.activation,
            **matrix,
            **after,
        )

    def _rotate(self, rotary: Rotary) -> int:
        """The angles of the step's tokens, which layers that rotate alike share."""
        if rotary not in self._angles:
            name, tables = f"rotary.{len(self._angles)}", rotary.tables()
            self._graph.rotaries.append(rotary)
            self._angles[rotary] = self._stage(
                "rotary",
                ids=self._step["positions"],
                first_ids=self._constant(f"{name}.first_ids", np.array([*tables], np.int32)),
                frequencies=self._constant(name, np.array([*tables.values()], np.float32)),
                scale=rotary.scale,
            )
        return self._angles[rotary]

    def _matrix(self, parts: Sequence[str], gated: bool) -> dict[str, object]:
        """A stage's attributes for these matrices as one, which takes the name of the first."""
        graph, shapes = self._graph, [self._weights.shapes[part] for part in parts]
        if parts[0] not in graph.initializers:
            start = end = graph.next_offset()
            for packed, values in packed_slabs(self._weights, parts, gated):
                end = graph.put(end, packed)
                graph.advance(values)
            graph.external(parts[0], np.dtype(np.uint8), [end - start], start)
        return {
            "weights": self._input(parts[0]),
            "inputs": shapes[0][1],
            "outputs": shapes[0][0] if gated else sum(outputs for outputs, _ in shapes),
            **asdict(fused_format(self._weights, parts)),
        }

    def _vector(self, name: str) -> int:
        return self._constant(name, self._weights.vector(name))

    def _constant(self, name: str, values: Array) -> int:
        return self._input(self._graph.constant(name, values))

    def _input(self, name: str) -> int:
        return self._inputs.setdefault(name, len(self._inputs))

    def _stage(self, kind: str, **fields: object) -> int:
        self._stages.append({"kind": kind} | {k: v for k, v in fields.items() if v is not None})
        return -len(self._stages)


def _cache(state: Paged, dtype: KvDtype) -> Cache:
    return Cache(
        past=f"past.{state.name}",
        present=f"present.{state.name}",
        dtype=PRECISIONS[dtype].dtype.name,
        shape=(1, 2, state.heads, state.head_size),
        batch_axis=None,
        time_axis=0,
        window=state.window,
    )
