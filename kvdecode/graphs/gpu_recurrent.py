"""Recurrent layers on a GPU, in float32. Their kernels take a batch of whole states, and so only
the shared form has them.
"""

import numpy as np

from kvdecode.graphs.gpu_nodes import GpuNodes
from kvdecode.graphs.signature import FixedState
from kvdecode.models.modules import Place, Shape, Taps
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Recurrence
from kvdecode.weights.formats import FP32


class GpuRecurrence:
    """Adds the nodes, and knows the states that they give the graph."""

    def __init__(self, nodes: GpuNodes) -> None:
        self._nodes = nodes
        self.states: list[FixedState] = []

    def convolve(self, x: str, taps: Taps, activation: Activation | None) -> str:
        nodes, vector = self._nodes, self._nodes.weights.vector
        state = self._state(taps.state.name, (taps.channels, taps.taps - 1))
        mixed = nodes.op(
            "com.microsoft.CausalConvWithState",
            nodes.op("Transpose", x, perm=[0, 2, 1]),
            vector(taps.weight).reshape(taps.channels, 1, taps.taps),
            vector(taps.bias) if taps.has_bias else "",
            state.past,
            more=[state.present],
            activation="silu" if activation == "silu" else "none",
            ndim=1,
        )
        mixed = nodes.op("Transpose", mixed, perm=[0, 2, 1])
        return mixed if activation == "silu" else nodes.activated(mixed, activation, FP32)

    def scan(
        self,
        query: str,
        key: str,
        value: str,
        decay: str,
        rate: str | None,
        part: Recurrence,
        at: Place,
    ) -> str:
        nodes, slot = self._nodes, part.matrices(at)
        step = self._softplus(nodes.op("Add", decay, nodes.weight(part.decay_bias(at), FP32)))
        log_kept = nodes.op("Mul", step, -np.exp(nodes.weights.vector(part.decay_log(at).weight)))
        if rate is None:
            by_head = nodes.reshaped(value, part.heads, -1), nodes.reshaped(step, part.heads, 1)
            update, rates = nodes.reshaped(nodes.op("Mul", *by_head), -1), []
        else:
            query, key = (self._unit_length(x, part.key_size) for x in (query, key))
            update, rates = value, [nodes.op("Sigmoid", rate)]
        state = self._state(slot.name, slot.shape)
        result = nodes.op(
            "com.microsoft.LinearAttention",
            *(query, key, update, state.past, log_kept, *rates),
            more=[state.present],
            update_rule="gated_delta" if rates else "gated",
            q_num_heads=part.key_heads,
            kv_num_heads=part.heads,
            scale=part.key_size**-0.5 if rates else 1.0,
        )
        if (skip := part.skip(at)) is None:
            return result
        skips = nodes.weights.vector(skip.weight).repeat(part.value_size)
        return nodes.op("Add", result, nodes.op("Mul", value, skips))

    def _softplus(self, x: str) -> str:
        op = self._nodes.op
        if self._nodes.target.provider == "cuda":
            return op("Softplus", x)
        small = op("Exp", op("Neg", op("Abs", x)))  # WebGPU has no Softplus.
        return op("Add", op("Relu", x), op("Log", op("Add", small, np.array(1, np.float32))))

    def _unit_length(self, x: str, size: int) -> str:
        return self._nodes.rms_norm(x, np.full(size, size**-0.5, np.float32), size, 1e-6 / size)

    def _state(self, name: str, shape: Shape) -> FixedState:
        ends = {"past": f"past.{name}", "present": f"present.{name}"}
        self.states.append(FixedState(**ends, dtype="float32", shape=(1, *shape), batch_axis=0))
        return self.states[-1]
