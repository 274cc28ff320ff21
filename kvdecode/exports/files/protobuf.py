"""Lift an ONNX file's structure out of its protobuf encoding, and leave its weights on disk.

A parser would hold every weight twice, and ORT would copy them once more. Here only the messages
that are big enough to hold a big tensor are opened; all the rest is copied as it stands.
"""

from collections.abc import Iterator
from mmap import mmap

from onnx import StringStringEntryProto, TensorProto

BIG_TENSOR = 1 << 18
"""In bytes. Shape inference reads tensors of a few numbers only, which must stay inline."""

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# The fields of onnx.proto that lead to tensors, by number.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    "tensor": {},
}


def without_weights(file: mmap, name: str) -> bytes:
    """The model in `file`, with its big tensors as external data at their offsets in `name`.

    Raises EOFError if the file ends early, and ValueError if it is not a protobuf message.
    """

    def message(kind: str, start: int, end: int) -> bytes:
        parts, reference = [], b""
        for number, first, value, last in _fields(file, start, end):
            big = last - value >= BIG_TENSOR
            if big and number in _CHILDREN[kind]:
                parts.append(_field(number, message(_CHILDREN[kind][number], value, last)))
            elif big and (kind, number) == ("tensor", TensorProto.RAW_DATA_FIELD_NUMBER):
                reference = _reference(location=name, offset=value, length=last - value)
            else:
                parts.append(file[first:last])
        # The reference goes last, to override a data_location that the file spells out.
        return b"".join(parts) + reference

    return message("model", 0, len(file))


def _fields(file: mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its value starts, and where it ends."""
    while at < end:
        first = at
        tag, value = _read_varint(file, at)
        number, encoding = tag >> 3, tag & 7
        if number == 0 or encoding not in (_VARINT, _BYTES, *_FIXED_SIZES):
            raise ValueError(f"there is no field at byte {first}")
        if encoding == _VARINT:
            _, at = _read_varint(file, value)
        elif encoding == _BYTES:
            size, value = _read_varint(file, value)
            at = value + size
        else:
            at = value + _FIXED_SIZES[encoding]
        if at > len(file):
            raise EOFError(f"it has {len(file):,} bytes of at least {at:,}")
        if at > end:
            raise ValueError(f"the field at byte {first} overruns its message")
        yield number, first, value, at


def _read_varint(file: mmap, at: int) -> tuple[int, int]:
    value = 0
    digits = file[at : at + 10]
    for index, byte in enumerate(digits):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    if len(digits) < 10:
        raise EOFError(f"it ends inside a number, after {len(file):,} bytes")
    raise ValueError(f"the number at byte {at} is too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, value: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def _reference(**entries: str | int) -> bytes:
    pairs = [StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()]
    tensor = TensorProto(data_location=TensorProto.EXTERNAL, external_data=pairs)
    return bytes(tensor.SerializeToString())
