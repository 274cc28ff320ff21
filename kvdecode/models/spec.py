"""What a model computes and which tensors it needs, in terms that no family owns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from kvdecode.models.modules import Linear, Module, Norm, NormKind, Paged, Place, Shape
from kvdecode.models.ops import Ops, T
from kvdecode.models.parts import Attention, Mlp, Part

EMBEDDING = "embedding.weight"
POSITIONS = "positions.weight"
HEAD = "head.weight"

Mixer: TypeAlias = Attention
FeedForward: TypeAlias = Mlp


@dataclass(frozen=True)
class Block:
    """Two parts, each of which reads a norm of the residual stream and adds to that stream."""

    mixer: Mixer
    feed_forward: FeedForward
    post_norms: bool = False
    """What each part adds goes through an RMS norm first."""
    parallel: bool = False
    """The feed-forward reads the stream as it was before the mixer."""
    residual_scale: float = 1.0

    def with_mixer(self, **changes: Any) -> "Block":
        return replace(self, mixer=replace(self.mixer, **changes))

    def parts(self, at: Place) -> list[tuple[Norm, Part, Norm | None]]:
        """Each with the norms before and after it."""
        parts: dict[str, Part] = {"attention": self.mixer, "mlp": self.feed_forward}
        return [
            (
                at.norm(f"{name}_norm"),
                part,
                at.rms_norm(f"{name}_post_norm", at.width) if self.post_norms else None,
            )
            for name, part in parts.items()
        ]

    def forward(self, ops: Ops[T], at: Place, x: T, is_last: bool) -> T:
        start = x
        for before, part, after in self.parts(at):
            branch = part.forward(ops, at, ops.norm(start if self.parallel else x, before))
            if is_last and part is self.mixer:  # All state is written: only logits are left to do.
                branch, start = ops.wanted(branch), (x := ops.wanted(x))
            x = ops.add(x, ops.norm(branch, after) if after else branch, self.residual_scale)
        return x


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocab_size: int
    width: int
    max_length: int
    blocks: tuple[Block, ...]
    norm: NormKind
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

    @property
    def final_norm(self) -> Norm:
        return replace(self._place(0).norm(""), name="final_norm")

    def shapes(self) -> dict[str, Shape]:
        """Every canonical tensor in the order of use, the head even when tied."""
        modules: list[Module | None] = [*self._tables()]
        for at, before, part, after in self._parts():
            modules += [before, *part.modules(at), after]
        modules += [self.final_norm, self._head()]
        return {name: shape for m in modules if m for name, shape in m.shapes().items()}

    def states(self) -> list[Paged]:
        """What the parts keep from one step to the next."""
        return [state for at, _, part, _ in self._parts() if (state := part.state(at))]

    def projections(self) -> Iterator[tuple[Norm, list[Linear]]]:
        """Each norm of the residual stream, with the modules that read it."""
        yield from ((before, part.inward(at)) for at, before, part, _ in self._parts())
        yield self.final_norm, [self._head()]

    def streams(self, ops: Ops[T]) -> Iterator[T]:
        """The residual stream after each block, computed as it is asked for."""
        tokens, positions = self._tables()
        x = ops.embed(tokens, self.embedding_scale, positions)
        for index, block in enumerate(self.blocks):
            yield (x := block.forward(ops, self._place(index), x, index == len(self.blocks) - 1))

    def forward(self, ops: Ops[T]) -> T:
        *_, x = self.streams(ops)
        product = ops.linear(ops.norm(x, self.final_norm), [self._head()])
        return ops.logits(product, self.logit_scale, self.logit_cap)

    def _place(self, index: int) -> Place:
        return Place(index, self.width, self.norm, self.epsilon)

    def _parts(self) -> Iterator[tuple[Place, Norm, Part, Norm | None]]:
        for index, block in enumerate(self.blocks):
            yield from ((self._place(index), *part) for part in block.parts(self._place(index)))

    def _tables(self) -> tuple[Module, Module | None]:
        positions = Module("positions", (self.max_length, self.width))
        tokens = Module("embedding", (self.vocab_size, self.width))
        return tokens, positions if self.learned_positions else None

    def _head(self) -> Linear:
        return Linear("head", (self.vocab_size, self.width))
