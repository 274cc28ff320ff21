"""How to call a foreign export: what each input means, and how its caches grow."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Axis: TypeAlias = int | Literal["batch", "new", "total"]
"""A fixed size, or: the sequences in a run, the tokens fed, the columns that attention sees."""

Role: TypeAlias = Literal[
    "ids",
    "hidden",  # float rows in place of ids; the last axis is their width
    "positions",
    "mask",
    "has_past",  # 1 unless the run starts a sequence
    "past_length",
    "new_length",  # without padding
    "total_length",
    "first_result",  # the index, among the tokens fed, of the first whose output is needed
    "capacity",  # the columns of the past
    "zeros",
]

Layout: TypeAlias = Literal["shared", "growing", "rolling", "scattered", "none"]
"""How the present relates to the past.

shared     one max-length buffer is both, with a sequence's tokens from column 0
growing    the present is the past and then the new tokens; batches are padded on the left
rolling    both have `window` columns, padded on the left; a run drops `new_length` columns
scattered  both have `window` columns, with the tokens from column 0
none       there is no cache
"""

_RUNNERS = {
    "shared": "shared",
    "growing": "alternating",
    "rolling": "static",
    "scattered": "static",
    "none": "recompute",
}


@dataclass(frozen=True, kw_only=True)
class Input:
    name: str
    role: Role
    dtype: str
    """A numpy name, such as "int64", "bool" or "bfloat16"."""
    axes: tuple[Axis, ...]
    offset: int = 0
    """Added to positions and lengths."""
    visible: float = 1
    blocked: float = 0
    """What a mask holds where a token may and may not look. With a "new" axis it is causal."""
    sliding_window: int = 0
    """If not 0, a causal mask lets a token see only this many, itself included."""


@dataclass(frozen=True, kw_only=True)
class Cache:
    past: str
    present: str
    dtype: str
    shape: tuple[int, ...]
    """For one sequence and one token. The batch axis may have the heads folded into it."""
    batch_axis: int | None
    time_axis: int


@dataclass(frozen=True, kw_only=True)
class Call:
    """One graph's inputs, other than its caches, and its output."""

    inputs: tuple[Input, ...]
    output: str
    """Logits or hidden states. Its last axis has `Signature.width` values."""
    time_first: bool = False
    """The output's time axis comes before its batch axis."""
    last_only: bool = False
    """The output has a row for the last token only."""
    fixed_tokens: int = 0
    """If not 0, the "new" axis always has this size, and fewer tokens are padded on the right."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    layout: Layout
    caches: tuple[Cache, ...]
    call: Call
    start: Call | None = None
    """For a two-file decoder: the graph that starts a sequence. It has presents but no pasts."""
    width: int
    max_length: int
    why_limited: str = ""
    """If the model has more positions than `max_length`: why they cannot be used, and the cure."""
    short_length: int | None = None
    """With LongRoPE: a longer sequence has this added to its positions."""
    window: int = 0
    """The fixed number of columns in the past, for "rolling" and "scattered"."""
    least_past: int = 0
    """Masked columns that a "growing" past starts with, if the graph can't take an empty one."""
    starts_with_many: bool = True
    """A run that starts a sequence may feed several tokens."""
    continues_with_many: bool = False
    """A run over a past may feed several tokens."""
    batches: bool = False
    """One token each for sequences of different lengths, in one run, gives the right logits."""
    shares_scales: bool = False
    """The tokens of a run are quantised together, so each changes the others' results."""
    caps_scores: bool = False
    """Its fused attention has a `softcap`."""

    @property
    def runner(self) -> str:
        return _RUNNERS[self.layout]

    @property
    def hidden_size(self) -> int | None:
        """The width of the rows that the graph takes, if it takes no ids."""
        sizes = [given.axes[-1] for given in self.call.inputs if given.role == "hidden"]
        return int(sizes[0]) if sizes else None
