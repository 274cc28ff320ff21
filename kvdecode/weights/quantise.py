"""Round floats to a storage format."""

from collections.abc import Sequence

import numpy as np

from kvdecode.weights.formats import BLOCK, FP16, INT4, INT6, INT8, INT16, ROTATED_INT8, Format
from kvdecode.weights.rotation import rotate
from kvdecode.weights.rows import Array, Rows, all_finite, padded

RANGES = {INT8: (-127, 127), ROTATED_INT8: (-127, 127), INT6: (-32, 31), INT4: (-8, 7)}
_PEAK_LEVELS = {INT4: (-8, -7, -7.5, -8.5, -9), INT6: (-32, -31, -30, -33, 31)}

# These keep the CPU's integer sums from overflowing. csrc/kernels/prepared.h says how.
LONGEST_OCTET = 198
_RUN, _LONGEST_RUN = 256, 46_300


def convert(
    values: Array, format: Format, gains: Array | None = None, *, searches: bool = True
) -> Rows:
    """Convert finite [rows, inputs]. Raises OverflowError if the format cannot hold them.

    `gains` are the inputs' relative sizes, if known. int4 is most exact where they are largest.
    Unless it `searches`, one scale is tried for a block.
    """
    if not format.is_integer:
        return Rows(format, _narrowed(values, format))
    if format == INT16:
        return _words(values.astype(np.float32))

    low, high = RANGES[format]
    with np.errstate(over="ignore", invalid="ignore"):
        planes = rotate(values) if format.rotated else _planes(values)
        if format in _PEAK_LEVELS:
            costs = None if gains is None else _planes(_costs(gains)[None])
            scales = _fitted(planes, costs, _PEAK_LEVELS[format][: None if searches else 1], format)
        elif format.rotated:  # Rounding can add 1.42 to a length, and a scale be 0.4% small.
            longest = octet_lengths(planes) * np.float32(high / (LONGEST_OCTET - 2.3))
            scales = _scales(np.maximum(abs(_peaks(planes)), longest), high)
        else:
            scales = _scales(abs(_peaks(planes)), high)
    planes /= np.where(scales == 0, 1, scales).astype(np.float32)
    levels = np.rint(planes, out=planes).clip(low, high, out=planes).astype(np.int8)
    return Rows(
        format, levels.transpose(1, 2, 0).reshape(len(values), -1)[:, : values.shape[1]], scales
    )


def octet_lengths(planes: Array) -> Array:
    """For each rotated block, the longest vector of inputs 16i + 2j and 16i + 2j + 1, for any j."""
    squares = np.square(planes, dtype=np.float32).reshape(4, 8, 2, *planes.shape[1:])
    lengths: Array = np.sqrt(squares.sum(axis=0).sum(axis=1).max(axis=0))
    return lengths


def fitted_scales(values: Array, costs: Array, peak_levels: Sequence[float]) -> Array:
    """int4 scales for [rows, inputs], where an input's squared error counts `costs` times."""
    return _fitted(_planes(values), _planes(costs[None]), peak_levels, INT4)


def _fitted(
    planes: Array, costs: Array | None, peak_levels: Sequence[float], format: Format
) -> Array:
    """Each of `peak_levels` is tried as the level of a block's largest magnitude.

    The range reaches further below zero than above, so scales have a sign.
    """
    low, high = RANGES[format]
    peaks = _peaks(planes)
    planes = planes / np.where(peaks == 0, 1, peaks)
    levels, scratch = np.empty_like(planes), np.empty_like(planes)
    best, most_saved = np.zeros_like(peaks), np.zeros_like(peaks)
    for peak_level in peak_levels:
        np.rint(np.multiply(planes, peak_level, out=levels), out=levels).clip(low, high, out=levels)
        # The best scale for these levels is a least-squares fit.
        weighted = levels if costs is None else np.multiply(levels, costs, out=scratch)
        size = np.einsum("irb,irb->rb", weighted, levels)
        match = np.einsum("irb,irb->rb", weighted, planes)
        scale = match / np.where(size == 0, 1, size)
        saved = match * scale
        best, most_saved = np.where(saved > most_saved, scale, best), np.maximum(saved, most_saved)
    with np.errstate(over="ignore"):
        ends = best * peaks * -low
    scales = _scales(abs(ends), -low)
    return np.where(ends < 0, -scales, scales)


def _words(values: Array) -> Rows:
    """Each row is scaled up until its largest value or its longest run reaches its limit."""
    peaks = np.maximum(values.max(axis=1), -values.min(axis=1))[:, None]
    values /= np.where(peaks == 0, 1, peaks)
    runs = np.add.reduceat(np.square(values), range(0, values.shape[1], _RUN), axis=1)
    steps = np.maximum(np.sqrt(runs.max(axis=1, keepdims=True)) / _LONGEST_RUN, 1 / 32_766)
    values /= steps
    return Rows(INT16, np.rint(values, out=values).astype(np.int16), peaks * steps)


def _costs(gains: Array) -> Array:
    """No input is taken to be worthless: a bias may follow its gain."""
    if not gains.any():
        return np.ones(len(gains), np.float32)
    costs: Array = np.square(gains / abs(gains).max())
    costs += 0.01 * costs.mean()
    return costs


def _planes(values: Array) -> Array:
    """As float32 [32, rows, blocks]. Reducing across planes is much faster than along a block."""
    return (
        padded(values, 1, BLOCK)
        .reshape(len(values), -1, BLOCK)
        .transpose(2, 0, 1)
        .astype(np.float32, order="C")
    )


def _peaks(planes: Array) -> Array:
    """Each block's value of the largest magnitude."""
    most, least = planes.max(axis=0), planes.min(axis=0)
    peaks: Array = np.where(most > -least, most, least)
    return peaks


def _scales(peaks: Array, steps: int) -> Array:
    """Tiny scales are coarse in float16: take the next one up where the nearest would clip."""
    scales = _narrowed(peaks / np.float32(steps), FP16)
    clipping = scales.astype(np.float32) * (steps + 0.5) < peaks
    scales[clipping] = np.nextafter(scales[clipping], np.float16(np.inf))
    return scales


def _narrowed(values: Array, format: Format) -> Array:
    if values.dtype == format.dtype:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(np.float32, copy=False).astype(format.dtype, copy=False)
    if not all_finite(result):
        raise OverflowError
    return result
