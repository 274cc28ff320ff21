"""What a model computes and which tensors it needs, in terms that no family owns."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Shape = tuple[int, ...]

EMBEDDING = "embedding.weight"
POSITIONS = "positions.weight"
HEAD = "head.weight"


@dataclass(frozen=True)
class Layer:
    """Pre-norm causal attention, then a pre-norm MLP, each added to the residual stream."""

    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    attention_bias: bool
    rotary: tuple[float, ...] | None
    """Inverse frequencies for rotate-half rotary positions, each exact in float32."""
    mlp_width: int
    mlp_bias: bool
    activation: Activation
    gated: bool


@dataclass(frozen=True)
class Spec:
    vocab_size: int
    width: int
    max_length: int
    layers: tuple[Layer, ...]
    norm: Literal["rms", "layer"]
    epsilon: float
    tied: bool
    """The embedding is also the output head."""
    learned_positions: bool = False
    sensitive_head: bool = False
    """Quantising the output head costs too much accuracy, so it stays in 16 bits."""

    def shapes(self) -> dict[str, Shape]:
        """Every canonical tensor, the head even when tied. A matrix is [outputs, inputs]."""
        shapes: dict[str, Shape] = {EMBEDDING: (self.vocab_size, self.width)}
        if self.learned_positions:
            shapes[POSITIONS] = (self.max_length, self.width)

        def add(name: str, shape: Shape, bias: bool) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        norm = (self.width,), self.norm == "layer"
        for index, layer in enumerate(self.layers):
            at = f"layers.{index}"
            queries, keys = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
            add(f"{at}.attention_norm", *norm)
            add(f"{at}.query", (queries, self.width), layer.attention_bias)
            add(f"{at}.key", (keys, self.width), layer.attention_bias)
            add(f"{at}.value", (keys, self.width), layer.attention_bias)
            add(f"{at}.output", (self.width, queries), layer.attention_bias)
            add(f"{at}.mlp_norm", *norm)
            if layer.gated:
                add(f"{at}.gate", (layer.mlp_width, self.width), layer.mlp_bias)
            add(f"{at}.up", (layer.mlp_width, self.width), layer.mlp_bias)
            add(f"{at}.down", (self.width, layer.mlp_width), layer.mlp_bias)
        add("final_norm", *norm)
        shapes[HEAD] = (self.vocab_size, self.width)
        return shapes
