"""What a model computes and which tensors it needs, in terms that no family owns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from kvdecode.models.modules import (
    Linear,
    LookupTable,
    Module,
    Norm,
    NormKind,
    Paged,
    Place,
    Shape,
    Slot,
)
from kvdecode.models.ops import Ops, T
from kvdecode.models.parts import (
    Attention,
    Experts,
    LayerInput,
    Mlp,
    MlpBesideExperts,
    Part,
    Recurrence,
    ShortConv,
)

EMBEDDING = "embedding.weight"
POSITIONS = "positions.weight"
HEAD = "head.weight"

Mixer: TypeAlias = Attention | ShortConv | Recurrence
FeedForward: TypeAlias = Mlp | Experts | MlpBesideExperts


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
    layer_input: LayerInput | None = None
    """It adds to the stream after both."""
    scales_stream: bool = False
    """At the end, a learnt number multiplies the whole stream."""

    def with_mixer(self, **changes: Any) -> "Block":
        return replace(self, mixer=replace(self.mixer, **changes))

    def parts(self, at: Place) -> list[tuple[Norm | None, Part, Norm | None]]:
        """Each with the norms before and after it."""
        parts: dict[str, Part] = {"attention": self.mixer, "mlp": self.feed_forward}
        return [
            (
                None if isinstance(part, MlpBesideExperts) else at.norm(f"{name}_norm"),
                part,
                at.rms_norm(f"{name}_post_norm", at.width) if self.post_norms else None,
            )
            for name, part in parts.items()
        ]

    def modules(self, at: Place) -> Iterator[Module | None]:
        for before, part, after in self.parts(at):
            yield from (before, *part.modules(at), after)
        if self.layer_input:
            yield from (*self.layer_input.modules(at), at.norm("input_post_norm"))
        yield self._stream_scale(at)

    def forward(self, ops: Ops[T], at: Place, x: T, own_input: T | None, is_last: bool) -> T:
        start = x if self.parallel else None
        for before, part, after in self.parts(at):
            given = x if start is None else start
            branch = part.forward(ops, at, ops.norm(given, before) if before else given)
            if is_last and part is self.mixer:  # All state is written: only logits are left to do.
                branch, x = ops.wanted(branch), ops.wanted(x)
                start = None if start is None else x
            x = ops.add(x, ops.norm(branch, after) if after else branch, self.residual_scale)
            del branch, given  # A back end's values may be large.
        if self.layer_input and own_input is not None:
            given = ops.wanted(own_input) if is_last else own_input
            branch = self.layer_input.forward(ops, at, x, given)
            x = ops.add(x, ops.norm(branch, at.norm("input_post_norm")), 1.0)
        return ops.scale(x, scale) if (scale := self._stream_scale(at)) else x

    def _stream_scale(self, at: Place) -> Module | None:
        return Module(at.name("stream_scale"), (1,)) if self.scales_stream else None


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

    @cached_property
    def modules(self) -> dict[str, Module]:
        """By the name of each canonical tensor, in the order of use. A tied head is among them."""
        modules: list[Module | None] = [*self._tables(), *(self._input_modules() or ())]
        for index, block in enumerate(self.blocks):
            modules += block.modules(self._place(index))
        modules += [self.final_norm, self._head()]
        return {name: module for module in modules if module for name in module.shapes()}

    def shapes(self) -> dict[str, Shape]:
        return {name: module.shapes()[name] for name, module in self.modules.items()}

    def states(self) -> list[Paged | Slot]:
        """What the parts keep from one step to the next."""
        return [state for at, _, part, _ in self._parts() for state in part.states(at)]

    def projections(self) -> Iterator[tuple[Norm, list[Linear]]]:
        """Each norm of the residual stream, with the modules that read it."""
        for at, before, part, _ in self._parts():
            yield before or at.norm("mlp_norm"), part.inward(at)
        yield self.final_norm, [self._head()]

    def streams(self, ops: Ops[T]) -> Iterator[T]:
        """The residual stream after each block, computed as it is asked for."""
        tokens, positions = self._tables()
        x = ops.embed(tokens, self.embedding_scale, positions)
        inputs, last = self._layer_inputs(ops, x), len(self.blocks) - 1
        for index, block in enumerate(self.blocks):
            own = inputs[index] if inputs else None
            yield (x := block.forward(ops, self._place(index), x, own, index == last))

    def forward(self, ops: Ops[T]) -> T:
        *_, x = self.streams(ops)
        product = ops.linear(ops.norm(x, self.final_norm), [self._head()])
        return ops.logits(product, self.logit_scale, self.logit_cap)

    def _place(self, index: int) -> Place:
        return Place(index, self.width, self.norm, self.epsilon)

    def _parts(self) -> Iterator[tuple[Place, Norm | None, Part, Norm | None]]:
        for index, block in enumerate(self.blocks):
            yield from ((self._place(index), *part) for part in block.parts(self._place(index)))

    def _tables(self) -> tuple[Module, Module | None]:
        positions = LookupTable("positions", (self.max_length, self.width))
        tokens = LookupTable("embedding", (self.vocab_size, self.width))
        return tokens, positions if self.learned_positions else None

    def _input_modules(self) -> tuple[LookupTable, Linear, Norm] | None:
        if (part := self.blocks[0].layer_input) is None:
            return None
        width = len(self.blocks) * part.width
        epsilon = self.epsilon * self.width  # as if its input were divided by sqrt(width)
        return (
            LookupTable("input_embedding", (self.vocab_size, width)),
            Linear("input_projection", (width, self.width)),
            Norm("input_norm", (part.width,), kind="rms", epsilon=epsilon, group=part.width),
        )

    def _layer_inputs(self, ops: Ops[T], x: T) -> list[T]:
        """A second embedding of the token, mixed with a projection of the first."""
        if (modules := self._input_modules()) is None:
            return []
        table, projection, norm = modules
        projected = ops.norm(ops.linear(x, [projection]), norm)
        mixed = ops.add(ops.embed(table, norm.shape[0] ** 0.5, None), projected, 1.0)
        return ops.split(ops.scale(mixed, 0.5**0.5), norm.shape * len(self.blocks))

    def _head(self) -> Linear:
        return Linear("head", (self.vocab_size, self.width))
