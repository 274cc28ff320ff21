"""Fast text generation on ONNX Runtime, with a KV cache that is allocated once."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# Python started inside a clone imports this folder, while the compiled module is in the install.
__path__ = pkgutil.extend_path(__path__, __name__)

from kvdecode.errors import (
    ContextOverflowError,
    DeviceError,
    KVDecodeError,
    ModelError,
    NumericsError,
    PromptTooLongError,
    RequestError,
)
from kvdecode.params import SamplingParams
from kvdecode.results import Completion, Delta, Stats, TokenLogprob, ToolCall, ToolCallDelta

if TYPE_CHECKING:
    from kvdecode.async_llm import AsyncLLM
    from kvdecode.context import Context
    from kvdecode.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "Context",
    "ContextOverflowError",
    "Delta",
    "DeviceError",
    "KVDecodeError",
    "ModelError",
    "NumericsError",
    "PromptTooLongError",
    "RequestError",
    "SamplingParams",
    "Stats",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
]

# These load numpy and the native core, so they are imported on first use.
_HOMES = {"LLM": "llm", "AsyncLLM": "async_llm", "Context": "context"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'kvdecode' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kvdecode.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
