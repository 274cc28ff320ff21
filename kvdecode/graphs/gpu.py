"""The GPU's back end, of ONNX Runtime's own kernels. None needs the host, so steps can be captured.

The residual stream is added up inside the norms. Real models carry values there that fp16 cannot
hold, so an fp16 graph keeps it in float32, and in units of 16: the projections that feed it then
have room as well. A norm gives the same result in any unit, once its epsilon is in that unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
from onnx import NodeProto, helper

from kvdecode.errors import DeviceError
from kvdecode.graphs.cpu_packing import fused_format
from kvdecode.graphs.gpu_attention import CONTRIB, GpuAttention, pick
from kvdecode.graphs.gpu_weights import add_floats, add_quantised, add_vector
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.graphs.writer import GraphWriter, new_graph
from kvdecode.models.modules import Linear, Module, Norm, Place
from kvdecode.models.ops import Activation, Ops
from kvdecode.models.parts import Attention, Mlp
from kvdecode.weights.formats import BLOCK, FP16, FP32, INT4, INT8, PRECISIONS, Format
from kvdecode.weights.interface import Weights
from kvdecode.weights.rows import Array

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
    for block in weights.spec.blocks:
        mixer = block.mixer
        is_plain = isinstance(mixer, Attention) and isinstance(block.feed_forward, Mlp)
        if not is_plain or block.scales_stream or getattr(mixer, "growth", None):
            raise DeviceError("This model has layers that run only on the CPU. Use device cpu.")
    precision = weights.precision if weights.precision in ("int8", "int4") else target.dtype
    with new_graph(weights, precision, folder) as graph:
        attention = GpuAttention(graph, target)
        weights.spec.forward(cast("Ops[_Value]", GpuOps(graph, attention, target)))
    signature = graph.signature(attention.layout, attention.inputs, attention.caches)
    graph.save(folder, {target.dtype: signature}, precision, attention.capturable)


@dataclass
class _Terms:
    """The residual stream, as terms that the next norm will add up. All are in its unit."""

    earlier: str
    branch: str
    bias: Array | None = None
    added_by: NodeProto | None = None


@dataclass(frozen=True)
class _Sum:
    """The residual stream, added up."""

    name: str


@dataclass(frozen=True)
class _PendingProduct:
    """It waits to be used, so that factors after it can go into it."""

    x: "_Value"
    modules: Sequence[Linear]
    activation: Activation | None
    post_norm: Norm | None = None


_Value: TypeAlias = str | _Terms | _Sum | _PendingProduct


class GpuOps:
    """Implements `Ops`."""

    def __init__(self, graph: GraphWriter, attention: GpuAttention, target: GpuTarget) -> None:
        self._graph, self._weights, self._attention = graph, graph.weights, attention
        self._provider, self._dtype = target.provider, PRECISIONS[target.dtype]
        self._stream_dtype, self._shrink = (
            (FP32, 1 / 16) if self._dtype == FP16 else (self._dtype, 1.0)
        )

    def embed(self, tokens: Module, scale: float, positions: Module | None) -> _Value:
        def look_up(ids: str, table: Module, factor: float) -> str:
            add_floats(self._graph, table.weight, [table.weight], self._dtype)
            x = self._graph.node("", "Gather", [table.weight, ids], [table.name], axis=0)
            return self._scaled(self._to_stream(x), factor * self._shrink, self._stream_dtype)

        if positions is not None:
            return _Terms(
                look_up("input_ids", tokens, scale), look_up("position_ids", positions, 1)
            )
        half = look_up("input_ids", tokens, scale / 2)  # every norm takes two terms
        return _Terms(half, half)

    def norm(self, x: _Value, norm: Norm) -> _Value:
        if isinstance(x, _PendingProduct):
            return replace(x, post_norm=norm)
        if not isinstance(x, _Terms) or x.added_by is not None:
            return self._from_stream(self._norm(self._sum(x), norm))
        inputs = [x.branch, x.earlier, *self._norm_vectors(norm)]
        if x.bias is not None:
            name = f"{norm.name}.branch_bias"
            inputs.append(add_vector(self._graph, name, x.bias, self._stream_dtype))
        epsilon = norm.epsilon * self._shrink**2
        self._graph.node(CONTRIB, f"Skip{_NORMS[norm.kind]}", inputs, [norm.name], epsilon=epsilon)
        x.added_by = self._graph.nodes[-1]
        return self._from_stream(norm.name)

    def linear(
        self, x: _Value, modules: Sequence[Linear], activation: Activation | None = None
    ) -> _Value:
        return _PendingProduct(x, modules, activation)

    def attend(self, qkv: _Value, attention: Attention, at: Place) -> _Value:
        cache, norms = attention.cache(at), attention.norms(at)
        return self._attention.add(self._computed(qkv), attention, cache, norms)

    def add(self, stream: _Value, branch: _Value, scale: float) -> _Value:
        assert isinstance(branch, _PendingProduct)
        name, bias = self._branch(branch, scale)
        if not isinstance(stream, _Terms) or stream.added_by is not None:
            return _Terms(self._sum(stream), name, bias)
        earlier = self._graph.node("", "Add", [stream.earlier, stream.branch], [f"{name}.earlier"])
        biases = [each for each in (stream.bias, bias) if each is not None]
        return _Terms(earlier, name, np.sum(biases, axis=0) if biases else None)

    def wanted(self, x: _Value) -> _Value:
        if isinstance(x, _PendingProduct):
            return replace(x, x=self.wanted(x.x))
        if isinstance(x, str):
            return self._attention.wanted_rows(x)
        return _Sum(self._attention.wanted_rows(self._sum(x)))

    def logits(self, x: _Value, scale: float, cap: float | None) -> _Value:
        if scale == 1 and cap is None:
            return self._cast(self._computed(x), FP32, "logits")
        x = self._cast(self._computed(x), FP32, "head.wide")
        if cap is not None:
            x = self._graph.node("", "Tanh", [self._scaled(x, scale / cap, FP32)], ["head.tanh"])
        factor = self._graph.constant("logits.factor", np.array(cap or scale, np.float32))
        return self._graph.node("", "Mul", [x, factor], ["logits"])

    def _sum(self, stream: _Value) -> str:
        """A norm gives out the sum of its terms only where that is needed."""
        if isinstance(stream, _Sum):
            return stream.name
        assert isinstance(stream, _Terms) and stream.added_by is not None
        outputs = stream.added_by.output
        outputs[1:] = ["", "", f"{outputs[0]}.sum"]
        return str(outputs[-1])

    def _computed(self, x: _Value, unit: float = 1.0) -> str:
        """A gated product is also multiplied by `unit`."""
        if isinstance(x, str):
            return x
        assert isinstance(x, _PendingProduct)
        product = self._product(self._computed(x.x), x.modules)
        product = self._biased(product, self._bias(x.modules), self._dtype)
        if x.activation is None:
            return product
        graph, (domain, op, fields) = self._graph, _ACTIVATIONS[x.activation]
        if len(x.modules) == 1:
            return graph.node(domain, op, [product], [f"{product}.activated"], **fields)
        gate, up = halves = [module.name for module in x.modules]
        graph.node("", "Split", [product], halves, axis=-1, num_outputs=2)
        opened = graph.node(domain, op, [gate], [f"{gate}.activated"], **fields)
        return graph.node("", "Mul", [opened, self._scaled(up, unit, self._dtype)], [f"{up}.gated"])

    def _branch(self, product: _PendingProduct, scale: float) -> tuple[str, Array | None]:
        """What a product adds to the stream, and a bias that is still to be added."""
        x, post_norm = product.x, product.post_norm
        # Before a norm, nothing in training kept a gated product small.
        is_gated = isinstance(x, _PendingProduct) and len(x.modules) == 2
        unit = self._shrink if post_norm and is_gated else 1.0
        factor = self._shrink if post_norm else self._shrink * scale
        branch = self._product(self._computed(x, unit), product.modules, factor / unit)
        branch = self._to_stream(branch)
        if (bias := self._bias(product.modules)) is not None:
            bias = bias * np.float32(factor)
        if post_norm is None:
            return branch, bias
        biased = self._biased(branch, bias, self._stream_dtype)
        return self._norm(biased, post_norm, self._shrink * scale), None

    def _norm(self, x: str, norm: Norm, factor: float = 1.0) -> str:
        """Normalise values of the stream's type and unit."""
        inputs, epsilon = [x, *self._norm_vectors(norm, factor)], norm.epsilon * self._shrink**2
        return self._graph.node(
            "", _NORMS[norm.kind], inputs, [norm.name], axis=-1, epsilon=epsilon, stash_type=1
        )

    def _norm_vectors(self, norm: Norm, factor: float = 1.0) -> list[str]:
        return [
            add_vector(self._graph, name, self._weights.vector(name) * factor, self._stream_dtype)
            for name in norm.shapes()
        ]

    def _biased(self, x: str, bias: Array | None, dtype: Format) -> str:
        if bias is None:
            return x
        vector = add_vector(self._graph, f"{x}.bias", bias, dtype)
        return self._graph.node("", "Add", [x, vector], [f"{x}.biased"])

    def _product(self, x: str, modules: Sequence[Linear], factor: float = 1.0) -> str:
        graph, parts = self._graph, self._graph.matrices(modules)
        name = "+".join(module.name for module in modules)
        if (format := fused_format(self._weights, parts)) in (INT8, INT4):
            x = self._scaled(x, factor, self._dtype)
            return self._quantised_product(name, x, parts, format)
        if (matrix := parts[0]) in graph.initializers:  # a tied head
            graph.step_bytes += 2 * int(np.prod(modules[0].shape))
        else:
            graph.step_bytes += add_floats(graph, matrix, parts, self._dtype)
        if self._provider == "cuda":
            # MatMul's own kernel, reading the matrix as it lies: a tied head needs no second copy.
            alpha = float(factor)
            return graph.node(CONTRIB, "FusedMatMul", [x, matrix], [name], transB=1, alpha=alpha)
        # ONNX Runtime folds this when it loads the graph.
        transposed = graph.node("", "Transpose", [matrix], [f"{name}.transposed"], perm=[1, 0])
        return graph.node("", "MatMul", [self._scaled(x, factor, self._dtype), transposed], [name])

    def _quantised_product(self, name: str, x: str, parts: Sequence[str], format: Format) -> str:
        graph, matrix = self._graph, f"{name}.weight"
        graph.step_bytes += add_quantised(graph, matrix, parts, format, self._dtype)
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
            bits=format.bits,
            block_size=BLOCK,
        )

    def _bias(self, modules: Sequence[Linear]) -> Array | None:
        return np.concatenate(biases) if (biases := self._graph.biases(modules)) else None

    def _scaled(self, x: str, factor: float, dtype: Format) -> str:
        if factor == 1:
            return x
        constant = self._graph.constant(f"{x}.factor", np.array(factor, dtype.dtype))
        return self._graph.node("", "Mul", [x, constant], [f"{x}.scaled"])

    def _to_stream(self, x: str) -> str:
        same = self._stream_dtype == self._dtype
        return x if same else self._cast(x, self._stream_dtype, f"{x}.wide")

    def _from_stream(self, x: str) -> str:
        same = self._stream_dtype == self._dtype
        return x if same else self._cast(x, self._dtype, f"{x}.narrow")

    def _cast(self, x: str, dtype: Format, name: str) -> str:
        to = helper.np_dtype_to_tensor_dtype(dtype.dtype)
        return self._graph.node("", "Cast", [x], [name], to=to)
