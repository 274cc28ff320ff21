"""The CPU graph: five custom ops a layer, over one file of packed weights."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from kvdecode.architectures.spec import EMBEDDING, HEAD, POSITIONS, Layer
from kvdecode.builder.matrix import Array, padded
from kvdecode.builder.packing import TILE, fuse, fused_format, packed_slabs
from kvdecode.builder.weights import Weights
from kvdecode.manifest import Manifest
from kvdecode.progress import progress

DOMAIN = "kvdecode"
WEIGHTS_FILE = "weights.bin"
_ALIGNMENT = 4096
_PAGE_TOKENS = 32
_KV_TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16}
# ONNX Runtime shares buffers between dimensions of one name, so only equal sizes share a name.
_STEP_INPUTS = {
    "input_ids": ["tokens"],
    "position_ids": ["tokens"],
    "cumulative_lengths": ["rows_plus_one"],
    "past_lengths": ["rows"],
    "page_table": ["rows", "pages_per_row"],
    "logit_rows": ["results"],
}


def write(weights: Weights, folder: Path) -> None:
    """Write the packed weights, a graph for each KV dtype, and the manifest."""
    spec, fingerprint = weights.spec, weights.fingerprint()
    total = sum(math.prod(shape) for shape in weights.shapes.values() if len(shape) == 2)
    with (
        (folder / WEIGHTS_FILE).open("wb") as file,
        progress(f"Packing {weights.precision} weights", total) as advance,
    ):
        graph = _Graph(weights, file, advance)
        graph.add_model()

    kv_dtypes = ("fp32", "fp16") if weights.precision == "fp32" else ("fp16", "fp32")
    graphs = {dtype: f"cpu-kv-{dtype}.onnx" for dtype in kv_dtypes}
    for dtype, name in graphs.items():
        (folder / name).write_bytes(graph.to_onnx(dtype).SerializeToString())
    sizes = {name: math.prod(shape) for name, shape in spec.shapes().items()}
    Manifest(
        graphs=graphs,
        precision=weights.precision,
        fingerprint=fingerprint,
        vocab_size=spec.vocab_size,
        max_length=spec.max_length,
        layers=len(spec.layers),
        kv_heads=spec.layers[0].kv_heads,
        head_size=spec.layers[0].head_size,
        parameters=sum(sizes.values()) - (sizes[HEAD] if spec.tied else 0),
        weight_bytes=graph.step_bytes,
    ).write(folder)


class _Graph:
    """Packs each matrix when a node first needs it, so the file is in execution order."""

    def __init__(self, weights: Weights, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self._weights, self._spec = weights, weights.spec
        self._file, self._advance = file, advance
        self._nodes: list[NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._rotaries: dict[tuple[float, ...], str] = {}
        self.step_bytes = 0

    def add_model(self) -> None:
        x = self._embed("input_ids", EMBEDDING)
        if self._spec.learned_positions:
            x = self._embed("position_ids", POSITIONS, residual=x)
        for index, layer in enumerate(self._spec.layers):
            x = self._layer(x, index, layer)
        head = "head" if HEAD in self._weights.shapes else "embedding"
        self._linear("logits", x, [head], norm="final_norm")

    def to_onnx(self, kv_dtype: str) -> ModelProto:
        def caches(prefix: str) -> list[ValueInfoProto]:
            return [
                helper.make_tensor_value_info(f"{prefix}.{i}", _KV_TYPES[kv_dtype], _cache(layer))
                for i, layer in enumerate(self._spec.layers)
            ]

        step = [
            helper.make_tensor_value_info(name, TensorProto.INT32, shape)
            for name, shape in _STEP_INPUTS.items()
        ]
        logits = helper.make_tensor_value_info(
            "logits", TensorProto.FLOAT, ["results", self._spec.vocab_size]
        )
        graph = helper.make_graph(
            self._nodes,
            "decoder",
            [*step, *caches("past")],
            [logits, *caches("present")],
            list(self._initializers.values()),
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name=DOMAIN)

    def _layer(self, x: str, index: int, layer: Layer) -> str:
        at = f"layers.{index}"
        parts = [f"{at}.query", f"{at}.key", f"{at}.value"]
        qkv = self._linear(f"{at}.qkv", x, parts, norm=f"{at}.attention_norm")
        lengths = ["cumulative_lengths", "past_lengths"]
        attended = self._node(
            "PagedAttention",
            [qkv, f"past.{index}", *lengths, "page_table", self._rotary(layer.rotary)],
            [f"{at}.attention", f"present.{index}"],
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_size=layer.head_size,
            scale=layer.attention_scale,
        )
        if index == len(self._spec.layers) - 1:
            # Every token's KV is now written, so the rest matters only where logits are wanted.
            attended, x = self._wanted_rows(attended), self._wanted_rows(x)
        x = self._linear(f"{at}.output", attended, [f"{at}.output"], residual=x)
        hidden = self._linear(
            f"{at}.mlp",
            x,
            [f"{at}.gate", f"{at}.up"] if layer.gated else [f"{at}.up"],
            norm=f"{at}.mlp_norm",
            activation=layer.activation,
            gated=layer.gated,
        )
        return self._linear(f"{at}.down", hidden, [f"{at}.down"], residual=x)

    def _embed(self, ids: str, table: str, residual: str = "") -> str:
        rows, width = self._weights.shapes[table]
        return self._node(
            "Embed",
            [ids, self._matrix(table, [table], gated=False), residual],
            [table.removesuffix(".weight")],
            format=self._weights.format(table),
            inputs=width,
            outputs=rows,
        )

    def _rotary(self, frequencies: tuple[float, ...] | None) -> str:
        if frequencies is None:
            return ""
        if frequencies not in self._rotaries:
            name = f"rotary.{len(self._rotaries)}"
            constant = self._constant(f"{name}.frequencies", np.array(frequencies, np.float32))
            self._rotaries[frequencies] = self._node("Rotary", ["position_ids", constant], [name])
        return self._rotaries[frequencies]

    def _linear(
        self,
        name: str,
        x: str,
        modules: Sequence[str],
        *,
        norm: str = "",
        activation: str = "none",
        gated: bool = False,
        residual: str = "",
    ) -> str:
        shapes, matrices = self._weights.shapes, [f"{module}.weight" for module in modules]
        matrix = self._matrix(f"{name}.weight" if matrices[1:] else matrices[0], matrices, gated)
        self.step_bytes += self._initializers[matrix].dims[0]
        bias = ""
        if f"{modules[0]}.bias" in shapes:
            biases = [self._weights.vector(f"{module}.bias") for module in modules]
            bias = self._constant(f"{name}.bias", padded(fuse(biases, gated), TILE))
        norm_vectors = [
            self._constant(vector, self._weights.vector(vector)) if vector in shapes else ""
            for vector in (f"{norm}.weight", f"{norm}.bias")
        ]
        widths = [shapes[each][0] for each in matrices]
        return self._node(
            "Linear",
            [x, matrix, bias, *norm_vectors, residual],
            [name],
            format=fused_format(self._weights, matrices),
            inputs=shapes[matrices[0]][1],
            outputs=widths[0] if gated else sum(widths),
            norm=self._spec.norm if norm else "none",
            epsilon=self._spec.epsilon,
            activation=activation,
            gated=int(gated),
        )

    def _wanted_rows(self, x: str) -> str:
        return self._node("Gather", [x, "logit_rows"], [f"{x}.wanted"], "", axis=0)

    def _node(
        self, op: str, inputs: list[str], outputs: list[str], domain: str = DOMAIN, /, **fields: Any
    ) -> str:
        node = helper.make_node(op, inputs, outputs, name=outputs[0], domain=domain)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in fields.items())
        self._nodes.append(node)
        return outputs[0]

    def _constant(self, name: str, values: Array) -> str:
        self._initializers[name] = numpy_helper.from_array(values, name)
        self.step_bytes += values.nbytes
        return name

    def _matrix(self, name: str, parts: Sequence[str], gated: bool) -> str:
        if name in self._initializers:
            return name
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for packed, values in packed_slabs(self._weights, parts, gated):
            self._file.write(packed.data)
            self._advance(values)
        length = self._file.tell() - offset
        tensor = TensorProto(
            name=name,
            data_type=TensorProto.UINT8,
            dims=[length],
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return name


def _cache(layer: Layer) -> list[str | int]:
    return ["pages", layer.kv_heads, 2, _PAGE_TOKENS * (layer.head_size + -layer.head_size % TILE)]
