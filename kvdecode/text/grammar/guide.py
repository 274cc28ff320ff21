"""One request's place in its grammar."""

from collections.abc import Collection
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask: TypeAlias = NDArray[np.uint8]
"""A bit for each token, lowest first."""


def mask_of(tokens: Collection[int], vocab_size: int) -> Mask:
    mask = np.zeros(vocab_size // 8 + 1, np.uint8)
    for token in tokens:
        if token < vocab_size:
            mask[token // 8] |= 1 << token % 8
    return mask


def allows(mask: Mask | None, token: int) -> bool:
    return mask is not None and bool(mask[token // 8] >> token % 8 & 1)


class Guide:
    """Says which tokens may come next. Nothing here raises: a failure shows in `fault`."""

    def __init__(
        self,
        matcher: "LLMatcher",
        vocab_size: int,
        stop_ids: Collection[int],
        lead: tuple[int, ...] = (),
    ) -> None:
        """The tokens of `lead` come before the text that is matched."""
        self._lead = lead
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self.mask: Mask | None = None
        """None once the text is complete, or on a fault."""
        self.fault: str | None = None
        self._look_ahead()

    @property
    def is_complete(self) -> bool:
        return self.mask is None

    def copy(self, stop_ids: Collection[int] | None = None, lead: tuple[int, ...] = ()) -> "Guide":
        """An independent guide at the same place. `stop_ids` may come wherever the text can end."""
        ids = self._stop_ids if stop_ids is None else stop_ids
        return Guide(self._matcher.deep_copy(), self._vocab_size, ids, lead + self._lead)

    def accept(self, token: int) -> None:
        if self._lead:
            self._lead = self._lead[1:]
            self._look_ahead()
        elif self.mask is not None and token not in self._stop_ids:
            self._matcher.consume_token(token)
            self._look_ahead()
        else:
            self.mask = None

    def _look_ahead(self) -> None:
        matcher, size = self._matcher, self._vocab_size
        if self._lead:
            self.mask = mask_of(self._lead[:1], size)
            return
        # Asked first: a matcher that finds no token to go on with has failed, and forgets this.
        may_end = matcher.is_accepting()
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, size // 8 + 1).copy()
        mask[-1] &= (1 << size % 8) - 1
        self.mask = None
        if matcher.is_error() and not matcher.get_error().startswith("NoExtension"):
            self.fault = matcher.get_error().replace("<non-verbose/>", "").strip()
        elif np.count_nonzero(mask):
            for token in self._stop_ids if may_end else ():
                mask[token // 8] |= 1 << token % 8
            self.mask = mask
        elif not may_end:
            self.fault = "no token of this model can continue the text"
