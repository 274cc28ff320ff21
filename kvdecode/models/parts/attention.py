"""Attention over all the tokens so far, or over a window of them."""

from dataclasses import dataclass, replace

from kvdecode.models.modules import Linear, Module, Norm, Paged, Place
from kvdecode.models.ops import Ops, T
from kvdecode.models.parts.part import Part
from kvdecode.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    """Causal, with each KV head serving an equal share of the query heads."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    """An RMS norm with no weight."""
    rotary: Rotary | None = None
    window: int | None = None
    score_cap: float | None = None
    """Scores become cap * tanh(score / cap)."""
    growth: tuple[float, int] | None = None
    """With (rate, period), a query is multiplied by 1 + rate * log(1 + position // period)."""
    has_sinks: bool = False
    """Each head has one more score, a constant, whose value is zero."""
    gated: bool = False
    """The result is multiplied by the sigmoid of another projection of the input."""
    key_is_value: bool = False
    """One projection gives both, before their norms and the rotation."""
    borrows: int | None = None
    """The earlier layer whose keys and values it reads. It then has none of its own."""

    def inward(self, at: Place) -> list[Linear]:
        queries = self.heads * self.head_size, at.width
        keys = self.kv_heads * self.head_size, at.width
        modules = [Linear(at.name("query"), queries, self.qkv_bias)]
        if self.borrows is None:
            modules.append(Linear(at.name("key"), keys, self.qkv_bias, self._useful_key_bias()))
            if not self.key_is_value:
                modules.append(Linear(at.name("value"), keys, self.qkv_bias))
        if self.gated:
            modules.append(Linear(at.name("output_gate"), queries, self.qkv_bias))
        return [replace(module, storage="finer") for module in modules]

    def modules(self, at: Place) -> list[Module | None]:
        return [*self.inward(at), *self.norms(at), self.sinks(at), self._output(at)]

    def states(self, at: Place) -> list[Paged]:
        return [self.cache(at)] if self.borrows is None else []

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        inward = self.inward(at)
        qkv = ops.linear(x, inward)
        if not self.gated:
            return ops.linear(ops.attend(qkv, self, at), [self._output(at)])
        *widths, last = (module.shape[0] for module in inward)
        qkv, gate = ops.split(qkv, [sum(widths), last])
        return ops.linear(ops.gate(ops.attend(qkv, self, at), gate, "sigmoid"), [self._output(at)])

    def cache(self, at: Place) -> Paged:
        """The one that it reads."""
        owner = at.index if self.borrows is None else self.borrows
        return Paged(str(owner), self.kv_heads, self.head_size, self.window)

    def norms(self, at: Place) -> list[Norm]:
        """Of each query's head, and then of each key's."""
        names = ["query_norm", "key_norm"] if self.borrows is None else ["query_norm"]
        return [at.rms_norm(name, self.head_size) for name in names if self.qk_norm]

    def sinks(self, at: Place) -> Module | None:
        return Module(at.name("sinks"), (self.heads,)) if self.has_sinks else None

    def _output(self, at: Place) -> Linear:
        return Linear(at.name("output"), (at.width, self.heads * self.head_size), self.output_bias)

    def _useful_key_bias(self) -> tuple[bool, ...]:
        """The part that does not rotate adds the same to all of a query's scores. Pythia's is 20
        times the rest of the key, and would take most of a narrow cache's precision.
        """
        matters = self.qk_norm or self.score_cap or self.has_sinks or self.key_is_value
        if self.rotary is None or matters:
            return (True,)
        return tuple(i < 2 * self.rotary.pairs for i in range(self.head_size))
