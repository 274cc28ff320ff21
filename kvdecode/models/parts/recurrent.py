"""Mixers whose state has one size, however long the sequence."""

from dataclasses import dataclass

from kvdecode.models.modules import Linear, Module, Norm, Place, Slot, Taps
from kvdecode.models.ops import Activation, Ops, T
from kvdecode.models.parts.part import Part


@dataclass(frozen=True, kw_only=True)
class ShortConv(Part):
    """A convolution over the last few tokens, with a gate before it and one after."""

    taps: int
    bias: bool

    def inward(self, at: Place) -> list[Linear]:
        names = "conv_gate", "output_gate", "conv_input"
        return [Linear(at.name(name), (at.width, at.width), self.bias) for name in names]

    def modules(self, at: Place) -> list[Module]:
        return [*self.inward(at), self._taps(at), self._output(at)]

    def states(self, at: Place) -> list[Slot]:
        return [self._taps(at).state]

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        before, after, x = ops.split(ops.linear(x, self.inward(at)), [at.width] * 3)
        mixed = ops.convolve(ops.gate(x, before, None), self._taps(at), None)
        return ops.linear(ops.gate(mixed, after, None), [self._output(at)])

    def _taps(self, at: Place) -> Taps:
        return at.taps(at.width, self.taps, self.bias)

    def _output(self, at: Place) -> Linear:
        return Linear(at.name("conv_output"), (at.width, at.width), self.bias)


@dataclass(frozen=True, kw_only=True)
class Recurrence(Part):
    """Each head keeps a matrix S, of `key_size` by `value_size`. For each token, in order:

        step = softplus(decay + decay_bias)
        S = exp(-exp(decay_log) * step) * S
        S = S + outer(key, update)
        result = query @ S

    Each key head serves an equal share of the heads. The subclasses say what the update is.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    activation: Activation
    """Of the convolution that the queries, keys and values first go through."""
    conv_bias: bool = False
    bias: bool = False

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    def states(self, at: Place) -> list[Slot]:
        return [self._taps(at).state, self.matrices(at)]

    def matrices(self, at: Place) -> Slot:
        return Slot(at.name("scan"), (self.heads, self.key_size, self.value_size))

    def decay_bias(self, at: Place) -> Module:
        return Module(at.name("decay_bias"), (self.heads,))

    def decay_log(self, at: Place) -> Module:
        return Module(at.name("decay_log"), (self.heads,))

    def skip(self, at: Place) -> Module | None:
        """If it has one, each head adds its value times this to its result."""
        return None

    def _projections(self, at: Place, *names: str) -> list[Linear]:
        widths = {"query": self.key_width, "key": self.key_width}
        shapes = {name: (widths.get(name, self.value_width), at.width) for name in names}
        return [
            Linear(at.name(f"scan_{name}"), shapes[name], self.bias, storage="finer")
            for name in names
        ]

    def _for_each_head(self, at: Place, name: str) -> Linear:
        return Linear(at.name(f"scan_{name}"), (self.heads, at.width), self.bias, storage="floats")

    def _taps(self, at: Place) -> Taps:
        return at.taps(2 * self.key_width + self.value_width, self.taps, self.conv_bias)

    def _gain(self, at: Place, size: int, group: int) -> Norm:
        return Norm(at.name("scan_gain"), (size,), kind="rms", epsilon=at.epsilon, group=group)

    def _output(self, at: Place) -> Linear:
        return Linear(at.name("scan_output"), (at.width, self.value_width), self.bias)


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Recurrence):
    """The gated delta rule: the update is sigmoid(rate) * (value - key @ S).

    Keys and queries are first divided by sqrt(sum of squares + 1e-6), and queries by
    sqrt(key_size) too.
    """

    def inward(self, at: Place) -> list[Linear]:
        return self._projections(at, "query", "key", "value", "gate")

    def modules(self, at: Place) -> list[Module]:
        vectors = self._taps(at), self.decay_bias(at), self.decay_log(at), self._norm(at)
        return [*self.inward(at), *self._rate_and_decay(at), *vectors, self._output(at)]

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        widths = [self.key_width, self.key_width, self.value_width]
        qkv, gate = ops.split(ops.linear(x, self.inward(at)), [sum(widths), self.value_width])
        rate, decay = ops.split(ops.linear(x, self._rate_and_decay(at)), [self.heads] * 2)
        query, key, value = ops.split(ops.convolve(qkv, self._taps(at), self.activation), widths)
        result = ops.norm(ops.scan(query, key, value, decay, rate, self, at), self._norm(at))
        return ops.linear(ops.gate(result, gate, "silu"), [self._output(at)])

    def _rate_and_decay(self, at: Place) -> list[Linear]:
        return [self._for_each_head(at, name) for name in ("rate", "decay")]

    def _norm(self, at: Place) -> Norm:
        return self._gain(at, self.value_size, self.value_size)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrence):
    """The update is step * value. Its papers call the value x, the key B and the query C."""

    def inward(self, at: Place) -> list[Linear]:
        return self._projections(at, "gate", "value", "key", "query")

    def modules(self, at: Place) -> list[Module]:
        vectors = self._taps(at), self.decay_bias(at), self.decay_log(at), self.skip(at)
        decay = self._for_each_head(at, "decay")
        return [*self.inward(at), decay, *vectors, self._norm(at), self._output(at)]

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        widths = [self.value_width, self.key_width, self.key_width]
        gate, vkq = ops.split(ops.linear(x, self.inward(at)), [self.value_width, sum(widths)])
        decay = ops.linear(x, [self._for_each_head(at, "decay")])
        value, key, query = ops.split(ops.convolve(vkq, self._taps(at), self.activation), widths)
        result = ops.gate(ops.scan(query, key, value, decay, None, self, at), gate, "silu")
        return ops.linear(ops.norm(result, self._norm(at)), [self._output(at)])

    def skip(self, at: Place) -> Module:
        return Module(at.name("skip"), (self.heads,))

    def _norm(self, at: Place) -> Norm:
        return self._gain(at, self.value_width, self.value_width // self.key_heads)
