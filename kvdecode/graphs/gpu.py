"""The GPU's back end, of ONNX Runtime's own kernels.

The residual stream is added up inside the norms. Real models carry values there that fp16 cannot
hold, so an fp16 graph keeps it in float32, and in units of 16: the projections that feed it then
have room as well. A norm gives the same result in any unit, once its epsilon is in that unit.
A bf16 graph keeps it in float32 only where CUDA's norms would add up their squares in bf16.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from onnx import NodeProto

from kvdecode.graphs.gpu_attention import GpuAttention
from kvdecode.graphs.gpu_experts import GpuExperts
from kvdecode.graphs.gpu_nodes import GpuNodes
from kvdecode.graphs.gpu_recurrent import GpuRecurrence
from kvdecode.graphs.gpu_support import fitted, session_settings
from kvdecode.graphs.gpu_weights import add_table, stacked
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.graphs.writer import new_graph
from kvdecode.models.modules import Linear, Module, Norm, Place, Taps
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention, Experts, Recurrence
from kvdecode.weights.formats import FP16, FP32, Format
from kvdecode.weights.interface import Weights
from kvdecode.weights.rows import Array

_NORMS = {"rms": "SimplifiedLayerNormalization", "layer": "LayerNormalization"}
_WIDE_SUMS_SINCE = (1, 27)


def write(weights: Weights, target: GpuTarget, folder: Path) -> None:
    """Write the weights, the target's graph, and the manifest."""
    target = fitted(target, weights.spec)
    precision = weights.precision if weights.precision.startswith("int") else target.dtype
    with new_graph(weights, precision, folder) as graph:
        nodes = GpuNodes(graph, target)
        attention, recurrence = GpuAttention(nodes), GpuRecurrence(nodes)
        weights.spec.forward(GpuOps(nodes, attention, recurrence))
    graph.settings = session_settings(target, graph.nodes)
    signature = graph.signature(target.form, attention.inputs, attention.caches, recurrence.states)
    graph.save(folder, {target.dtype: signature}, precision, nodes.capturable)


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: Format
    factor: float = 1.0
    """It holds the true values times this."""


@dataclass
class _Terms:
    """A sum that the next norm will add up. All its terms have the stream's type and unit."""

    earlier: str
    branch: str
    bias: Array | None = None
    added_by: NodeProto | None = None


@dataclass(frozen=True)
class _PendingProduct:
    """It waits to be used, so that factors after it can go into it."""

    x: "_Value"
    modules: Sequence[Linear]
    activation: Activation | None
    post_norm: Norm | None = None


_Value: TypeAlias = _Tensor | _Terms | _PendingProduct


