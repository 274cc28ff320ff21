"""A graph's tensors as arrays. Large ones are views of the export's files, mapped read-only."""

import math
import mmap
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kvdecode.exports.rewriting.matrices import Integers
from kvdecode.exports.rewriting.refusal import require
from kvdecode.weights.rows import Array

_MOST_HELD = 1 << 25


class Constants:
    def __init__(self, data_folder: Path) -> None:
        """The tensors must come from `read_graph`, which has checked where their data lies."""
        self._folder = data_folder
        self._files: dict[str, mmap.mmap] = {}
        self._held = 0

    def read(self, tensor: TensorProto) -> Array | Integers:
        if tensor.data_type in (TensorProto.INT4, TensorProto.UINT4):
            return self._nibbles(tensor)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return self._mapped(tensor).view(dtype).reshape(tensor.dims)

    def release(self, size: int) -> None:
        """Count bytes that have been read, and now and then give their memory back."""
        self._held += size
        if self._held > _MOST_HELD and hasattr(mmap, "MADV_DONTNEED"):
            self._held = 0
            for file in self._files.values():
                file.madvise(mmap.MADV_DONTNEED)

    def _nibbles(self, tensor: TensorProto) -> Integers:
        require(len(tensor.dims) == 2, f"the 4-bit tensor {tensor.name} is not a matrix")
        signed, (rows, columns) = tensor.data_type == TensorProto.INT4, tensor.dims
        if tensor.data_location == TensorProto.EXTERNAL:
            packed = self._mapped(tensor)
        else:
            packed = np.frombuffer(tensor.raw_data or bytes(list(tensor.int32_data)), np.uint8)
        if columns % 2:  # rows start in the middle of bytes
            flat = Integers(packed[None], 4, signed).read(slice(None), math.prod(tensor.dims))
            return Integers(flat.view(np.uint8).reshape(rows, columns), 8, signed=True)
        return Integers(packed.reshape(rows, columns // 2), 4, signed)

    def _mapped(self, tensor: TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        name = entries["location"]
        if name not in self._files:
            with (self._folder / name).open("rb") as file:
                self._files[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length, offset = int(entries["length"]), int(entries["offset"])
        return np.frombuffer(self._files[name], np.uint8, length, offset)
