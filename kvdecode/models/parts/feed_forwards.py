"""The parts that work on each token alone."""

from dataclasses import dataclass
from typing import Literal

from kvdecode.models.modules import Linear, Module, Place, Storage
from kvdecode.models.ops import Activation, Ops, T
from kvdecode.models.parts.part import Part


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    width: int
    activation: Activation
    gated: bool = True
    bias: bool = False

    def inward(self, at: Place) -> list[Linear]:
        names = ("gate", "up") if self.gated else ("up",)
        return [Linear(at.name(name), (self.width, at.width), self.bias) for name in names]

    def modules(self, at: Place) -> list[Module]:
        return [*self.inward(at), self._down(at)]

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        return ops.linear(ops.linear(x, self.inward(at), self.activation), [self._down(at)])

    def _down(self, at: Place) -> Linear:
        return Linear(at.name("down"), (at.width, self.width), self.bias)


@dataclass(frozen=True, kw_only=True)
class Experts(Part):
    """Gated MLPs. A router scores them, and each token gets a weighted sum of the best few.

    An expert's weight is the softmax or the sigmoid of its score. The `chosen` with the greatest
    weights are used, and the lowest number wins a tie.
    """

    count: int
    chosen: int
    width: int
    activation: Activation
    bias: bool = False
    """Of the router and of the experts."""
    storage: Storage = "any"
    clamp: tuple[float, float] | None = None
    """With (alpha, limit), in place of the activation: gate * sigmoid(alpha * gate) * (up + 1),
    where the gate is at most the limit, and `up` at most that far from 0."""
    weighing: Literal["softmax", "sigmoid"] = "softmax"
    score_scale: float = 1.0
    has_choice_bias: bool = False
    """It is added to the weights only to choose."""
    normalises: bool = True
    """The chosen weights are divided by their sum, plus 1e-6 if they are sigmoids."""
    weight_scale: float = 1.0
    has_expert_scales: bool = False
    """Like `weight_scale`, they multiply the weights last."""
    shared: Mlp | None = None
    """One more, which every token gets."""
    gates_shared: bool = False

    def inward(self, at: Place) -> list[Linear]:
        return [*self.gate_and_up(at), *(self.shared.inward(at) if self.shared else [])]

    def modules(self, at: Place) -> list[Module | None]:
        routing = self.router(at), self.choice_bias(at), self.expert_scales(at)
        shared = self.shared.modules(at) if self.shared else []
        return [*routing, *self.gate_and_up(at), self.down(at), *shared, self._shared_gate(at)]

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        routed = ops.experts(x, ops.linear(x, [self.router(at)]), self, at)
        if self.shared is None:
            return routed
        shared = self.shared.forward(ops, at, x)
        if gate := self._shared_gate(at):
            shared = ops.gate(shared, ops.linear(x, [gate]), "sigmoid")
        return ops.add(routed, shared, 1.0)

    def router(self, at: Place) -> Linear:
        return Linear(at.name("router"), (self.count, at.width), self.bias, storage="floats")

    def choice_bias(self, at: Place) -> Module | None:
        return Module(at.name("choice_bias"), (self.count,)) if self.has_choice_bias else None

    def expert_scales(self, at: Place) -> Module | None:
        return Module(at.name("expert_scales"), (self.count,)) if self.has_expert_scales else None

    def gate_and_up(self, at: Place) -> list[Linear]:
        return [self._each(at, name, self.width, at.width) for name in ("gate", "up")]

    def down(self, at: Place) -> Linear:
        return self._each(at, "down", at.width, self.width)

    def _each(self, at: Place, name: str, outputs: int, inputs: int) -> Linear:
        shape = self.count * outputs, inputs
        return Linear(
            at.name(f"expert_{name}"), shape, self.bias, storage=self.storage, experts=self.count
        )

    def _shared_gate(self, at: Place) -> Linear | None:
        gate = Linear(at.name("shared_gate"), (1, at.width), storage="floats")
        return gate if self.gates_shared else None


@dataclass(frozen=True)
class MlpBesideExperts(Part):
    """The sum of both. It takes the stream as it is, since each has norms of its own."""

    mlp: Mlp
    experts: Experts

    def inward(self, at: Place) -> list[Linear]:
        return self.mlp.inward(at)

    def modules(self, at: Place) -> list[Module | None]:
        norms = "mlp", "dense_post", "router", "experts", "experts_post"
        own = [at.norm(f"{name}_norm") for name in norms]
        return [*own, *self.mlp.modules(at), *self.experts.modules(at)]

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        def normed(name: str, given: T) -> T:
            return ops.norm(given, at.norm(f"{name}_norm"))

        scores = ops.linear(normed("router", x), [self.experts.router(at)])
        routed = ops.experts(normed("experts", x), scores, self.experts, at)
        dense = self.mlp.forward(ops, at, normed("mlp", x))
        return ops.add(normed("experts_post", routed), normed("dense_post", dense), 1.0)


@dataclass(frozen=True)
class LayerInput:
    """Each layer has an embedding of the token of its own, which the stream gates."""

    width: int
    activation: Activation

    def modules(self, at: Place) -> tuple[Linear, Linear]:
        return (
            Linear(at.name("input_gate"), (self.width, at.width)),
            Linear(at.name("input_output"), (at.width, self.width)),
        )

    def forward(self, ops: Ops[T], at: Place, x: T, given: T) -> T:
        gate, output = self.modules(at)
        return ops.linear(ops.gate(given, ops.linear(x, [gate]), self.activation), [output])
