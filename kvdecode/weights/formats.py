"""How a matrix's values are stored. csrc/kernels/format.h mirrors the record."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Format:
    """A weight is a value on the grid, less its group's zero point, times its group's scale, plus
    its group's minimum.
    """

    grid: Literal["float", "bfloat", "integer", "fp4", "nl4", "fp8"]
    """In fp4 and nl4, a value is a place in `TABLES`. fp4 is MXFP4's, whose scale is 127 plus an
    exponent. fp8 is E4M3, which no kernel takes: it is widened to 16 bits for a device."""
    bits: int
    group: int = 0
    """So many consecutive inputs of one output share a scale. 0 for all, and for floats."""
    scale_bits: int = 0
    """A scale is a float of this width, or with `runs` an int8."""
    zero_point: bool = False
    """Each group has one, as an int8."""
    rotated: bool = False
    """Each group holds its weights as `rotation.rotate` leaves them."""
    passes: int = 1
    """The CPU multiplies up to 8 bits by inputs that are rounded to 8. A second pass multiplies
    what that lost, which makes 15."""

    minimum: bool = False
    """Each group has one, of its scale's type. Integers then count from 0, and have no sign."""
    runs: bool = False
    """The scales of each `RUN` inputs share an fp16 factor, and their minimums another."""
    ordered: bool = False
    """The inputs are in an order of their own, in which those of a group are neighbours."""

    def __str__(self) -> str:
        return {"bfloat": "bf", "integer": "int", "nl4": "int", "fp4": "mxfp"}.get(
            self.grid, "fp"
        ) + str(self.bits)

    @property
    def is_float(self) -> bool:
        """Whether its values are the weights."""
        return self.grid in ("float", "bfloat")

    @property
    def is_integer(self) -> bool:
        """Whether it is multiplied in integers. Twice an fp4 value is one too."""
        return self.grid in ("integer", *TABLES)

    @property
    def offset(self) -> int:
        """What makes a value of fewer than 8 bits a number without a sign."""
        return 0 if self.minimum or self.grid != "integer" else 1 << self.bits - 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of its values in memory, where an integer takes whole bytes."""
        if self.grid == "fp8":
            return dtype_named("float8_e4m3fn")
        return dtype_named(f"{'int' if self.is_integer else self.grid}{max(self.bits, 8)}")

    @property
    def stored_bits(self) -> float:
        """For each weight, with its share of its group's scale, zero point and minimum."""
        in_group = self.scale_bits * (1 + self.minimum) + 8 * self.zero_point
        in_run = 16 * (1 + self.minimum) * self.runs
        return self.bits + in_group / (self.group or math.inf) + in_run / RUN


def dtype_named(name: str) -> np.dtype[Any]:
    if name in ("bfloat16", "float8_e4m3fn"):
        import ml_dtypes  # noqa: F401 (it teaches numpy the name, and can take a second to load)

    return np.dtype(name)


BLOCK = 32
"""The group of kvdecode's plain integers, and the inputs that the CPU's kernels take at a time."""
ROTATED_BLOCK = 64
RUN = 256

FP32, FP16, BF16 = Format("float", 32), Format("float", 16), Format("bfloat", 16)
INT8, INT4 = (Format("integer", bits, BLOCK, scale_bits=16) for bits in (8, 4))
ROTATED_INT8, INT6 = (
    Format("integer", bits, ROTATED_BLOCK, scale_bits=16, rotated=True) for bits in (8, 6)
)
INT16 = Format("integer", 16, scale_bits=32)
"""How 16-bit floats are packed for a CPU that multiplies these faster."""
MXFP4 = Format("fp4", 4, BLOCK, scale_bits=8)
FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_NL4_VALUES = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
TABLES = {"fp4": FP4_VALUES, "nl4": np.array(_NL4_VALUES, np.float32)}
FLOATS = FP32, FP16, BF16
PRECISIONS = {str(format): format for format in (*FLOATS, ROTATED_INT8, INT6, INT4)}
"""The formats that users can ask for, by name."""

ASYMMETRIC_INT4 = Format("integer", 4, BLOCK, 16, zero_point=True)
FP8 = Format("fp8", 8, BLOCK, 32)
Q4_1, Q5_1 = (Format("integer", bits, BLOCK, 16, minimum=True) for bits in (4, 5))
Q5_0 = Format("integer", 5, BLOCK, 16)
Q2_K = Format("integer", 2, BLOCK // 2, 8, minimum=True, runs=True)
Q3_K, Q6_K = (Format("integer", bits, BLOCK // 2, 8, runs=True) for bits in (3, 6))
Q4_K, Q5_K = (Format("integer", bits, BLOCK, 8, minimum=True, runs=True) for bits in (4, 5))
IQ4_NL, IQ4_XS = Format("nl4", 4, BLOCK, 16), Format("nl4", 4, BLOCK, 8, runs=True)
FOREIGN = {
    *(INT4, INT8, MXFP4, ASYMMETRIC_INT4, FP8),
    *(Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS),
    *(
        Format("integer", bits, group, 32, zero_point)
        for bits in (8, 4)
        for group, zero_point in [(BLOCK, False), (BLOCK, True), (BLOCK // 2, True)]
    ),
}
"""Those in which weights that were quantised elsewhere keep their values. Each may be ordered."""

HELD_BITS = {name: format.stored_bits for name, format in PRECISIONS.items()} | {
    "int2": Q2_K.stored_bits,
    "int3": Q3_K.stored_bits,
    "int5": Q5_K.stored_bits,
    "fp8": 16,
}
"""Each precision that a model can have, and about how many bits a weight then takes on the CPU.
A quantised file has that of most of its weights."""
