"""How a matrix's values are stored. csrc/kernels/format.h mirrors the record."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Format:
    """A weight is a value on the grid, less its group's zero point, times its group's scale."""

    grid: Literal["float", "bfloat", "integer", "fp4"]
    """fp4 is MXFP4's: a value is a place in `FP4_VALUES`, and a scale is 127 plus an exponent."""
    bits: int
    group: int = 0
    """So many consecutive inputs of one output share a scale. 0 for all, and for floats."""
    scale_bits: int = 0
    """A scale is a float of this width."""
    zero_point: bool = False
    """Each group has one, as an int8."""
    rotated: bool = False
    """Each group holds its weights as `rotation.rotate` leaves them."""
    passes: int = 1
    """The CPU multiplies up to 8 bits by inputs that are rounded to 8. A second pass multiplies
    what that lost, which makes 15."""

    def __str__(self) -> str:
        return {"float": "fp", "bfloat": "bf", "integer": "int", "fp4": "mxfp"}[self.grid] + str(
            self.bits
        )

    @property
    def is_integer(self) -> bool:
        """Whether it is multiplied in integers. Twice an fp4 value is one too."""
        return self.grid in ("integer", "fp4")

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of its values in memory, where an integer takes whole bytes."""
        return dtype_named(f"{'int' if self.is_integer else self.grid}{max(self.bits, 8)}")

    @property
    def stored_bits(self) -> float:
        """For each weight, with its share of its group's scale and zero point."""
        return self.bits + (self.scale_bits + 8 * self.zero_point) / (self.group or math.inf)


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (it teaches numpy the name, and can take a second to load)

    return np.dtype(name)


BLOCK = 32
"""The group of kvdecode's plain integers, and the inputs that the CPU's kernels take at a time."""
ROTATED_BLOCK = 64

FP32, FP16, BF16 = Format("float", 32), Format("float", 16), Format("bfloat", 16)
INT8, INT4 = (Format("integer", bits, BLOCK, scale_bits=16) for bits in (8, 4))
ROTATED_INT8, INT6 = (
    Format("integer", bits, ROTATED_BLOCK, scale_bits=16, rotated=True) for bits in (8, 6)
)
INT16 = Format("integer", 16, scale_bits=32)
"""How 16-bit floats are packed for a CPU that multiplies these faster."""
MXFP4 = Format("fp4", 4, BLOCK, scale_bits=8)
FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
FLOATS = FP32, FP16, BF16
PRECISIONS = {str(format): format for format in (*FLOATS, ROTATED_INT8, INT6, INT4)}
"""The formats that users can ask for, by name."""
