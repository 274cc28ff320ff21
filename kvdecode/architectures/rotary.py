"""Rotary frequencies, rounded to float32 at each step as transformers rounds them."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvdecode.architectures.config import Config

Frequencies = NDArray[np.float32]


def inverse_frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    """Read `rope_parameters` (transformers 5), or `rope_scaling` and `rope_theta` (4)."""
    section = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, dict) for value in section.values()):
        config.unsupported("rope_parameters", "Use a model with one setting for all layers.")
    rope = Config({**config.values, "rope_type": section.get("type"), **section}, config.where)
    rope.require("partial_rotary_factor", 1)
    rope.require("rope_interleaved", False)
    scale = rope.choice("rope_type", _SCALINGS, "default")

    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    # The power is taken in float64 because float32 `pow` differs between processors.
    base = float(np.float32(rope.number("rope_theta", 10_000)))
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)
    return tuple(scale(rope, np.reciprocal(periods)).tolist())


def _linear(rope: Config, frequencies: Frequencies) -> Frequencies:
    return frequencies / np.float32(rope.number("factor"))


def _llama3(rope: Config, frequencies: Frequencies) -> Frequencies:
    """Slow the waves that turn few times in the original context, keep the fast, blend the rest."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.invalid("high_freq_factor", "greater than low_freq_factor")
    context = rope.count("original_max_position_embeddings", rope.get("max_position_embeddings"))
    turns = context / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    blended = (1 - kept) * frequencies / rope.number("factor") + kept * frequencies
    return np.asarray(blended, np.float32)


_SCALINGS: dict[str, Callable[[Config, Frequencies], Frequencies]] = {
    "default": lambda _rope, frequencies: frequencies,
    "linear": _linear,
    "llama3": _llama3,
}
