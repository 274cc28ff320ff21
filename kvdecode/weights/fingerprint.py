"""A checkpoint's identity. Files that users keep record it, so the definition can never change."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from kvdecode.progress import progress
from kvdecode.weights.tensor_files import Tensor

_VOLATILE = {"dtype", "torch_dtype", "transformers_version", "use_cache"}
"""Keys that say how a model was saved or run, as do those that start with an underscore."""


def fingerprint(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    lasting = {k: v for k, v in config.items() if k not in _VOLATILE and not k.startswith("_")}
    digest = hashlib.sha256(_line(lasting))
    with progress("Reading weights", sum(tensor.size for tensor in tensors.values())) as advance:
        for name, tensor in sorted(tensors.items()):
            digest.update(_line([name, tensor.dtype, tensor.shape]))
            for chunk in tensor.chunks():
                digest.update(chunk)
                advance(len(chunk))
    return digest.hexdigest()


def _line(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode() + b"\n"
