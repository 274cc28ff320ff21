"""Round floats to a storage format."""

from collections.abc import Sequence

import numpy as np

from kvdecode.weights.formats import BLOCK, FP16, INT4, INT8, Format
from kvdecode.weights.rows import Array, Rows, all_finite, padded

RANGES = {INT8: (-127, 127), INT4: (-8, 7)}
_PEAK_LEVELS = (-8, -7, -7.5, -8.5, -9)


def convert(values: Array, format: Format, gains: Array | None = None) -> Rows:
    """Convert finite [rows, inputs]. Raises OverflowError if the format cannot hold them.

    `gains` are the inputs' relative sizes, if known. int4 is most exact where they are largest.
    """
    if not format.is_integer:
        return Rows(format, _narrowed(values, format))

    low, high = RANGES[format]
    values = values.astype(np.float32)
    if format == INT4:
        scales = fitted_scales(values, _costs(gains, values.shape[1]), _PEAK_LEVELS)
    else:
        scales = _scales(abs(_peaks(_planes(values))), high)
    blocks = padded(values, 1, BLOCK).reshape(len(values), -1, BLOCK)
    blocks /= np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
    np.clip(np.rint(blocks, out=blocks), low, high, out=blocks)
    levels = blocks.astype(np.int8).reshape(len(values), -1)
    return Rows(format, levels[:, : values.shape[1]], scales)


def fitted_scales(values: Array, costs: Array, peak_levels: Sequence[float]) -> Array:
    """int4 scales for float32 [rows, inputs], where an input's squared error counts `costs` times.

    Each of `peak_levels` is tried as the level of a block's largest magnitude. Only one end of the
    range reaches 8, so scales have a sign.
    """
    low, high = RANGES[INT4]
    planes, weights = _planes(values), _planes(costs[None])
    peaks = _peaks(planes)
    planes /= np.where(peaks == 0, 1, peaks)
    levels, weighted = np.empty_like(planes), np.empty_like(planes)
    best, most_saved = np.zeros_like(peaks), np.zeros_like(peaks)
    for peak_level in peak_levels:
        np.rint(np.multiply(planes, peak_level, out=levels), out=levels).clip(low, high, out=levels)
        # The best scale for these levels is a least-squares fit.
        np.multiply(levels, weights, out=weighted)
        size = np.multiply(weighted, levels, out=levels).sum(axis=0)
        match = np.multiply(weighted, planes, out=levels).sum(axis=0)
        scale = match / np.where(size == 0, 1, size)
        saved = match * scale
        best, most_saved = np.where(saved > most_saved, scale, best), np.maximum(saved, most_saved)
    with np.errstate(over="ignore"):
        ends = best * peaks * -low
    scales = _scales(abs(ends), -low)
    return np.where(ends < 0, -scales, scales)


def _costs(gains: Array | None, inputs: int) -> Array:
    """No input is taken to be worthless: a bias may follow its gain."""
    if gains is None or not gains.any():
        return np.ones(inputs, np.float32)
    costs: Array = np.square(gains / abs(gains).max())
    costs += 0.01 * costs.mean()
    return costs


def _planes(values: Array) -> Array:
    """A copy as [32, rows, blocks]. Reducing across planes is much faster than along a block."""
    return padded(values, 1, BLOCK).reshape(len(values), -1, BLOCK).transpose(2, 0, 1).copy()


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
