"""An adapter's files. The weights beside one that cannot run must not run in its place."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from kvdecode.errors import ModelError
from kvdecode.files.source import Source

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
MERGE_CURE = (
    "Merge it into its base with peft's merge_and_unload(), and give the folder that "
    "save_pretrained then writes."
)
BASE_CURE = "Name the model that it was trained on with base= or --base."
_FILE = re.compile(
    r"(^|/)(adapter_config\.json|[^/]*\.onnx_adapter|(?![^/]*merged)([^/]*[-_.])?(adapters?|lora)"
    r"([-_.][^/]*)?\.(safetensors|bin|pt|pth|ckpt|npz))$",
    re.IGNORECASE,
)
_TENSOR = re.compile(
    r"(^|[._])(loras?|adapters?|lokr|hada|ia3|[bh]?oft|vera|(prompt|prefix)_(encoder|embeddings)"
    r"|base_layer|modules_to_save)([._]|$)"
)


def fetch_adapter(source: Source) -> Path:
    """The file with an adapter's tensors."""
    if ADAPTER_WEIGHTS not in (files := source.files()) and _PICKLE in files:
        raise ModelError(
            f"{source.name} has only a pickled adapter, which can run code when loaded. If you "
            "trust it, convert it in its folder: safetensors.torch.save_file(torch.load("
            f"{_PICKLE!r}, 'cpu', weights_only=True), {ADAPTER_WEIGHTS!r})"
        )
    return source.fetch([ADAPTER_WEIGHTS]) / ADAPTER_WEIGHTS


def refuse_adapter(source: Source) -> None:
    """For a source that is no PEFT adapter. One in a subfolder, or beside an ONNX file that was
    named, is not what was asked for.
    """
    if source.folder is not None and source.graph is not None:
        names = [path.name for path in source.folder.glob("*")]
    else:
        linked = source.folder.glob("*/adapter_*") if source.folder else ()
        names = [*source.files(), *(f"{path.parent.name}/{path.name}" for path in linked)]
    found = sorted(filter(_FILE.search, names), key=lambda name: "/" in name)
    if found and "/" not in found[0] and source.graph is None:
        raise ModelError(
            f"{source.name} holds an adapter ({found[0]}), but no {ADAPTER_CONFIG}. Give the "
            "folder that peft's save_pretrained wrote. To run weights that lie beside it without "
            "it, move the adapter's files away."
        )
    if found:
        message = f"{source.name} runs without the adapter {found[0]}. To run it, give its folder."
        warnings.warn(message, stacklevel=2)


def refuse_adapter_tensors(names: Iterable[str], where: str) -> None:
    if name := next(filter(_TENSOR.search, names), None):
        raise ModelError(
            f"{where} holds an adapter that is not merged, such as {name}. {MERGE_CURE}"
        )
