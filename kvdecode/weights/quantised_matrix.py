"""A matrix in GPTQ, AWQ, compressed-tensors or FP8, read as rows that keep its values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.models.quantisation import Scheme
from kvdecode.weights.formats import BLOCK, FP8, FP32, Format
from kvdecode.weights.interface import finite
from kvdecode.weights.rows import Array, Rows, padded, slabs
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor

TRANSPOSED = "gptq", "gptq_v2", "awq"
"""The packings whose tensors have their outputs last."""
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of eight outputs is."""
_OTHER_VERSION = {"gptq": (1, "gptq_v2"), "gptq_v2": (-1, "gptq")}
"""The first version stores each zero point less 1. This is how far off the other one's look."""


@dataclass(frozen=True)
class QuantisedMatrix:
    """Its tensors have two axes and checked shapes, but `groups` has one."""

    scheme: Scheme
    """Its block has no 0."""
    outputs: int
    inputs: int
    values: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: Tensor | None
    columns: Callable[[Tensor, int, int], Array] = field(compare=False)
    """Reads a tensor's columns as rows."""

    def __str__(self) -> str:
        return str(self.values)

    def smallest_format(self) -> Format:
        """It reads and checks all but the values. It is FP32 if no other holds the groups."""
        is_fp16, has_zeros = True, False
        for span in slabs(self.outputs, -(-self.inputs // self.scheme.block[1])):
            scales, zeros = self._scales(*span), self._zeros(*span)
            with np.errstate(over="ignore"):
                is_fp16 = is_fp16 and np.array_equal(scales.astype(np.float16), scales)
            has_zeros = has_zeros or bool(zeros is not None and zeros.any())
        groups = self._groups()
        changes = np.flatnonzero(np.diff(np.sort(groups))) + 1
        size, ordered = math.gcd(BLOCK, *changes.tolist()), bool((np.diff(groups) < 0).any())
        if self.scheme.packing == "fp8":
            return FP8 if size == BLOCK and not ordered else FP32
        if size < BLOCK // 2:
            return FP32
        bits = 4 if self.scheme.bits <= 4 else 8
        return integers(bits, size, 16 if is_fp16 else 32, has_zeros, ordered)

    def rows(self, start: int, stop: int, format: Format) -> Rows:
        """In its smallest format, or in a wider one of the same kind."""
        values, groups, order = self._values(start, stop), self._groups(), None
        if format.ordered:
            order = np.argsort(groups, kind="stable").astype(np.int32)
            values, groups = values.take(order, axis=1), groups[order]
        firsts, zeros = groups[:: format.group], None
        scales = self._scales(start, stop).astype(f"float{format.scale_bits}").take(firsts, axis=1)
        if format.zero_point:
            stored = self._zeros(start, stop)
            zeros = np.zeros(scales.shape, np.int8) if stored is None else stored.take(firsts, 1)
        return Rows(format, values, scales, zeros, order=order)

    def read(self, start: int, stop: int) -> Array:
        """As float32."""
        values, groups = self._values(start, stop).astype(np.float32), self._groups()
        if (zeros := self._zeros(start, stop)) is not None:
            values -= zeros.take(groups, axis=1)
        values *= self._scales(start, stop).astype(np.float32).take(groups, axis=1)
        return values

    def _values(self, start: int, stop: int) -> Array:
        packing, bits = self.scheme.packing, self.scheme.bits
        if packing == "awq":
            return self._signed(self._packed_outputs(self.values, start, stop))
        stored = self._read(self.values, start, stop)
        if packing == "int8":
            return self._in_range(stored, self.values)
        if packing != "fp8":
            return self._signed(_unpacked(stored, bits, axis=1)[:, : self.inputs])
        if (stored & 127).max() == 127:
            raise _damaged(self.values, "NaN")
        return stored.view(FP8.dtype)

    def _scales(self, start: int, stop: int) -> Array:
        scales = self._of_blocks(self.scales, start, stop)
        if self.scales.dtype not in FLOAT_CODES:  # 127 plus an exponent
            with np.errstate(over="ignore"):
                scales = np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
        return finite(scales if scales.dtype == np.float16 else scales.astype("f4"), self.scales)

    def _zeros(self, start: int, stop: int) -> Array | None:
        if self.zeros is None:
            return None
        if self.scheme.packing == "fp8":
            if self._of_blocks(self.zeros, start, stop).any():
                raise _damaged(self.zeros, "zero points, which FP8 does not have")
            return None
        if self.zeros.dtype == "I8":
            return self._in_range(self._of_blocks(self.zeros, start, stop), self.zeros)
        levels = self._packed_outputs(self.zeros, start, stop)
        if self.scheme.packing == "gptq":
            levels = levels + 1 & (1 << self.scheme.bits) - 1
        zeros = self._signed(levels)
        if self.scheme.symmetric and self.scheme.packing in _OTHER_VERSION:
            error, other = _OTHER_VERSION[self.scheme.packing]
            if (zeros == error).all():
                raise ModelError(
                    f"{self.zeros} has zero points that are off by one for a symmetric "
                    f"{self.scheme.packing} checkpoint. Set checkpoint_format to {other} in its "
                    "quantization_config."
                )
        return zeros

    def _groups(self) -> Array:
        """Each input's."""
        usual = np.arange(self.inputs) // self.scheme.block[1]
        if self.groups is None:
            return usual
        groups = self.groups.read(0, self.inputs)
        if groups.max() == -1 and not self.scheme.ordered:  # compressed-tensors has not set it.
            return usual
        if groups.min() < 0 or groups.max() > usual[-1]:
            raise _damaged(self.groups, f"groups outside 0 to {usual[-1]}")
        return groups

    def _read(self, tensor: Tensor, start: int, stop: int) -> Array:
        if self.scheme.packing in TRANSPOSED:
            return self.columns(tensor, start, stop)
        return tensor.read(start, stop)

    def _of_blocks(self, tensor: Tensor, start: int, stop: int) -> Array:
        """A row for each output, from a tensor that has one for each block."""
        blocks = np.arange(start, stop) // self.scheme.block[0]
        first = int(blocks[0])
        stored: Array = self._read(tensor, first, int(blocks[-1]) + 1)[blocks - first]
        return stored

    def _packed_outputs(self, tensor: Tensor, start: int, stop: int) -> Array:
        """From a tensor in which each 32 outputs share `bits` words."""
        bits, first = self.scheme.bits, start // 32
        words = self._read(tensor, first * bits, words_for(stop, bits))
        levels = _unpacked(words, bits, axis=0)
        if self.scheme.packing == "awq":
            levels = levels.reshape(len(words), 8, -1).take(_AWQ_PLACES, 1).reshape(levels.shape)
        return levels[start - 32 * first : stop - 32 * first]

    def _signed(self, levels: Array) -> Array:
        signed: Array = (levels - (1 << self.scheme.bits - 1)).view(np.int8)
        return signed

    def _in_range(self, values: Array, origin: Tensor) -> Array:
        limit = 1 << self.scheme.bits - 1
        if int(values.min()) < -limit or int(values.max()) >= limit:
            raise _damaged(origin, f"values that need more than {self.scheme.bits} bits")
        return values


def integers(bits: int, group: int, scale_bits: int, zero_point: bool, ordered: bool) -> Format:
    """The smallest in `FOREIGN` that has at least this much."""
    zero_point = zero_point or group < BLOCK
    if group < BLOCK or (zero_point and bits == 8):
        scale_bits = 32
    return Format("integer", bits, group, scale_bits, zero_point, ordered=ordered)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _unpacked(words: Array, bits: int, axis: int) -> Array:
    """Along an axis, words are one stream of values without a sign, lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if axis == 0:
        octets = octets.reshape(*words.shape, 4).transpose(0, 2, 1).reshape(-1, words.shape[1])
    period = bits // math.gcd(bits, 8)
    octets = padded(octets, *[1] * axis, period)
    lanes = [octets[:, i::period] if axis else octets[i::period] for i in range(period)]
    fields = []
    for lane, shift in (divmod(bit, 8) for bit in range(0, 8 * period, bits)):
        value = lanes[lane] >> shift
        if shift + bits > 8:
            value |= lanes[lane + 1] << 8 - shift
        fields.append(value & (1 << bits) - 1)
    levels = np.stack(fields, axis + 1)
    return levels.reshape(len(words), -1) if axis else levels.reshape(-1, words.shape[1])


def _damaged(tensor: Tensor, what: str) -> ModelError:
    return ModelError(f"{tensor} holds {what}. Use a checkpoint that is not damaged.")
