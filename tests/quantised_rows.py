"""Random matrices in the formats that other quantisers write."""

import numpy as np

from kvdecode.weights.formats import RUN
from kvdecode.weights.rows import Rows


def random_rows(format, shape, size=1.0, seed=0):
    """Weights of about this size, with every level. The order depends only on the shape."""
    rng, levels = np.random.default_rng(seed), 2**format.bits
    groups, runs = ((shape[0], -(-shape[1] // each)) for each in (format.group, RUN))
    step = size / {"nl4": 64, "fp8": 100}.get(format.grid, levels / 2)

    def integers(shape, count, offset):
        return (rng.integers(count, size=shape) - offset).astype(np.int8)

    def numbers(name, size):
        if format.runs:
            factors = (rng.standard_normal(runs) * size / 64).astype(np.float16)
            return {name: integers(groups, 256, 128), f"run_{name}": factors}
        return {name: (rng.standard_normal(groups) * size).astype(f"float{format.scale_bits}")}

    if format.grid == "fp4":
        fields = {
            "scales": np.uint8(125 + np.log2(size)) + rng.integers(3, size=groups, dtype="u1")
        }
    else:
        fields = numbers("scales", step) | (numbers("minimums", size) if format.minimum else {})
    if format.zero_point:
        fields["zeros"] = integers(groups, levels, format.offset)
    if format.ordered:
        fields["order"] = np.random.default_rng(shape[1]).permutation(shape[1]).astype(np.int32)
    if format.grid == "fp8":
        return Rows(
            format,
            (100 * rng.standard_normal(shape)).clip(-448, 448).astype(format.dtype),
            **fields,
        )
    return Rows(format, integers(shape, levels, format.offset), **fields)
