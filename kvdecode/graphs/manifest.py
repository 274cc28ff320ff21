"""What a built model's cache entry holds, and which graph a GPU wants."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import msgspec

from kvdecode.errors import ModelError
from kvdecode.graphs.signature import Signature

VERSION = 12
"""Raise this when the manifest, the stages or the packed weight layout changes."""

FILE_NAME = "manifest.json"
WEIGHTS_FILE = "weights.bin"

KvDtype: TypeAlias = Literal["fp32", "fp16", "bf16", "int16", "int8"]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    graphs: Annotated[dict[KvDtype, Signature], msgspec.Meta(min_length=1)]
    """One for each KV dtype that the model can have here. The first is the default."""
    precision: str
    fingerprint: str
    """Identifies the source checkpoint's values and config, wherever and however it is stored."""
    digest: str
    """Of the file of weights."""
    parameters: Annotated[int, msgspec.Meta(gt=0)]
    work: Annotated[int, msgspec.Meta(gt=0)]
    """The parameters that one token uses."""
    block_work: int = 0
    """Those of them in the blocks' matrices, which each token of a prompt is multiplied by."""
    head_work: int = 0
    """Those in the output head, which only a token whose logits are wanted is multiplied by."""
    weight_bytes: int
    """The bytes of weights that one decoding step reads."""
    capturable: bool = False
    """Whether the graphs stay right in a session that captures steps."""
    settings: dict[str, str] = field(default_factory=dict)
    """The config entries that ONNX Runtime's session should have for these graphs."""
    words: bool = False
    """Whether 16-bit floats were packed as 16-bit integers."""

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} cannot be read: {error}. Delete {folder}.") from error


def graph_file(folder: Path, kv_dtype: KvDtype) -> Path:
    return folder / f"kv-{kv_dtype}.onnx"


@dataclass(frozen=True, kw_only=True)
class GpuTarget:
    provider: Literal["cuda", "webgpu"]
    dtype: Literal["fp16", "bf16"]
    form: Literal["paged", "shared"]
    """The layout of the cache, unless the model has no sound paged attention here."""
    bounds: bool = False
    """The paged form takes an input with the role "bounds", without which it is not captured."""
    runtime: tuple[int, int] = (1, 32)
    """ONNX Runtime's release, which decides the operators."""
    has_flash: bool = True
    """False for a CUDA device that is too old for flash attention."""
    fused: bool = True
    """Whether CUDA gets its faster operators and settings, or only the plain ones."""

    def fuses_from(self, release: tuple[int, int]) -> bool:
        """Whether to use something faster that CUDA has had since that release."""
        return self.fused and self.provider == "cuda" and self.runtime >= release
