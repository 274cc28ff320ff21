"""What a model computes and which tensors it needs, in terms that no family owns."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Shape = tuple[int, ...]

EMBEDDING = "embedding.weight"
POSITIONS = "positions.weight"
HEAD = "head.weight"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Causal attention and an MLP, each added to the residual stream `x`:

    a = attention_post_norm(output(attend(attention_norm(x)))) * residual_scale
    m = mlp_post_norm(down(hidden(mlp_norm(x if parallel else x + a)))) * residual_scale
    x = x + a + m

    `attend` projects, applies the Q/K norms, rotates, scales the scores, caps them and masks them,
    in that order. Every norm multiplies by its weight as it is: Gemma's 1 is already added.
    """

    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """An RMS norm over each query head and each key head, with `Spec.epsilon`."""
    window: int | None = None
    """A query sees only so many tokens, its own included."""
    score_cap: float | None = None
    """Scores become cap * tanh(score / cap)."""

    rotary: tuple[float, ...] | None = None
    """Inverse frequencies, each exact in float32. With n of them, dimension i < n of a head turns
    with dimension n + i, and those from 2n on stay as they are."""
    long_rotary: tuple[float, ...] | None = None
    """Takes the place of `rotary` in a sequence that is longer than `Spec.short_length`."""
    rotary_scale: float = 1.0
    """Multiplies the cosines and sines, and so only the dimensions that turn."""

    mlp_width: int
    mlp_bias: bool = False
    activation: Activation
    gated: bool

    post_norms: bool = False
    """They are RMS norms."""
    parallel: bool = False
    residual_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocab_size: int
    width: int
    max_length: int
    layers: tuple[Layer, ...]
    """They all have the same number and size of KV heads."""
    norm: Literal["rms", "layer"]
    epsilon: float
    tied: bool
    """The embedding is also the output head."""
    learned_positions: bool = False
    sensitive_head: bool = False
    """Quantising the output head costs too much accuracy, so it stays in 16 bits."""
    embedding_scale: float = 1.0
    """Multiplies a token's embedding, but not a tied head."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """After `logit_scale`, logits become cap * tanh(logit / cap)."""
    short_length: int | None = None
    """LongRoPE's original context. A longer sequence uses `Layer.long_rotary` at every position.

    Its `position_ids` are then its positions plus `short_length`. So they index one table: that
    many rows of `rotary`, followed by `max_length` rows of `long_rotary`.
    """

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
            add(f"{at}.query", (queries, self.width), layer.qkv_bias)
            add(f"{at}.key", (keys, self.width), layer.qkv_bias)
            add(f"{at}.value", (keys, self.width), layer.qkv_bias)
            if layer.qk_norm:
                add(f"{at}.query_norm", (layer.head_size,), False)
                add(f"{at}.key_norm", (layer.head_size,), False)
            add(f"{at}.output", (self.width, queries), layer.output_bias)
            add(f"{at}.mlp_norm", *norm)
            if layer.gated:
                add(f"{at}.gate", (layer.mlp_width, self.width), layer.mlp_bias)
            add(f"{at}.up", (layer.mlp_width, self.width), layer.mlp_bias)
            add(f"{at}.down", (self.width, layer.mlp_width), layer.mlp_bias)
            if layer.post_norms:
                add(f"{at}.attention_post_norm", (self.width,), False)
                add(f"{at}.mlp_post_norm", (self.width,), False)
        add("final_norm", *norm)
        shapes[HEAD] = (self.vocab_size, self.width)
        return shapes
