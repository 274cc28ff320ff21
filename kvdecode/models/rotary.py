"""Rotary frequencies, rounded to float32 at each step as transformers rounds them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.models.config import Config

Floats = NDArray[np.floating[Any]]

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """Dimension i of a head turns with dimension `pairs` + i, and any after those stay still.

    With LongRoPE, a long sequence turns otherwise at every position. A graph cannot tell from a
    chunk how long its sequence is, so the engine adds the short length to a long one's ids.
    """

    frequencies: tuple[float, ...]
    """Each is exact in float32."""
    scale: float = 1.0
    """Multiplies the cosines and sines."""
    long: tuple[int, tuple[float, ...]] | None = None
    """The greatest length that is short, and the frequencies beyond it."""

    @property
    def pairs(self) -> int:
        return len(self.frequencies)

    def tables(self) -> dict[int, tuple[float, ...]]:
        """Frequencies, by the position id that stands for their position 0."""
        return {0: self.frequencies} | dict([self.long] if self.long else [])

    def at_length(self, tokens: int) -> tuple[float, ...]:
        return self.long[1] if self.long and tokens > self.long[0] else self.frequencies


@dataclass(frozen=True)
class _Waves:
    """Before any scaling: the positions in which each pair of dimensions turns by one radian."""

    base: float
    dimensions: int

    @property
    def periods(self) -> Floats:
        exponents = np.arange(0, self.dimensions, 2, dtype=np.float32) / np.float32(self.dimensions)
        # The power is taken in float64 because float32 `pow` differs between processors.
        return np.asarray(float(np.float32(self.base)) ** exponents.astype(np.float64), np.float32)

    def pair_that_turns(self, times: float, context: int) -> float:
        """The index, with its fraction, of the pair that turns so many times in a context."""
        return self.dimensions / 2 * math.log(context / (2 * math.pi * times), self.base)


def rope_section(config: Config) -> dict[str, Any]:
    """`rope_scaling` in transformers 4, and `rope_parameters` in 5."""
    return config.section("rope_scaling") or config.section("rope_parameters")


def read_rotary(config: Config, head_size: int, *, partial: bool) -> Rotary:
    """`mrope_section` is passed over: its three positions are one and the same for text."""
    rope = _settings(config)
    if rope.get("rope_type") == "proportional":
        return _proportional(rope, head_size)
    if not partial:
        rope.require("partial_rotary_factor", 1)
    rope.require("rope_interleaved", False)
    scaling = rope.choice("rope_type", _SCALINGS, "default")

    dimensions = int(head_size * rope.number("partial_rotary_factor", 1))
    if not 0 < dimensions <= head_size:
        rope.invalid("partial_rotary_factor", f"from 1/{head_size} to 1")
    if dimensions == head_size and head_size % 2:
        config.invalid("head_dim", f"even for rotary positions, not {head_size}")
    if (base := rope.number("rope_theta", 10_000)) <= 1:
        rope.invalid("rope_theta", "greater than 1")
    return scaling(rope, _Waves(base, dimensions))


def _settings(config: Config) -> Config:
    """The section's keys override the config's, except for the original context."""
    section = rope_section(config)
    if any(isinstance(value, dict) for value in section.values()):
        config.unsupported("rope_parameters", "Use a model with one setting for all layers.")
    original = config.get(_ORIGINAL, section.get(_ORIGINAL, config.get("max_position_embeddings")))
    values = {**config.values, "rope_type": section.get("type"), **section, _ORIGINAL: original}
    return Config(values, config.where)


def _proportional(rope: Config, head_size: int) -> Rotary:
    """The frequencies of a whole head, of which only the fastest share turns."""
    if head_size % 2 or (base := rope.number("rope_theta", 10_000)) <= 1:
        rope.invalid("rope_theta", "greater than 1, with an even head_dim")
    frequencies = 1 / _Waves(base, head_size).periods / rope.number("factor", 1)
    frequencies[int(rope.number("partial_rotary_factor", 1) * head_size // 2) :] = 0
    return Rotary(_exact(frequencies))


def _linear(rope: Config, waves: _Waves) -> Rotary:
    return Rotary(_exact(1 / waves.periods / rope.number("factor")))


def _llama3(rope: Config, waves: _Waves) -> Rotary:
    """Slow the waves that turn few times in the original context, keep the fast, blend the rest."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.invalid("high_freq_factor", "greater than low_freq_factor")
    frequencies = 1 / waves.periods
    turns = rope.count(_ORIGINAL) / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rotary(_exact((1 - kept) * frequencies / rope.number("factor") + kept * frequencies))


def _yarn(rope: Config, waves: _Waves) -> Rotary:
    """Like Llama 3's, but blended by a wave's index, and with sharper attention."""
    context, factor, periods = rope.count(_ORIGINAL), _stretch(rope), waves.periods
    first = waves.pair_that_turns(rope.number("beta_fast", 32), context)
    last = waves.pair_that_turns(rope.number("beta_slow", 1), context)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, waves.dimensions - 1)
    pairs = np.arange(len(periods), dtype=np.float32)
    kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return Rotary(_exact(frequencies), rope.number("attention_factor", scale))


def _longrope(rope: Config, waves: _Waves) -> Rotary:
    """A factor for each wave: one set up to the original context, and another beyond."""
    context, periods = rope.count(_ORIGINAL), waves.periods
    if context < 2:
        rope.invalid(_ORIGINAL, "at least 2")
    short, long = (
        _exact(1 / (np.array(rope.numbers(key, len(periods)), np.float32) * periods))
        for key in ("short_factor", "long_factor")
    )
    scale = math.sqrt(1 + math.log(max(_stretch(rope), 1), context))
    switches = rope.count("max_position_embeddings") > context
    return Rotary(
        short, rope.number("attention_factor", scale), (context, long) if switches else None
    )


def _stretch(rope: Config) -> float:
    return rope.number("factor", rope.count("max_position_embeddings") / rope.count(_ORIGINAL))


def _exact(frequencies: Floats) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


_SCALINGS: dict[str, Callable[[Config, _Waves], Rotary]] = {
    "default": lambda _rope, waves: Rotary(_exact(1 / waves.periods)),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
