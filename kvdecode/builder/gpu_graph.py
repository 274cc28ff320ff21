"""The GPU graphs, of ONNX Runtime's own kernels. No node needs the host, so steps can be captured.

The residual stream is added up inside the norms. Real models carry values there that fp16 cannot
hold, so an fp16 graph keeps it in float32, and in units of 16: the projections that feed it then
have room as well. A norm gives the same result in any unit, once its epsilon is in that unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from kvdecode.architectures.spec import EMBEDDING, HEAD, POSITIONS, Activation, Layer
from kvdecode.builder.gpu_attention import CONTRIB, Attention, head_size, pick
from kvdecode.builder.gpu_weights import BITS, add_floats, add_quantised, narrowed
from kvdecode.builder.graph import Graph, new_graph
from kvdecode.builder.matrix import BLOCK, FLOATS, Array
from kvdecode.builder.packing import fused_format
from kvdecode.builder.weights import Weights
from kvdecode.errors import DeviceError
from kvdecode.manifest import GpuTarget

_NORMS = {"rms": "SkipSimplifiedLayerNormalization", "layer": "SkipLayerNormalization"}
_ACTIVATIONS: dict[Activation, tuple[str, str, dict[str, Any]]] = {
    "silu": (CONTRIB, "QuickGelu", {"alpha": 1.0}),
    "gelu": ("", "Gelu", {}),
    "gelu_tanh": (CONTRIB, "FastGelu", {}),
    "relu": ("", "Relu", {}),
}


def write(weights: Weights, target: GpuTarget, folder: Path) -> None:
    """Write the weights, the target's graph, and the manifest."""
    if target.provider == "webgpu" and target.dtype == "bf16":
        raise DeviceError("WebGPU has no bf16. Use precision auto or fp16.")
    sizes = [head_size(layer) for layer in weights.spec.layers]
    precision = weights.precision if weights.precision in BITS else target.dtype
    with new_graph(weights, precision, folder) as graph:
        attention = Attention(graph, target)
        _Decoder(graph, attention, target).add_model()

    name, kv_dtype = f"{target.provider}-{target.form}.onnx", FLOATS[target.dtype]
    graph.save(folder / name, attention.inputs, attention.results, attention.caches, kv_dtype)
    graph.manifest({target.dtype: name}, precision, sizes[0]).write(folder)


@dataclass(frozen=True)
class _Stream:
    """The residual stream, as terms that the next norm will add up."""

    earlier: str
    branch: str
    bias: Array | None = None


