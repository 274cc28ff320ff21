"""Safetensors files, read and written a piece at a time so that memory stays bounded.

The safetensors library checks the files. Its reader keeps every page that it has touched mapped,
and its writer needs all tensors at once, so the bytes are moved here.
"""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors

from kvdecode.errors import ModelError
from kvdecode.files import read_json, refuse_lfs_pointer
from kvdecode.models.modules import Shape
from kvdecode.weights.formats import BF16, FP16, FP32
from kvdecode.weights.rows import Array

FLOAT_CODES = {"F32": FP32, "F16": FP16, "BF16": BF16}
DTYPES = {code: format.dtype for code, format in FLOAT_CODES.items()}
DTYPES |= {"I8": np.dtype(np.int8), "U8": np.dtype(np.uint8), "I32": np.dtype(np.int32)}
DTYPES |= {"I64": np.dtype(np.int64), "F8_E4M3": DTYPES["U8"], "F8_E8M0": DTYPES["U8"]}
_HEADER_SIZE = struct.Struct("<Q")
_CHUNK = 1 << 20
_STRIPE = 1 << 23


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    dtype: str
    shape: Shape
    offset: int
    size: int

    def __str__(self) -> str:
        return f"Tensor {self.name} in {self.path}"

    def read(self, start: int, stop: int, *, transposed: bool = False) -> Array:
        """A range of rows, or of columns as rows. It maps nothing: the file may be cut short."""
        dtype, stride = DTYPES[self.dtype], self.size // self.shape[0]
        if transposed and stop - start == self.shape[1]:
            return self.read(0, self.shape[0]).T.copy()
        shape = (self.shape[0], stop - start) if transposed else (stop - start, *self.shape[1:])
        values = np.empty(shape, dtype)
        first = self.offset + start * (dtype.itemsize if transposed else stride)
        octets = values.view(np.uint8)
        with self.path.open("rb") as file:
            for index, run in enumerate(octets if transposed else [octets]):
                file.seek(first + index * stride)
                if file.readinto(run.data) < run.nbytes:
                    raise ModelError(f"{self} has been cut short. Fetch the model again.")
        return values.T.copy() if transposed else values

    def parts(self) -> list["Tensor"]:
        """One for each place along the first axis."""
        size, shape = self.size // self.shape[0], self.shape[1:]
        starts = range(self.offset, self.offset + self.size, size)
        return [replace(self, shape=shape, offset=start, size=size) for start in starts]

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for done in range(0, self.size, _CHUNK):
                yield file.read(min(_CHUNK, self.size - done))

    def check(self, shape: Shape, *dtypes: str) -> None:
        if self.shape != shape:
            raise ModelError(
                f"{self} has shape {list(self.shape)}, but config.json implies {list(shape)}. "
                "Use the config.json that belongs to these weights."
            )
        if self.dtype not in dtypes:
            raise ModelError(
                f"{self} has type {self.dtype}. Use a model that has it in {' or '.join(dtypes)}."
            )


class ColumnReader:
    """Reads columns as rows. That takes a seek for each stored row, so it reads them in wide
    stripes, and keeps enough for the values, scales and zero points of two matrices.
    """

    def __init__(self) -> None:
        self._stripe = lru_cache(maxsize=6)(Tensor.read)

    def read(self, tensor: Tensor, start: int, stop: int) -> Array:
        count = tensor.shape[1]
        width = max(1, _STRIPE * count // tensor.size)
        parts = []
        for first in range(start - start % width, stop, width):
            stripe = self._stripe(tensor, first, min(first + width, count), transposed=True)
            parts.append(stripe[max(start - first, 0) : stop - first])
        return np.concatenate(parts)


def open_file(path: Path) -> dict[str, Tensor]:
    try:
        refuse_lfs_pointer(path)
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            (length,) = _HEADER_SIZE.unpack(file.read(_HEADER_SIZE.size))
            header = json.loads(file.read(length))
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error}. Fetch the model again.") from error
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"{path} is truncated or damaged ({error}). Fetch the model again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        offset = _HEADER_SIZE.size + length + start
        shape = tuple(entry["shape"])
        tensors[name] = Tensor(name, path, entry["dtype"], shape, offset, stop - start)
    return tensors


def open_checkpoint(folder: Path) -> dict[str, Tensor]:
    """The tensors in a folder from `Source.checkpoint`, which has checked any index."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return open_file(single)
    files = read_json(index)["weight_map"]
    shards = {file: open_file(folder / file) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in shards[file]:
            raise ModelError(f"{index} puts {name} in {file}, which lacks it. Fetch both again.")
    return {name: shards[file][name] for name, file in files.items()}


class TensorWriter:
    """Writes the header for some (dtype, shape) entries, then takes each one's rows in order."""

    def __init__(self, file: BinaryIO, entries: Mapping[str, tuple[str, Shape]]) -> None:
        header, starts, end = {}, {}, 0
        # With the widest types first, every tensor is aligned although the format allows no gaps.
        for name in sorted(entries, key=lambda name: -DTYPES[entries[name][0]].itemsize):
            dtype, shape = entries[name]
            starts[name], end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(_HEADER_SIZE.pack(len(text)) + text)
        self._file = file
        self._positions = {name: file.tell() + start for name, start in starts.items()}

    def append(self, name: str, rows: Array) -> None:
        self._file.seek(self._positions[name])
        self._positions[name] += self._file.write(rows.tobytes())
