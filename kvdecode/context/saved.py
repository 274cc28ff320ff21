"""A saved context: one safetensors file. docs/python.md describes the format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from kvdecode.context.conversation import Conversation
from kvdecode.errors import ModelError, RequestError
from kvdecode.files.atomic import atomic_file
from kvdecode.params import Message
from kvdecode.weights.formats import dtype_named

FORMAT = "kvdecode-context"
VERSION = 3
_PLAIN = 2
"""Only a context that uses what version 3 added needs a reader that knows of it."""
_LATER_FLAGS = ("is_open", "shifts")

_DTYPES = {"F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL"}
_DAMAGE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)

Arrays: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Saved:
    fingerprint: str
    precision: str
    token_ids: list[int]
    conversation: Conversation
    kv_length: int
    kv: Arrays
    embeddings: NDArray[np.float32] | None
    adapter: str | None = None
    """Its digest."""
    version: int = _PLAIN

    @property
    def is_whole(self) -> bool:
        """Whether layers with a window have the KV of all `kv_length` tokens too."""
        values = (array for name, array in self.kv.items() if name.startswith("value."))
        return all(array.shape[:1] == (self.kv_length,) for array in values)

    def write(self, path: Path) -> None:
        tensors: dict[str, NDArray[Any]] = {"token_ids": np.array(self.token_ids, np.int32)}
        tensors |= {f"kv.{name}": array for name, array in self.kv.items()}
        if self.embeddings is not None:
            tensors["embeddings"] = self.embeddings
        conversation = asdict(self.conversation)
        flags = {name: True for name in _LATER_FLAGS if conversation.pop(name)}
        metadata = {
            "format": FORMAT,
            "version": str(VERSION if flags or self.adapter is not None else self.version),
            "fingerprint": self.fingerprint,
            "precision": self.precision,
            "kv_length": str(self.kv_length),
            "conversation": json.dumps(conversation | flags),
        }
        if self.adapter is not None:
            metadata["adapter"] = self.adapter
        metadata["sha256"] = _checksum(metadata, tensors)
        try:
            with atomic_file(path) as staging:
                safetensors.numpy.save_file(tensors, staging, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            raise RequestError(f"The context could not be saved to {path}: {error}.") from error

    @classmethod
    def read(cls, path: Path) -> "Saved":
        if not path.is_file():
            raise ModelError(f"There is no saved context at {path}.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = dict(file.metadata() or {})
                _check_format(path, metadata)
                names = file.keys()
                dtypes = {file.get_slice(name).get_dtype() for name in names}
                if unknown := dtypes - _DTYPES:
                    raise ValueError(f"it holds a tensor of type {min(unknown)}")
                if "BF16" in dtypes:
                    dtype_named("bfloat16")
                tensors = {name: file.get_tensor(name) for name in names}
            if metadata.pop("sha256", None) != _checksum(metadata, tensors):
                raise ValueError("its checksum does not match")
            ids = tensors.pop("token_ids")
            if ids.ndim != 1 or ids.dtype != np.int32:
                raise ValueError("its token ids are not a list of int32")
            if not 0 <= (kv_length := int(metadata["kv_length"])) <= len(ids):
                raise ValueError("it has KV for more tokens than it holds")
            embeddings = tensors.pop("embeddings", None)
            if embeddings is not None and embeddings.shape[:1] != ids.shape:
                raise ValueError("its embeddings do not match its tokens")
            return cls(
                metadata["fingerprint"],
                metadata["precision"],
                ids.tolist(),
                _conversation(json.loads(metadata["conversation"]), len(ids)),
                kv_length,
                {name.removeprefix("kv."): array for name, array in tensors.items()},
                embeddings,
                metadata.get("adapter"),
                int(metadata["version"]),
            )
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error}.") from error
        except (safetensors.SafetensorError, *_DAMAGE) as error:
            raise ModelError(
                f"{path} is damaged, or is not a saved context: {error}. Save the context again."
            ) from error


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelError(f"{path} is a safetensors file, but not a context that kvdecode saved.")
    if (version := int(metadata["version"])) > VERSION:
        raise ModelError(
            f"{path} has format version {version}, and this kvdecode reads up to {VERSION}. "
            "Upgrade kvdecode."
        )


def _checksum(metadata: Mapping[str, str], tensors: Arrays) -> str:
    layout = {name: [array.dtype.name, array.shape] for name, array in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _conversation(fields: dict[str, Any], length: int) -> Conversation:
    marks = [(int(tokens), int(messages)) for tokens, messages in fields["marks"]]
    start = None if fields["start"] is None else int(fields["start"])
    messages: list[Message] = [{"role": given["role"], **given} for given in fields["messages"]]
    if not all(0 <= end <= length for end in (start or 0, *(tokens for tokens, _ in marks))):
        raise ValueError("its conversation does not match its tokens")
    if not all(0 <= count <= len(messages) for _, count in marks):
        raise ValueError("its conversation lacks some messages")
    flags = {name: fields.get(name) is True for name in _LATER_FLAGS}
    if flags["is_open"] and not (marks and messages):
        raise ValueError("its conversation lacks the message that is being continued")
    return Conversation(start, messages, marks, fields["tools"], fields["template_args"], **flags)