class _Decoder:
    def __init__(self, graph: Graph, attention: Attention, target: GpuTarget) -> None:
        self._graph, self._weights, self._spec = graph, graph.weights, graph.weights.spec
        self._attention, self._provider, self._dtype = attention, target.provider, target.dtype
        self._stream_dtype, self._shrink = (
            ("fp32", 1 / 16) if target.dtype == "fp16" else (target.dtype, 1.0)
        )

    def add_model(self) -> None:
        if self._spec.learned_positions:
            stream = _Stream(
                self._embed("input_ids", EMBEDDING), self._embed("position_ids", POSITIONS)
            )
        else:
            half = self._embed("input_ids", EMBEDDING, 0.5)  # every norm takes two terms
            stream = _Stream(half, half)
        for index, layer in enumerate(self._spec.layers):
            stream = self._layer(stream, index, layer)
        x, _ = self._norm("final_norm", stream, keep_sum=False)
        head = "head" if HEAD in self._weights.shapes else "embedding"
        self._cast(self._product("head", x, [head]), "fp32", "logits")

    def _layer(self, stream: _Stream, index: int, layer: Layer) -> _Stream:
        at = f"layers.{index}"
        x, residual = self._norm(f"{at}.attention_norm", stream)
        qkv = self._linear(f"{at}.qkv", x, [f"{at}.query", f"{at}.key", f"{at}.value"])
        attended = self._attention.add(qkv, index, layer)
        if index == len(self._spec.layers) - 1:
            # Every token's KV is now written, so the rest matters only where logits are wanted.
            attended, residual = map(self._attention.wanted_rows, (attended, residual))
        x, residual = self._norm(f"{at}.mlp_norm", self._feed(f"{at}.output", attended, residual))
        return self._feed(f"{at}.down", self._hidden(at, x, layer), residual)

    def _hidden(self, at: str, x: str, layer: Layer) -> str:
        domain, op, fields = _ACTIVATIONS[layer.activation]
        if not layer.gated:
            up = self._linear(f"{at}.mlp", x, [f"{at}.up"])
            return self._graph.node(domain, op, [up], [f"{at}.hidden"], **fields)
        gate, up = f"{at}.gate", f"{at}.up"
        both = self._linear(f"{at}.mlp", x, [gate, up])
        self._graph.node("", "Split", [both], [gate, up], axis=-1, num_outputs=2)
        opened = self._graph.node(domain, op, [gate], [f"{at}.activation"], **fields)
        return self._graph.node("", "Mul", [opened, up], [f"{at}.hidden"])

    def _embed(self, ids: str, table: str, share: float = 1.0) -> str:
        add_floats(self._graph, table, [table], self._dtype)
        x = self._graph.node("", "Gather", [table, ids], [table.removesuffix(".weight")], axis=0)
        return self._scaled(self._to_stream(x), share * self._shrink, self._stream_dtype)

    def _norm(self, name: str, stream: _Stream, keep_sum: bool = True) -> tuple[str, str]:
        """The normalised stream in the graph's type, and the stream's sum."""
        vectors = {f"{name}.weight": self._weights.vector(f"{name}.weight")}
        if self._spec.norm == "layer":
            vectors[f"{name}.bias"] = self._weights.vector(f"{name}.bias")
        if stream.bias is not None:
            vectors[f"{name}.branch_bias"] = stream.bias * np.float32(self._shrink)
        constants = [self._vector(*item, self._stream_dtype) for item in vectors.items()]
        x = self._graph.node(
            CONTRIB,
            _NORMS[self._spec.norm],
            [stream.branch, stream.earlier, *constants],
            [name, "", "", f"{name}.sum"] if keep_sum else [name],
            epsilon=self._spec.epsilon * self._shrink**2,
        )
        if self._stream_dtype != self._dtype:
            x = self._cast(x, self._dtype, f"{name}.narrow")
        return x, f"{name}.sum"

    def _feed(self, module: str, x: str, residual: str) -> _Stream:
        """Project into the residual stream."""
        branch = self._to_stream(self._product(module, x, [module], self._shrink))
        return _Stream(residual, branch, self._bias([module]))

    def _linear(self, name: str, x: str, modules: Sequence[str]) -> str:
        product = self._product(name, x, modules)
        if (bias := self._bias(modules)) is None:
            return product
        vector = self._vector(f"{name}.bias", bias, self._dtype)
        return self._graph.node("", "Add", [product, vector], [f"{name}.biased"])

    def _product(self, name: str, x: str, modules: Sequence[str], factor: float = 1.0) -> str:
        graph, parts = self._graph, [f"{module}.weight" for module in modules]
        if bits := BITS.get(fused_format(self._weights, parts)):
            return self._quantised_product(name, self._scaled(x, factor, self._dtype), parts, bits)
        if parts == [EMBEDDING]:
            matrix = EMBEDDING
            graph.step_bytes += self._spec.vocab_size * self._spec.width * 2
        else:
            matrix = f"{name}.weight"
            graph.step_bytes += add_floats(graph, matrix, parts, self._dtype)
        if self._provider == "cuda":
            # MatMul's own kernel, reading the matrix as it lies: a tied head needs no second copy.
            return graph.node(CONTRIB, "FusedMatMul", [x, matrix], [name], transB=1, alpha=factor)
        # ONNX Runtime folds this when it loads the graph.
        transposed = graph.node("", "Transpose", [matrix], [f"{name}.transposed"], perm=[1, 0])
        return graph.node("", "MatMul", [self._scaled(x, factor, self._dtype), transposed], [name])

    def _quantised_product(self, name: str, x: str, parts: Sequence[str], bits: int) -> str:
        graph, matrix = self._graph, f"{name}.weight"
        graph.step_bytes += add_quantised(graph, matrix, parts, bits, self._dtype)
        outputs, blocks, _ = graph.initializers[matrix].dims
        inputs = self._weights.shapes[parts[0]][1]
        if inputs % BLOCK:
            # The kernels want whole blocks. The extra weights are zero, so any input will do.
            x = pick(graph, x, np.arange(blocks * BLOCK) % inputs, f"{name}.blocks")
        return graph.node(
            CONTRIB,
            "MatMulNBits",
            [x, matrix, f"{matrix}.scales"],
            [name],
            K=blocks * BLOCK,
            N=outputs,
            bits=bits,
            block_size=BLOCK,
        )

    def _bias(self, modules: Sequence[str]) -> Array | None:
        if f"{modules[0]}.bias" not in self._weights.shapes:
            return None
        return np.concatenate([self._weights.vector(f"{module}.bias") for module in modules])

    def _vector(self, name: str, values: Array, dtype: str) -> str:
        return self._graph.constant(name, narrowed(values, dtype, name))

    def _scaled(self, x: str, factor: float, dtype: str) -> str:
        if factor == 1:
            return x
        constant = self._graph.constant(f"{x}.factor", np.array(factor, FLOATS[dtype]))
        return self._graph.node("", "Mul", [x, constant], [f"{x}.scaled"])

    def _to_stream(self, x: str) -> str:
        same = self._stream_dtype == self._dtype
        return x if same else self._cast(x, self._stream_dtype, f"{x}.wide")

    def _cast(self, x: str, dtype: str, name: str) -> str:
        to = helper.np_dtype_to_tensor_dtype(FLOATS[dtype])
        return self._graph.node("", "Cast", [x], [name], to=to)
