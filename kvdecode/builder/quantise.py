"""Round floats to a storage format."""

import numpy as np

from kvdecode.builder.matrix import BLOCK, FLOATS, Array, Rows, all_finite, padded

RANGES = {"int8": (-127, 127), "int4": (-8, 7)}


def convert(values: Array, format: str) -> Rows:
    """Convert finite [rows, inputs]. Raises OverflowError if the format cannot hold them."""
    if format in FLOATS:
        return Rows(_narrowed(values, format))

    low, high = RANGES[format]
    blocks = padded(values.astype(np.float32), 1, BLOCK).reshape(len(values), -1, BLOCK)
    # Reducing across whole planes is much faster than along a short last axis.
    planes = np.ascontiguousarray(blocks.transpose(2, 0, 1))
    most, least = planes.max(axis=0), planes.min(axis=0)
    peaks = np.maximum(most, -least)
    scales = _scales(peaks, -low)
    if format == "int4":
        # Only one end of the range reaches 8, so the scale's sign turns the peak towards it.
        scales = np.where(most > -least, -scales, scales)

    blocks /= np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
    np.clip(np.rint(blocks, out=blocks), low, high, out=blocks)
    return Rows(blocks.astype(np.int8).reshape(len(values), -1)[:, : values.shape[1]], scales)


def _scales(peaks: Array, steps: int) -> Array:
    """Tiny scales are coarse in float16: take the next one up where the nearest would clip."""
    scales = _narrowed(peaks / np.float32(steps), "fp16")
    clipping = scales.astype(np.float32) * (steps + 0.5) < peaks
    scales[clipping] = np.nextafter(scales[clipping], np.float16(np.inf))
    return scales


def _narrowed(values: Array, format: str) -> Array:
    if values.dtype == FLOATS[format]:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(np.float32, copy=False).astype(FLOATS[format], copy=False)
    if not all_finite(result):
        raise OverflowError
    return result
