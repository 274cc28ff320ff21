"""The GPU graphs, of ONNX Runtime's own kernels. No node needs the host, so steps can be captured.

The residual stream is added up inside the norms. Real models carry values there that fp16 cannot
hold, so an fp16 graph keeps it in float32, and in units of 16: the projections that feed it then
have room as well. A norm gives the same result in any unit, once its epsilon is in that unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from kvdecode.errors import DeviceError
from kvdecode.graphs.cpu_packing import fused_format
from kvdecode.graphs.gpu_attention import (
    CONTRIB,
    Attention,
    fitted,
    has_frail_window,
    head_size,
    pick,
)
from kvdecode.graphs.gpu_weights import BITS, add_floats, add_quantised, add_vector
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.graphs.writer import GraphWriter, new_graph
from kvdecode.models.spec import EMBEDDING, HEAD, POSITIONS, Activation, Layer
from kvdecode.weights.base import Weights
from kvdecode.weights.rows import BLOCK, FLOATS, Array

_NORMS = {"rms": "SimplifiedLayerNormalization", "layer": "LayerNormalization"}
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
    target = fitted(target, weights.spec)
    precision = weights.precision if weights.precision in BITS else target.dtype
    with new_graph(weights, precision, folder) as graph:
        attention = Attention(graph, target)
        _Decoder(graph, attention, target).add_model()

    name, kv_dtype = f"{target.provider}-{target.form}.onnx", FLOATS[target.dtype]
    graph.save(folder / name, attention.inputs, attention.results, attention.caches, kv_dtype)
    manifest = graph.manifest({target.dtype: name}, precision, head_size(weights.spec.layers[0]))
    capturable = not has_frail_window(target, weights.spec)
    replace(manifest, form=target.form, capturable=capturable).write(folder)


@dataclass(frozen=True)
class _Stream:
    """The residual stream, as terms that the next norm will add up. All are in its unit."""

    earlier: str
    branch: str
    bias: Array | None = None


class _Decoder:
    def __init__(self, graph: GraphWriter, attention: Attention, target: GpuTarget) -> None:
        self._graph, self._weights, self._spec = graph, graph.weights, graph.weights.spec
        self._attention, self._provider, self._dtype = attention, target.provider, target.dtype
        self._stream_dtype, self._shrink = (
            ("fp32", 1 / 16) if target.dtype == "fp16" else (target.dtype, 1.0)
        )
        self._epsilon = self._spec.epsilon * self._shrink**2

    def add_model(self) -> None:
        scale = self._spec.embedding_scale
        if self._spec.learned_positions:
            stream = _Stream(
                self._embed("input_ids", EMBEDDING, scale), self._embed("position_ids", POSITIONS)
            )
        else:
            half = self._embed("input_ids", EMBEDDING, scale / 2)  # every norm takes two terms
            stream = _Stream(half, half)
        for index, layer in enumerate(self._spec.layers):
            stream = self._layer(stream, index, layer)
        x, _ = self._sum_and_norm("final_norm", stream, keep_sum=False)
        self._logits(x)

    def _layer(self, stream: _Stream, index: int, layer: Layer) -> _Stream:
        at = f"layers.{index}"
        x, residual = self._sum_and_norm(f"{at}.attention_norm", stream)
        qkv = self._linear(f"{at}.qkv", x, [f"{at}.query", f"{at}.key", f"{at}.value"])
        attended = self._attention.add(qkv, index, layer)
        if index == len(self._spec.layers) - 1:
            # Every token's KV is now written, so the rest matters only where logits are wanted.
            attended, residual = map(self._attention.wanted_rows, (attended, residual))
        branch, bias = self._branch(f"{at}.output", attended, f"{at}.attention_post_norm", layer)
        if not layer.parallel:
            x, residual = self._sum_and_norm(f"{at}.mlp_norm", _Stream(residual, branch, bias))
            return _Stream(residual, *self._mlp(at, x, layer))
        x = self._from_stream(self._norm(f"{at}.mlp_norm", residual))
        residual = self._graph.node("", "Add", [residual, branch], [f"{at}.attended"])
        branch, mlp_bias = self._mlp(at, x, layer)
        biases = [each for each in (bias, mlp_bias) if each is not None]
        return _Stream(residual, branch, np.sum(biases, axis=0) if biases else None)

    def _mlp(self, at: str, x: str, layer: Layer) -> tuple[str, Array | None]:
        graph, (domain, op, fields) = self._graph, _ACTIVATIONS[layer.activation]
        unit = 1.0
        if layer.gated:
            gate, up = f"{at}.gate", f"{at}.up"
            both = self._linear(f"{at}.mlp", x, [gate, up])
            graph.node("", "Split", [both], [gate, up], axis=-1, num_outputs=2)
            opened = graph.node(domain, op, [gate], [f"{at}.activation"], **fields)
            if layer.post_norms:  # Nothing in training kept this product small.
                unit = self._shrink
            up = self._scaled(up, unit, self._dtype)
            hidden = graph.node("", "Mul", [opened, up], [f"{at}.hidden"])
        else:
            up = self._linear(f"{at}.mlp", x, [f"{at}.up"])
            hidden = graph.node(domain, op, [up], [f"{at}.hidden"], **fields)
        return self._branch(f"{at}.down", hidden, f"{at}.mlp_post_norm", layer, unit)

    def _branch(
        self, module: str, x: str, post_norm: str, layer: Layer, unit: float = 1.0
    ) -> tuple[str, Array | None]:
        """Project `x`, which is already multiplied by `unit`, to a stream's branch and bias."""
        final = self._shrink * layer.residual_scale
        factor = self._shrink if layer.post_norms else final
        branch = self._to_stream(self._product(module, x, [module], factor / unit))
        if (bias := self._bias([module])) is not None:
            bias = bias * np.float32(factor)
        if not layer.post_norms:
            return branch, bias
        return self._norm(post_norm, self._biased(branch, bias, self._stream_dtype), final), None

    def _logits(self, x: str) -> None:
        head = "head" if HEAD in self._weights.shapes else "embedding"
        scale, cap = self._spec.logit_scale, self._spec.logit_cap
        product = self._product("head", x, [head])
        if scale == 1 and cap is None:
            self._cast(product, "fp32", "logits")
            return
        x = self._cast(product, "fp32", "head.wide")
        if cap is not None:
            x = self._graph.node("", "Tanh", [self._scaled(x, scale / cap, "fp32")], ["head.tanh"])
        factor = self._graph.constant("logits.factor", np.array(cap or scale, np.float32))
        self._graph.node("", "Mul", [x, factor], ["logits"])

    def _embed(self, ids: str, table: str, factor: float = 1.0) -> str:
        add_floats(self._graph, table, [table], self._dtype)
        x = self._graph.node("", "Gather", [table, ids], [table.removesuffix(".weight")], axis=0)
        return self._scaled(self._to_stream(x), factor * self._shrink, self._stream_dtype)

    def _sum_and_norm(self, name: str, stream: _Stream, keep_sum: bool = True) -> tuple[str, str]:
        """The normalised stream in the graph's type, and the stream's sum."""
        inputs = [stream.branch, stream.earlier, *self._norm_vectors(name)]
        if stream.bias is not None:
            bias = add_vector(self._graph, f"{name}.branch_bias", stream.bias, self._stream_dtype)
            inputs.append(bias)
        x = self._graph.node(
            CONTRIB,
            f"Skip{_NORMS[self._spec.norm]}",
            inputs,
            [name, "", "", f"{name}.sum"] if keep_sum else [name],
            epsilon=self._epsilon,
        )
        return self._from_stream(x), f"{name}.sum"

    def _norm(self, name: str, x: str, factor: float = 1.0) -> str:
        """Normalise values of the stream's type and unit."""
        op, inputs = _NORMS[self._spec.norm], [x, *self._norm_vectors(name, factor)]
        return self._graph.node(
            "", op, inputs, [name], axis=-1, epsilon=self._epsilon, stash_type=1
        )

    def _norm_vectors(self, norm: str, factor: float = 1.0) -> list[str]:
        names = [
            name for name in (f"{norm}.weight", f"{norm}.bias") if name in self._weights.shapes
        ]
        return [
            add_vector(self._graph, name, self._weights.vector(name) * factor, self._stream_dtype)
            for name in names
        ]

    def _linear(self, name: str, x: str, modules: Sequence[str]) -> str:
        return self._biased(self._product(name, x, modules), self._bias(modules), self._dtype)

    def _biased(self, x: str, bias: Array | None, dtype: str) -> str:
        if bias is None:
            return x
        vector = add_vector(self._graph, f"{x}.bias", bias, dtype)
        return self._graph.node("", "Add", [x, vector], [f"{x}.biased"])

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
        return np.concatenate([self._graph.bias(module) for module in modules])

    def _scaled(self, x: str, factor: float, dtype: str) -> str:
        if factor == 1:
            return x
        constant = self._graph.constant(f"{x}.factor", np.array(factor, FLOATS[dtype]))
        return self._graph.node("", "Mul", [x, constant], [f"{x}.scaled"])

    def _to_stream(self, x: str) -> str:
        same = self._stream_dtype == self._dtype
        return x if same else self._cast(x, self._stream_dtype, f"{x}.wide")

    def _from_stream(self, x: str) -> str:
        same = self._stream_dtype == self._dtype
        return x if same else self._cast(x, self._dtype, f"{x}.narrow")

    def _cast(self, x: str, dtype: str, name: str) -> str:
        to = helper.np_dtype_to_tensor_dtype(FLOATS[dtype])
        return self._graph.node("", "Cast", [x], [name], to=to)
