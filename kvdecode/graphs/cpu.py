"""The CPU graph: five custom ops a layer, over one file of packed weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from kvdecode.graphs.cpu_packing import TILE, fuse, fused_format, packed_slabs
from kvdecode.graphs.manifest import plane_cells
from kvdecode.graphs.writer import PAGED_INPUTS, Dimensions, GraphWriter, new_graph
from kvdecode.models.spec import EMBEDDING, HEAD, POSITIONS, Layer
from kvdecode.weights.base import Weights
from kvdecode.weights.rows import FLOATS, padded

DOMAIN = "kvdecode"


def write(weights: Weights, folder: Path) -> None:
    """Write the packed weights, a graph for each KV dtype, and the manifest."""
    with new_graph(weights, weights.precision, folder) as graph:
        _Decoder(graph).add_model()

    layers = weights.spec.layers
    kv_dtypes = ("fp32", "fp16") if weights.precision == "fp32" else ("fp16", "fp32")
    graphs = {dtype: f"cpu-kv-{dtype}.onnx" for dtype in (*kv_dtypes, "int8")}
    for dtype, name in graphs.items():
        caches = {str(index): _cache(layer, dtype) for index, layer in enumerate(layers)}
        cell = FLOATS.get(dtype, np.dtype(np.int8))
        graph.save(folder / name, PAGED_INPUTS, ["results"], caches, cell)
    graph.manifest(graphs, weights.precision, layers[0].head_size).write(folder)


class _Decoder:
    """Packs each matrix when a node first needs it, so the file is in execution order."""

    def __init__(self, graph: GraphWriter) -> None:
        self._graph, self._weights, self._spec = graph, graph.weights, graph.weights.spec
        self._rotaries: dict[object, str] = {}

    def add_model(self) -> None:
        spec = self._spec
        x = self._embed("input_ids", EMBEDDING, scale=spec.embedding_scale)
        if spec.learned_positions:
            x = self._embed("position_ids", POSITIONS, residual=x)
        for index, layer in enumerate(spec.layers):
            x = self._layer(x, index, layer)
        head = "head" if HEAD in self._weights.shapes else "embedding"
        self._linear(
            "logits", x, [head], norm="final_norm", scale=spec.logit_scale, cap=spec.logit_cap
        )

    def _layer(self, x: str, index: int, layer: Layer) -> str:
        at, rotary = f"layers.{index}", self._rotary(layer)
        is_last = index == len(self._spec.layers) - 1
        parts = [f"{at}.query", f"{at}.key", f"{at}.value"]
        qkv = self._linear(f"{at}.qkv", x, parts, norm=f"{at}.attention_norm")
        lengths = ["cumulative_lengths", "past_lengths"]
        norms = [self._vector(f"{at}.{part}_norm.weight") for part in ("query", "key")]
        attended = self._node(
            "PagedAttention",
            [qkv, f"past.{index}", *lengths, "page_table", rotary, *norms],
            [f"{at}.attention", f"present.{index}"],
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_size=layer.head_size,
            scale=layer.attention_scale,
            score_cap=layer.score_cap,
            window=layer.window,
            epsilon=self._spec.epsilon,
        )
        if is_last:
            # Every token's KV is now written, so the rest matters only where logits are wanted.
            attended, x = self._wanted_rows(attended), self._wanted_rows(x)

        def added(module: str, values: str, post_norm: str, residual: str) -> str:
            name, scale = f"{at}.{module}", layer.residual_scale
            return self._linear(
                name, values, [name], post_norm=f"{at}.{post_norm}", scale=scale, residual=residual
            )

        y = added("output", attended, "attention_post_norm", x)
        hidden = self._linear(
            f"{at}.mlp",
            x if layer.parallel else y,
            [f"{at}.gate", f"{at}.up"] if layer.gated else [f"{at}.up"],
            norm=f"{at}.mlp_norm",
            activation=layer.activation,
            gated=layer.gated,
        )
        y = added("down", hidden, "mlp_post_norm", y)
        return y if is_last else self._fuse_layer(layer)

    def _fuse_layer(self, layer: Layer) -> str:
        """Replace the layer's five nodes with one. See csrc/ops/layer.cpp."""
        qkv, attention, output, up, down = nodes = self._graph.take_last(5)
        stages = zip(("qkv", "attention", "output", "up", "down"), nodes, strict=True)
        weights = [name for linear in (qkv, output, up, down) for name in linear.input[1:5]]
        return self._node(
            "Layer",
            [qkv.input[0], *attention.input[1:], *weights, output.input[6], down.input[6]],
            [down.output[0], attention.output[1]],
            parallel=int(layer.parallel),
            **{
                f"{stage}.{attribute.name}": helper.get_attribute_value(attribute)
                for stage, node in stages
                for attribute in node.attribute
            },
        )

    def _embed(self, ids: str, table: str, *, scale: float = 1.0, residual: str = "") -> str:
        rows, width = self._weights.shapes[table]
        return self._node(
            "Embed",
            [ids, self._matrix(table, [table], gated=False), residual],
            [table.removesuffix(".weight")],
            format=self._weights.format(table),
            inputs=width,
            outputs=rows,
            scale=scale,
        )

    def _rotary(self, layer: Layer) -> str:
        if layer.rotary is None:
            return ""
        key = layer.rotary, layer.long_rotary, layer.rotary_scale
        if key not in self._rotaries:
            name = f"rotary.{len(self._rotaries)}"
            tables = {"frequencies": layer.rotary, "long_frequencies": layer.long_rotary}
            constants = [
                self._graph.constant(f"{name}.{kind}", np.array(values, np.float32))
                for kind, values in tables.items()
                if values is not None
            ]
            self._rotaries[key] = self._node(
                "Rotary",
                ["position_ids", *constants],
                [name],
                scale=layer.rotary_scale,
                short_length=self._spec.short_length,
            )
        return self._rotaries[key]

    def _linear(
        self,
        name: str,
        x: str,
        modules: Sequence[str],
        *,
        norm: str = "",
        activation: str = "none",
        gated: bool = False,
        post_norm: str = "",
        scale: float = 1.0,
        cap: float | None = None,
        residual: str = "",
    ) -> str:
        shapes, matrices = self._weights.shapes, [f"{module}.weight" for module in modules]
        matrix = self._matrix(f"{name}.weight" if matrices[1:] else matrices[0], matrices, gated)
        self._graph.step_bytes += self._graph.initializers[matrix].dims[0]
        bias = ""
        if f"{modules[0]}.bias" in shapes:
            biases = [self._graph.bias(module) for module in modules]
            bias = self._graph.constant(f"{name}.bias", padded(fuse(biases, gated), TILE))
        norm_vectors = [self._vector(f"{norm}.{kind}") for kind in ("weight", "bias")]
        widths = [shapes[each][0] for each in matrices]
        return self._node(
            "Linear",
            [x, matrix, bias, *norm_vectors, residual, self._vector(f"{post_norm}.weight")],
            [name],
            format=fused_format(self._weights, matrices),
            inputs=shapes[matrices[0]][1],
            outputs=widths[0] if gated else sum(widths),
            norm=self._spec.norm if norm else "none",
            epsilon=self._spec.epsilon,
            activation=activation,
            gated=int(gated),
            scale=scale,
            cap=cap,
        )

    def _vector(self, name: str) -> str:
        """An input that stays empty unless the model has this tensor."""
        if name not in self._weights.shapes:
            return ""
        return self._graph.constant(name, self._weights.vector(name))

    def _wanted_rows(self, x: str) -> str:
        return self._graph.node("", "Gather", [x, "logit_rows"], [f"{x}.wanted"], axis=0)

    def _node(self, op: str, inputs: list[str], outputs: list[str], /, **fields: Any) -> str:
        given = {key: value for key, value in fields.items() if value is not None}
        return self._graph.node(DOMAIN, op, inputs, outputs, **given)

    def _matrix(self, name: str, parts: Sequence[str], gated: bool) -> str:
        graph = self._graph
        if name not in graph.initializers:
            start = end = graph.next_offset()
            for packed, values in packed_slabs(self._weights, parts, gated):
                end = graph.put(end, packed)
                graph.advance(values)
            graph.external(name, np.dtype(np.uint8), [end - start], start)
        return name


def _cache(layer: Layer, dtype: str) -> Dimensions:
    return ["pages", layer.kv_heads, 2, plane_cells(layer.head_size, dtype)]
