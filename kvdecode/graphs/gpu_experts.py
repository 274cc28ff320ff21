"""Mixtures of experts on a GPU.

The routing is ours, in float32, and gives each expert a weight for each token: zero unless chosen.
MoE or QMoE then runs the chosen ones. Where neither can, all of them run as one wide MLP.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kvdecode.graphs.gpu_nodes import GpuNodes
from kvdecode.graphs.gpu_weights import (
    Matrix,
    add_floats,
    add_quantised,
    interleaved,
    side_by_side,
    stacked,
)
from kvdecode.models.modules import Place
from kvdecode.models.parts import Experts
from kvdecode.weights.formats import BLOCK, FP32, INT4, INT8

_CUDA_FUSES_SINCE = (1, 29)  # Earlier ones want weights packed for them, or only gpt-oss's gate.
_WEBGPU_EXPERTS = 256  # Its router has a thread for each, in one workgroup.
_NO_LIMIT = 3e38


class GpuExperts:
    def __init__(self, nodes: GpuNodes, part: Experts, at: Place) -> None:
        self._nodes, self._part, self._at = nodes, part, at

    def add(self, x: str, scores: str, unit: float) -> tuple[str, float]:
        """The weighted sum, and its unit: the one that was asked for, if that gives it room."""
        shares = self._route(scores)
        if self._fuses():
            return self._chosen(x, shares), 1.0
        return self._all(x, self._nodes.scaled(shares, unit, FP32)), unit

    def _route(self, scores: str) -> str:
        nodes, part, op = self._nodes, self._part, self._nodes.op
        scores = nodes.scaled(scores, part.score_scale, FP32)
        merits = shares = op("Softmax" if part.weighing == "softmax" else "Sigmoid", scores)
        if bias := part.choice_bias(self._at):
            merits = op("Add", shares, nodes.weight(bias, FP32))
        shares = op("Mul", shares, self._best(merits))
        if part.normalises:
            total = self._total(shares, part.count)
            if part.weighing == "sigmoid":
                total = op("Add", total, np.array(1e-6, np.float32))
            shares = op("Div", shares, total)
        shares = nodes.scaled(shares, part.weight_scale, FP32)
        scales = part.expert_scales(self._at)
        return op("Mul", shares, nodes.weight(scales, FP32)) if scales else shares

    def _best(self, merits: str) -> str:
        """Ones for the chosen, and zeros. WebGPU's ScatterElements is wrong in a captured step."""
        nodes, part, chosen = self._nodes, self._part, f"{merits}.chosen"
        nodes.op("TopK", merits, np.array([part.chosen], np.int64), more=[chosen], axis=-1)
        if (identity := f"identity.{part.count}") not in nodes.graph.initializers:
            nodes.graph.constant(identity, np.eye(part.count, dtype=np.float32))
        each = nodes.op("Gather", identity, chosen, axis=0)
        order = [0, 2, 1] if nodes.target.form == "paged" else [0, 1, 3, 2]
        return nodes.reshaped(self._total(nodes.op("Transpose", each, perm=order), part.chosen), -1)

    def _total(self, x: str, width: int) -> str:
        """Of the last axis. CUDA's ReduceSum can need cuDNN."""
        return self._nodes.op("MatMul", x, np.ones((width, 1), np.float32))

    def _fuses(self) -> bool:
        nodes, part, target = self._nodes, self._part, self._nodes.target
        down = stacked(nodes.graph, [part.down(self._at).weight])
        inward = stacked(nodes.graph, nodes.graph.matrices(part.gate_and_up(self._at)))
        if inward.format != down.format or down.format not in (FP32, INT8, INT4):
            return False
        if target.provider == "cuda":
            has_kernel = target.runtime >= _CUDA_FUSES_SINCE
            multiple = 64 if down.is_quantised else 16
        else:  # It has no MoE, and its QMoE is wrong for 8 bits when an expert has four tokens.
            has_kernel, multiple = down.format == INT4 and part.count <= _WEBGPU_EXPERTS, BLOCK
        fits = part.width % multiple == 0 and self._at.width % multiple == 0
        is_swiglu = part.clamp is not None or part.activation == "silu"
        is_positive = part.weight_scale > 0 and not part.has_expert_scales
        return has_kernel and fits and is_swiglu and is_positive

    def _chosen(self, x: str, shares: str) -> str:
        """The kernels take a softmax of the greatest scores, so they get the shares' logarithms."""
        nodes, part, op = self._nodes, self._part, self._nodes.op
        (gate, up), down = part.gate_and_up(self._at), part.down(self._at)
        inward = interleaved(nodes.graph, gate, up)
        outward = stacked(nodes.graph, [down.weight])
        outward = replace(outward, shape=(part.count, self._at.width, part.width))
        inputs = []
        for matrix, modules in ((inward, [gate, up]), (outward, [down])):
            self._store(matrix)
            inputs += [*matrix.tensors, ""]
            if biases := nodes.graph.biases(modules):
                bias = np.stack(biases, axis=1).reshape(part.count, -1)
                inputs[-1] = nodes.vector(modules[0].bias, bias, nodes.dtype)
        fields: dict[str, Any] = {}
        if inward.is_quantised:
            fields = {"expert_weight_bits": inward.format.bits, "block_size": BLOCK}
            if nodes.target.provider == "cuda":
                fields["weights_prepacked"] = 0
            else:
                nodes.capturable = False  # It counts each expert's tokens on the host.
        logs = op("Log", op("Add", shares, np.array(1e-30, np.float32)))
        alpha, limit = part.clamp or (1, _NO_LIMIT)
        mean = op(
            f"com.microsoft.{'QMoE' if inward.is_quantised else 'MoE'}",
            x,
            op("Reshape", nodes.cast(logs, nodes.dtype), np.array([-1, part.count], np.int64)),
            *inputs,
            k=part.chosen,
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=1,
            activation_alpha=float(alpha),
            activation_beta=float(part.clamp is not None),
            swiglu_limit=float(limit),
            **fields,
        )
        if part.normalises and part.weighing == "softmax":
            return nodes.scaled(mean, part.weight_scale, nodes.dtype)
        return op("Mul", mean, nodes.cast(self._total(shares, part.count), nodes.dtype))

    def _store(self, matrix: Matrix) -> None:
        graph, dtype, (*outputs, inputs) = self._nodes.graph, self._nodes.dtype, matrix.shape
        if matrix.is_quantised:
            size = add_quantised(graph, matrix, (*outputs, inputs * matrix.format.bits // 8), dtype)
        else:
            size = add_floats(graph, matrix, dtype)
        share = self._part.chosen / self._part.count
        graph.step_bytes += round(size * share)
        graph.unused += round(int(np.prod(matrix.shape)) * (1 - share))

    def _all(self, x: str, shares: str) -> str:
        nodes, part, op, dtype = self._nodes, self._part, self._nodes.op, self._nodes.dtype
        modules, down = part.gate_and_up(self._at), part.down(self._at)
        both = nodes.product(x, stacked(nodes.graph, nodes.graph.matrices(modules)), dtype)
        halves = nodes.split(nodes.biased(both, modules, dtype), [part.count * part.width] * 2)
        gate, up = (nodes.reshaped(half, part.count, part.width) for half in halves)
        if part.clamp:
            gate, up = self._clamped(gate, up, *part.clamp)
        else:
            gate = nodes.activated(gate, part.activation, dtype)
        # The zeros come first, so that an expert that was not chosen cannot overflow.
        shares = nodes.cast(shares, dtype)
        hidden = op("Mul", gate, op("Mul", up, nodes.reshaped(shares, part.count, 1)))
        matrix = side_by_side(nodes.graph, down)
        if (filled := matrix.shape[1] // part.count) > part.width:
            hidden = nodes.pick(hidden, np.arange(filled) % part.width)
        total = nodes.product(nodes.reshaped(hidden, -1), matrix, dtype)
        if (bias := nodes.bias([down])) is None:
            return total
        biases = nodes.vector(down.bias, bias.reshape(part.count, -1), dtype)
        return op("Add", total, op("MatMul", shares, biases))

    def _clamped(self, gate: str, up: str, alpha: float, limit: float) -> tuple[str, str]:
        """In float32, since CUDA has no Clip for bf16."""
        nodes, op = self._nodes, self._nodes.op
        least, most, one = (np.array(value, np.float32) for value in (-limit, limit, 1))
        gate = op("Clip", nodes.cast(gate, FP32), np.array(-_NO_LIMIT, np.float32), most)
        gate = op("com.microsoft.QuickGelu", gate, alpha=float(alpha))
        up = op("Add", op("Clip", nodes.cast(up, FP32), least, most), one)
        return nodes.cast(gate, nodes.dtype), nodes.cast(up, nodes.dtype)
