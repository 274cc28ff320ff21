"""What a GGUF file says about itself: its metadata, and where its tensors lie."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from kvdecode.errors import ModelError
from kvdecode.files import refuse_lfs_pointer

_CURE = "Download it again."
_MOST_ENTRIES = 1 << 16
_MOST_ITEMS = 1 << 22
_MOST_DIMENSIONS = 4
_START = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    type: str
    """GGML's name, such as `Q4_K`."""
    shape: tuple[int, ...]
    """Outputs first, as numpy has it."""
    offset: int
    """From the start of the file."""
    size: int
    """In bytes."""


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    """Plain Python values. Arrays are lists."""
    tensors: Mapping[str, GgufTensor]

    @classmethod
    def read(cls, parts: Sequence[Path]) -> "Header":
        """Of one file, or of all the parts of a split one, in order."""
        headers = [_read_part(path) for path in parts]
        metadata = headers[0].metadata
        tensors = {name: tensor for each in headers for name, tensor in each.tensors.items()}
        for index, (path, header) in enumerate(zip(parts, headers, strict=True)):
            place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if place != (index, len(parts)):
                raise ModelError(
                    f"{path} is named as part {index + 1} of {len(parts)}, but its header has "
                    f"split.no {place[0]} and split.count {place[1]}. Give the parts their own "
                    "names, which end like -00001-of-00003.gguf, in one folder."
                )
        if len(tensors) != (count := metadata.get("split.tensors.count", len(tensors))):
            raise ModelError(
                f"The parts of {parts[0]} have {len(tensors)} tensors, not {count}, so they are "
                "not of one model. Download them again."
            )
        _refuse_other_kinds(parts[0], metadata)
        return cls(metadata, tensors)


class _Reader(GGUFReader):
    """The package's reader trusts every count, and makes several arrays for each token."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"it claims an array of {count} items of type {kind.name}")
        if kind == GGUFValueType.STRING:
            items, end = self._strings(end, count)
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            items, end = numbers.tolist(), end + numbers.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, kind]

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        data, strings = self.data.data, []
        for _ in range(count):
            start = end + _LENGTH.size
            if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                raise EOFError
            strings.append(str(data[start:end], "utf-8", "replace"))
        return strings, end

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        shape, kind = field.parts[3], int(field.parts[4][0])
        if not 0 < len(shape) <= _MOST_DIMENSIONS:
            raise ValueError(f"it gives the tensor {field.name!r:.80} {len(shape)} dimensions")
        if kind not in [*GGMLQuantizationType]:
            raise NotImplementedError(f"{field.name!r:.80} in GGML's type number {kind}")
        return field


def _read_part(path: Path) -> Header:
    _check_start(path)
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        metadata = {
            key: field.parts[-1] if field.types[0] == GGUFValueType.ARRAY else field.contents()
            for key, field in reader.fields.items()
        }
    except EOFError:
        raise ModelError(
            f"{path} is truncated or damaged: its header describes more than its "
            f"{path.stat().st_size} bytes. {_CURE}"
        ) from None
    except NotImplementedError as error:
        raise ModelError(
            f"{path} has {error}, which kvdecode does not know. Use a file such as Q4_K_M or Q8_0."
        ) from None
    except (ValueError, KeyError, ArithmeticError) as error:
        raise ModelError(f"{path} has a damaged header: {error!s:.200}. {_CURE}") from error
    tensors = {
        each.name: GgufTensor(
            path,
            each.tensor_type.name,
            (*each.shape[::-1].tolist(),),
            each.data_offset,
            each.n_bytes,
        )
        for each in reader.tensors
    }
    return Header(metadata, tensors)


def _check_start(path: Path) -> None:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(_START.size)
    if start.startswith(_OLDER_MAGICS):
        raise ModelError(f"{path} is in GGML's format from before GGUF. Use a newer file.")
    if not b"GGUF".startswith(start[:4]):
        raise ModelError(f"{path} is not a GGUF file: it starts with {start!r}. {_CURE}")
    if len(start) < _START.size:
        raise ModelError(f"{path} is truncated: it has only {len(start)} bytes. {_CURE}")
    _, version, tensors, keys = _START.unpack(start)
    if version and not version & 0xFFFF:
        raise ModelError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
    if version not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}. Use a file of version 2 or 3.")
    if max(tensors, keys) > _MOST_ENTRIES:
        raise ModelError(
            f"{path} has a damaged header: it claims {tensors} tensors and {keys} keys. {_CURE}"
        )


def _refuse_other_kinds(path: Path, metadata: Mapping[str, Any]) -> None:
    kind = "mmproj" if metadata.get("general.architecture") == "clip" else None
    match kind or metadata.get("general.type"):
        case "adapter":
            raise ModelError(
                f"{path} is a LoRA adapter, not a model. Give the adapter's PEFT folder, or merge "
                "it into its base with llama-export-lora."
            )
        case "mmproj":
            raise ModelError(f"{path} is a projector for images or sound. Give the model's file.")
        case "imatrix":
            raise ModelError(f"{path} is an importance matrix. Give the model's file.")
