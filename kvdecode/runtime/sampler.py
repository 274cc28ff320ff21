"""One request's way from logits to a token, wherever the logits are."""

from collections.abc import Sequence
from typing import Any

from kvdecode import _core
from kvdecode._core import BanAt, NoRepeat, PhraseBias, Rule

__all__ = ["BanAt", "NoRepeat", "PhraseBias", "Rule", "Sampler"]


class Sampler(_core.NativeSampler):
    """The native sampler, with the settings that a device needs to draw in its place.

    All that changes from token to token stays native, so the CPU pays nothing for this.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        reads_logits: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(prompt, temperature, top_k, top_p, min_p, **others)
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.reads_logits = reads_logits
        """Whether the request needs its logits on the host as well as its token."""
