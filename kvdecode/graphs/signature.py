"""How to call a graph, built or probed: what each input means, and what state each layer keeps."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias, TypeVar

from msgspec import Meta

T = TypeVar("T")
Size: TypeAlias = Annotated[int, Meta(ge=0, lt=1 << 31)]
"""Memory is sized by a stored signature before its graph can contradict it."""

Axis: TypeAlias = Size | Literal["batch", "new", "total", "any"]
"""A fixed size, or: the sequences in a run, the tokens fed, the columns that attention sees."""

Role: TypeAlias = Literal[
    "ids",
    "hidden",  # float rows in place of ids; the last axis is their width
    "positions",
    "mask",
    "new_mask",  # 1 for each token fed, and 0 for padding
    "has_past",  # 1 unless the run starts a sequence
    "past_length",
    "new_length",  # without padding
    "total_length",
    "first_result",  # the index, among the tokens fed, of the first whose output is needed
    "capacity",  # the columns of the past
    "zeros",
    "adapters",  # the number of each token's adapter, from 1 up, or 0 for none
    # The paged layout packs its sequences end to end, and has these too:
    "row_starts",  # where each sequence's tokens start, and where the last one's end
    "page_table",
    "window_table",  # the same for caches that have a window, whose pages may be fewer
    "slot_reads",  # the slot that each sequence starts from, or -1 for zeros
    "slot_writes",  # for each token, the slot that gets the state after it, or -1
    "result_rows",  # the tokens whose output is needed
    "result_adapters",  # their adapters
    "bounds",  # the most tokens that a sequence feeds, and that it holds
]

Layout: TypeAlias = Literal["paged", "shared", "growing", "rolling", "scattered", "none"]
"""How the present relates to the past.

paged      one buffer of pages is both, and a table says which belong to each sequence
shared     one max-length buffer is both, with a sequence's tokens from column 0
growing    the present is the past and then the new tokens; batches are padded on the left
rolling    both have `window` columns, padded on the left; a run drops `new_length` columns
scattered  both have `window` columns, with the tokens from column 0
none       there is no cache
"""

_RUNNERS = {
    "paged": "paged",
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
    """State that grows with its sequence."""

    past: str
    present: str
    dtype: str
    shape: tuple[Size, ...]
    """For one sequence and one token. The batch axis may have the heads folded into it."""
    batch_axis: int | None
    time_axis: int
    window: int | None = None
    """If it is known that only so many of the latest tokens are read."""
    key_gains: tuple[float, ...] = ()
    """What the CPU multiplies each head's keys by, before it rounds them to int8."""

    def page_shape(self, tokens: T) -> tuple[int | T, ...]:
        """In the paged layout. Where keys and values share a cache, it is laid out for the CPU's
        kernels, as csrc/kernels/attention.h describes.
        """
        if len(self.shape) < 4:
            return tokens, *self.shape[1:]
        *_, heads, size = self.shape
        scale_cells = {"int8": 4, "int16": 2}.get(self.dtype, 0)
        return heads, 2, 32 * (size + -size % 16 + scale_cells)


@dataclass(frozen=True, kw_only=True)
class FixedState:
    """State that never grows and cannot be rewound, such as a recurrent layer's. It starts as
    zeros. In the paged layout one buffer of slots is both past and present.
    """

    past: str
    present: str
    dtype: str
    shape: tuple[Size, ...]
    """For one sequence."""
    batch_axis: int | None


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
    states: tuple[FixedState, ...] = ()
    call: Call
    start: Call | None = None
    """For a two-file decoder: the graph that starts a sequence. It has presents but no pasts."""
    width: Size
    max_length: Size
    why_limited: str = ""
    """If the model has more positions than `max_length`: why they cannot be used, and the cure."""
    switch: Size | None = None
    """A longer sequence has other results at every position, as with LongRoPE. The graph is told
    so by having this added to its positions."""
    window: int = 0
    """The fixed number of columns in the past, for "rolling" and "scattered"."""
    least_past: int = 0
    """Masked columns that a "growing" past starts with, if the graph can't take an empty one."""
    starts_with_many: bool = True
    """A run that starts a sequence may feed several tokens."""
    continues_with_many: bool = False
    """A run over a past may feed several tokens."""
    longest_run: int = 0
    """If not 0, a run that feeds more tokens may be wrong."""
    batches: bool = False
    """One token each for sequences of different lengths, in one run, gives the right logits."""
    shares_scales: bool = False
    """The tokens of a run are quantised together, so each changes the others' results."""
    caps_scores: bool = False
    """Its fused attention has a `softcap`."""
    adapters: tuple[str, ...] = ()
    """The digest of each that a row can have."""

    @property
    def runner(self) -> str:
        return _RUNNERS[self.layout]

    def position_offset(self, length: int) -> int:
        return self.switch if self.switch and length > self.switch else 0

    def ceiling(self, length: int) -> int:
        """How far a sequence of this length can grow and keep its state."""
        return (
            min(self.switch, self.max_length)
            if self.switch and length <= self.switch
            else self.max_length
        )

    @property
    def hidden_size(self) -> int | None:
        """The width of the rows that the graph takes, if it takes no ids."""
        sizes = [given.axes[-1] for given in self.call.inputs if given.role == "hidden"]
        return int(sizes[0]) if sizes else None


PAGED_INPUTS: tuple[Input, ...] = (
    Input(name="input_ids", role="ids", dtype="int32", axes=("new",)),
    Input(name="position_ids", role="positions", dtype="int32", axes=("new",)),
    Input(name="cumulative_lengths", role="row_starts", dtype="int32", axes=("any",)),
    Input(name="past_lengths", role="past_length", dtype="int32", axes=("batch",)),
    Input(name="page_table", role="page_table", dtype="int32", axes=("batch", "any")),
    Input(name="logit_rows", role="result_rows", dtype="int32", axes=("any",)),
)
