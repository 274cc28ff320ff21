"""Hadamard's rotation of each 64 inputs, which csrc/kernels/simd/rounding.h applies to the rows.

It spreads an outlier over its block, so that weights and inputs both lose less when rounded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.weights.formats import ROTATED_BLOCK

_SIGNS = np.array([(-1) ** (i & i >> 3).bit_count() / 8 for i in range(ROTATED_BLOCK)], np.float32)


def rotate(values: NDArray[Any]) -> NDArray[np.float32]:
    """Of [rows, whole blocks], as [64, rows, blocks]: the sums then run over long planes."""
    planes = values.reshape(len(values), -1, ROTATED_BLOCK).transpose(2, 0, 1)
    return _hadamard(np.multiply(planes, _SIGNS[:, None, None], dtype=np.float32, order="C"))


def unrotate(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """From and to [rows, whole blocks]."""
    planes = _hadamard(values.reshape(-1, ROTATED_BLOCK).T.copy())
    return np.multiply(planes.T, _SIGNS, order="C").reshape(values.shape)


def _hadamard(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Sums and differences in a fixed order, where a matrix product's would depend on the BLAS."""
    other = np.empty_like(planes)
    for stage in range(ROTATED_BLOCK.bit_length() - 1):
        given, made = planes.reshape(1 << stage, 2, -1), other.reshape(1 << stage, 2, -1)
        np.add(given[:, 0], given[:, 1], out=made[:, 0])
        np.subtract(given[:, 0], given[:, 1], out=made[:, 1])
        planes, other = other, planes
    return planes
