"""Finding ONNX Runtime's shared library in its wheel, without importing `onnxruntime`."""

import functools
import importlib.util
import os
from pathlib import Path

from kvdecode import _core
from kvdecode.errors import DeviceError

_NAMES = ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll")


def find_library() -> Path:
    spec = importlib.util.find_spec("onnxruntime")
    folders = (spec.submodule_search_locations or []) if spec else []
    found = [
        path for folder in folders for name in _NAMES for path in Path(folder, "capi").glob(name)
    ]
    if not found:
        raise DeviceError(
            "ONNX Runtime's library was not found. Install one of its packages, version 1.24.4 or "
            "newer: pip install --force-reinstall onnxruntime-gpu (or onnxruntime)."
        )
    # ORT's flavours install over each other, and the rest of the folder is the latest one's.
    return max(found, key=lambda path: path.stat().st_mtime_ns)


@functools.cache
def start() -> str:
    """Choose the kernels and load ORT. Returns ORT's version."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if name := os.environ.get("KVDECODE_ISA"):
        _core.choose_instruction_set(name)
    return _core.load_ort(find_library())


def has_fast_words() -> bool:
    """Whether the chosen kernels multiply 16-bit integers faster than floats."""
    start()
    return _core.has_fast_words()