class GpuOps:
    """Implements `Ops`."""

    def __init__(self, nodes: GpuNodes, attention: GpuAttention, recurrence: GpuRecurrence) -> None:
        self._nodes, self._attention, self._recurrence = nodes, attention, recurrence
        self._op, self._dtype = nodes.op, nodes.dtype
        is_wide = self._dtype == FP16 or nodes.target.runtime < _WIDE_SUMS_SINCE
        self._stream_dtype = FP32 if is_wide else self._dtype
        self._shrink = 1 / 16 if self._dtype == FP16 else 1.0
        self._casts: dict[tuple[str, Format], str] = {}

    def embed(self, tokens: Module, scale: float, positions: Module | None) -> _Value:
        def look_up(ids: str, table: Module, factor: float) -> str:
            strips = add_table(self._nodes.graph, table.weight, self._dtype)
            x, *more = (self._op("Gather", strip, ids, axis=0) for strip in strips)
            x = self._op("Concat", x, *more, axis=-1) if more else x
            self._nodes.graph.site([table], input=ids, output=x, dtype=str(self._dtype))
            return self._as(_Tensor(x, self._dtype), self._stream_dtype, factor * self._shrink)

        if positions is not None:
            return _Terms(
                look_up("input_ids", tokens, scale), look_up("position_ids", positions, 1)
            )
        half = look_up("input_ids", tokens, scale / 2)  # every norm takes two terms
        return _Terms(half, half)

    def norm(self, x: _Value, norm: Norm) -> _Value:
        if isinstance(x, _PendingProduct):
            return replace(x, post_norm=norm)
        if not isinstance(x, _Terms) or x.added_by is not None or norm.group:
            return self._norm(self._tensor(x), norm)
        dtype, kind = self._stream_dtype, f"com.microsoft.Skip{_NORMS[norm.kind]}"
        inputs = [x.branch, x.earlier, *self._norm_vectors(norm, dtype)]
        if x.bias is not None:
            inputs.append(self._nodes.vector(f"{norm.name}.branch_bias", x.bias, dtype))
        normed = self._op(kind, *inputs, epsilon=norm.epsilon * self._shrink**2)
        x.added_by = self._nodes.graph.nodes[-1]
        return _Tensor(normed, dtype)

    def linear(
        self, x: _Value, modules: Sequence[Linear], activation: Activation | None = None
    ) -> _Value:
        return _PendingProduct(x, modules, activation)

    def split(self, x: _Value, widths: Sequence[int]) -> list[_Value]:
        whole = self._tensor(x)
        return [replace(whole, name=part) for part in self._nodes.split(whole.name, widths)]

    def gate(self, x: _Value, by: _Value, activation: Activation | None) -> _Value:
        x = self._tensor(x)
        opened = self._nodes.activated(self._as(by, x.dtype), activation, x.dtype)
        return replace(x, name=self._op("Mul", x.name, opened))

    def scale(self, x: _Value, factor: float | Module) -> _Value:
        if isinstance(factor, Module):
            factor = float(self._nodes.weights.vector(factor.weight)[0])
        x = self._tensor(x)
        return replace(x, name=self._nodes.scaled(x.name, factor, x.dtype))

    def add(self, stream: _Value, branch: _Value, scale: float) -> _Value:
        if isinstance(branch, _PendingProduct):
            name, bias = self._branch(branch, scale)
        else:
            name, bias = self._as(branch, self._stream_dtype, self._shrink * scale), None
        if not isinstance(stream, _Terms) or stream.added_by is not None:
            return _Terms(self._as(stream, self._stream_dtype, self._shrink), name, bias)
        biases = [each for each in (stream.bias, bias) if each is not None]
        earlier = self._op("Add", stream.earlier, stream.branch)
        return _Terms(earlier, name, np.sum(biases, axis=0) if biases else None)

    def attend(self, qkv: _Value, attention: Attention, at: Place) -> _Value:
        return _Tensor(self._attention.add(self._as(qkv, self._dtype), attention, at), self._dtype)

    def convolve(self, x: _Value, taps: Taps, activation: Activation | None) -> _Value:
        return _Tensor(self._recurrence.convolve(self._as(x, FP32), taps, activation), FP32)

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
        q, k, v, d = (self._as(x, FP32) for x in (query, key, value, decay))
        rates = None if rate is None else self._as(rate, FP32)
        return _Tensor(self._recurrence.scan(q, k, v, d, rates, part, at), FP32)

    def experts(self, x: _Value, scores: _Value, part: Experts, at: Place) -> _Value:
        given = self._as(x, self._dtype), self._as(scores, FP32)
        name, factor = GpuExperts(self._nodes, part, at).add(*given, self._shrink)
        return _Tensor(name, self._dtype, factor)

    def wanted(self, x: _Value) -> _Value:
        if isinstance(x, _PendingProduct):
            return replace(x, x=self.wanted(x.x))
        x = self._tensor(x)
        self._nodes.graph.has_only_results = True
        return replace(x, name=self._attention.wanted_rows(x.name))

    def logits(self, x: _Value, scale: float, cap: float | None) -> _Value:
        logits = self._as(x, FP32, scale / (cap or 1))
        if cap is not None:
            self._nodes.scaled(self._op("Tanh", logits), cap, FP32)
        self._nodes.graph.nodes[-1].output[0] = "logits"  # There is at least the cast.
        return _Tensor("logits", FP32)

    def _as(self, x: _Value, dtype: Format, factor: float = 1.0) -> str:
        """The true values times `factor`, in that type."""
        x = self._tensor(x)
        if x.dtype != dtype and (x.name, dtype) not in self._casts:
            self._casts[x.name, dtype] = self._nodes.cast(x.name, dtype)
        return self._nodes.scaled(
            self._casts.get((x.name, dtype), x.name), factor / x.factor, dtype
        )

    def _tensor(self, x: _Value) -> _Tensor:
        if isinstance(x, _Tensor):
            return x
        if isinstance(x, _PendingProduct) and x.post_norm is None:
            return self._projected(x)
        name = self._sum(x) if isinstance(x, _Terms) else self._branch(x, 1.0)[0]
        return _Tensor(name, self._stream_dtype, self._shrink)

    def _sum(self, terms: _Terms) -> str:
        """A norm gives out the sum of its terms only where that is needed."""
        if terms.added_by is None:
            total = self._op("Add", terms.earlier, terms.branch)
            if terms.bias is not None:
                bias = self._nodes.vector(f"{total}.bias", terms.bias, self._stream_dtype)
                self._op("Add", total, bias)
            terms.added_by = self._nodes.graph.nodes[-1]
        outputs = terms.added_by.output
        if terms.added_by.op_type != "Add":
            outputs[1:] = ["", "", f"{outputs[0]}.sum"]
        return str(outputs[-1])

    def _projected(self, x: _PendingProduct, gated_factor: float = 1.0) -> _Tensor:
        nodes, dtype = self._nodes, self._nodes.dtype_for(x.modules)
        given = self._tensor(x.x)
        product = nodes.scaled(self._product(given, x.modules), 1 / given.factor, dtype)
        product = nodes.biased(product, x.modules, dtype)
        if x.activation is None or len(x.modules) == 1:
            return _Tensor(nodes.activated(product, x.activation, dtype), dtype)
        widths = [module.shape[0] for module in x.modules]
        gated = nodes.gated(product, widths, x.activation, dtype, gated_factor)
        return _Tensor(gated, dtype, gated_factor)

    def _branch(self, product: _PendingProduct, scale: float) -> tuple[str, Array | None]:
        """What a product adds to the stream, and a bias that is still to be added."""
        x, modules, post_norm = product.x, product.modules, product.post_norm
        if post_norm and isinstance(x, _PendingProduct):
            # Before a norm, nothing in training kept a gated product small.
            x = self._projected(x, self._shrink)
        x, dtype = self._tensor(x), self._stream_dtype
        factor = self._shrink if post_norm else self._shrink * scale
        narrow = self._product(x, modules, factor / x.factor)
        branch = self._as(_Tensor(narrow, self._nodes.dtype_for(modules)), dtype)
        if post_norm is None:
            bias = self._nodes.bias(modules)
            return branch, None if bias is None else bias * np.float32(factor)
        biased = _Tensor(self._nodes.biased(branch, modules, dtype, factor), dtype, factor)
        return self._norm(biased, post_norm, self._shrink * scale).name, None

    def _product(self, x: _Tensor, modules: Sequence[Linear], factor: float = 1.0) -> str:
        """It keeps the unit of its input."""
        graph, dtype = self._nodes.graph, self._nodes.dtype_for(modules)
        matrix = stacked(graph, graph.matrices(modules))
        given = self._as(x, dtype, x.factor)
        product = self._nodes.product(given, matrix, dtype, factor)
        graph.site(modules, input=given, output=product, dtype=str(dtype), factor=float(factor))
        return product

    def _norm(self, x: _Tensor, norm: Norm, factor: float = 1.0) -> _Tensor:
        nodes, epsilon = self._nodes, norm.epsilon * x.factor**2
        dtype = FP32 if x.dtype == FP32 else self._stream_dtype
        given, vectors = self._as(x, dtype, x.factor), self._norm_vectors(norm, dtype, factor)
        if norm.group is None:
            kind = _NORMS[norm.kind]
            name = self._op(kind, given, *vectors, axis=-1, epsilon=epsilon, stash_type=1)
        elif norm.group == norm.shape[0]:
            name = nodes.rms_norm(given, vectors[0], norm.group, epsilon)
        else:
            ones = np.ones(norm.group, dtype.dtype)
            name = self._op("Mul", nodes.rms_norm(given, ones, norm.group, epsilon), vectors[0])
        return _Tensor(name, dtype, factor)

    def _norm_vectors(self, norm: Norm, dtype: Format, factor: float = 1.0) -> list[str]:
        vector = self._nodes.weights.vector
        return [self._nodes.vector(name, vector(name) * factor, dtype) for name in norm.shapes()]
