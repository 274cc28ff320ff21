"""GGML's types, unpacked into rows that have the file's own integers and scales."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvdecode.weights import formats
from kvdecode.weights.formats import BLOCK, RUN, Format
from kvdecode.weights.rows import Array, Rows

_Fields = dict[str, Array]


@dataclass(frozen=True)
class Type:
    format: Format
    sizes: tuple[int, ...] = ()
    """The bytes of each piece of a block. Floats have no blocks."""
    unpack: Callable[..., _Fields] = dict
    """From those pieces, each as [blocks, bytes], to the fields of `Rows`, with unsigned values."""

    def rows(self, stored: Array) -> Rows:
        """From [rows, bytes]."""
        if self.format.is_float:
            return Rows(self.format, stored.view(self.format.dtype))
        pieces = np.split(stored.reshape(-1, sum(self.sizes)), np.cumsum(self.sizes[:-1]), axis=1)
        fields = self.unpack(*map(_gathered, pieces))
        fields = {name: field.reshape(len(stored), -1) for name, field in fields.items()}
        values = fields.pop("values").view(np.int8)
        if self.format.bits < 8:
            values -= self.format.offset
        return Rows(self.format, values, **fields)


def _gathered(piece: Array) -> Array:
    """A contiguous copy. numpy is quick only with a block's bytes as one item."""
    return piece.view(f"V{piece.shape[1]}").copy().view(np.uint8)


def _unpacked(packed: Array, bits: int, span: int) -> Array:
    """Each `span` bytes have as many values in their lowest bits, and the next ones above those."""
    words, item = packed.reshape(-1), f"V{span}"
    values = np.empty((len(words) // span, 8 // bits), item)
    for place in range(8 // bits):
        values[:, place] = (words >> place * bits & (1 << bits) - 1).view(item)
    return values.view(np.uint8).reshape(len(packed), -1)


def _half(piece: Array) -> Array:
    return piece.view(np.float16)


def _plain(scale: Array, values: Array) -> _Fields:
    return {"scales": _half(scale), "values": values}


def _nibbles(scale: Array, low: Array) -> _Fields:
    return _plain(scale, _unpacked(low, 4, BLOCK // 2))


def _q5_0(scale: Array, high: Array, low: Array) -> _Fields:
    fifth = np.unpackbits(high.reshape(-1), bitorder="little").reshape(-1, BLOCK)
    return _plain(scale, _unpacked(low, 4, BLOCK // 2) | fifth * 16)


def _q4_1(scale: Array, minimum: Array, low: Array) -> _Fields:
    return _nibbles(scale, low) | {"minimums": _half(minimum)}


def _q5_1(scale: Array, minimum: Array, high: Array, low: Array) -> _Fields:
    return _q5_0(scale, high, low) | {"minimums": _half(minimum)}


def _mxfp4(exponent: Array, low: Array) -> _Fields:
    return {"scales": exponent, "values": _unpacked(low, 4, BLOCK // 2)}


def _run(factor: Array, scales: Array, values: Array) -> _Fields:
    return {"run_scales": _half(factor), "scales": scales.view(np.int8), "values": values}


def _less(factor: Array, minimums: Array) -> _Fields:
    """GGML subtracts these, and `Rows` adds."""
    return {"run_minimums": -_half(factor), "minimums": minimums.view(np.int8)}


def _q2_k(both: Array, low: Array, factor: Array, minimum_factor: Array) -> _Fields:
    return _run(factor, both & 15, _unpacked(low, 2, BLOCK)) | _less(minimum_factor, both >> 4)


def _q3_k(high: Array, low: Array, low_scales: Array, high_scales: Array, factor: Array) -> _Fields:
    scales = _unpacked(low_scales, 4, 8) | _unpacked(high_scales, 2, 4) * 16
    return _run(factor, scales - 32, _unpacked(low, 2, BLOCK) | _unpacked(high, 1, BLOCK) * 4)


def _q4_k(factor: Array, minimum_factor: Array, sixes: Array, low: Array) -> _Fields:
    """The first four scales and minimums have a byte each, whose top bits are the other four's."""
    first, last = _gathered(sixes[:, :8]), _unpacked(_gathered(sixes[:, 8:]), 4, 4)
    fours = np.stack([(first & 63).view("u4"), (last | first >> 2 & 48).view("u4")], axis=2)
    scales, minimums = (_gathered(fours[:, kind].view(np.uint8)) for kind in range(2))
    return _run(factor, scales, _unpacked(low, 4, BLOCK)) | _less(minimum_factor, minimums)


def _q5_k(factor: Array, minimum_factor: Array, sixes: Array, high: Array, low: Array) -> _Fields:
    fields = _q4_k(factor, minimum_factor, sixes, low)
    fields["values"] |= _unpacked(high, 1, BLOCK) * 16
    return fields


def _q6_k(low: Array, high: Array, scales: Array, factor: Array) -> _Fields:
    return _run(factor, scales, _unpacked(low, 4, 2 * BLOCK) | _unpacked(high, 2, BLOCK) * 16)


def _iq4_xs(factor: Array, high_scales: Array, low_scales: Array, low: Array) -> _Fields:
    scales = _unpacked(low_scales, 4, 1) | _unpacked(high_scales, 2, 1) * 16
    return _run(factor, scales - 32, _unpacked(low, 4, BLOCK // 2))


TYPES = {
    "F32": Type(formats.FP32),
    "F16": Type(formats.FP16),
    "BF16": Type(formats.BF16),
    "Q8_0": Type(formats.INT8, (2, BLOCK), _plain),
    "Q4_0": Type(formats.INT4, (2, BLOCK // 2), _nibbles),
    "Q4_1": Type(formats.Q4_1, (2, 2, BLOCK // 2), _q4_1),
    "Q5_0": Type(formats.Q5_0, (2, BLOCK // 8, BLOCK // 2), _q5_0),
    "Q5_1": Type(formats.Q5_1, (2, 2, BLOCK // 8, BLOCK // 2), _q5_1),
    "Q2_K": Type(formats.Q2_K, (16, RUN // 4, 2, 2), _q2_k),
    "Q3_K": Type(formats.Q3_K, (RUN // 8, RUN // 4, 8, 4, 2), _q3_k),
    "Q4_K": Type(formats.Q4_K, (2, 2, 12, RUN // 2), _q4_k),
    "Q5_K": Type(formats.Q5_K, (2, 2, 12, RUN // 8, RUN // 2), _q5_k),
    "Q6_K": Type(formats.Q6_K, (RUN // 2, RUN // 4, 16, 2), _q6_k),
    "IQ4_NL": Type(formats.IQ4_NL, (2, BLOCK // 2), _nibbles),
    "IQ4_XS": Type(formats.IQ4_XS, (2, 2, 4, RUN // 2), _iq4_xs),
    "MXFP4": Type(formats.MXFP4, (1, BLOCK // 2), _mxfp4),
}
