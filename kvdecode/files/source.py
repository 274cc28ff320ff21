"""Where a model comes from, and which of its files make up the checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from kvdecode.errors import ModelError
from kvdecode.files.cache import Origin
from kvdecode.files.reading import read_json
from kvdecode.files.text_files import text_files_among

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
BUILT_FILES = ("kvdecode.json", "weights.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Source(ABC):
    """A local folder or a hub repository."""

    name: str
    """What to call the model in messages."""

    folder: Path | None = None
    """Set for a local model only."""

    graph: str | None = None
    """The ONNX or GGUF file in `folder`, if that is what the user named."""

    cache_only: str | None = None
    """If `files` lists only what is cached: why the hub cannot be asked, and the cure."""

    made_from: "Source | None" = None
    """Set if `folder` is itself an entry of the cache."""

    @abstractmethod
    def origin(self) -> Origin:
        """This version of the checkpoint and its text files, to cache builds under."""

    @abstractmethod
    def files(self) -> list[str]:
        """Every file's relative name, sorted, with `/` between folders."""

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> Path:
        """Make just these files local, and return the folder that holds them."""

    @abstractmethod
    def text_folder(self) -> Path:
        """A folder with the model's configs, tokenizer and chat templates."""

    def local_files(self) -> list[Path]:
        """Those of the checkpoint and its text that lie in a folder of the user's."""
        return []

    def keep(self) -> None:  # noqa: B027 (a folder has only one version)
        """Say that this version has loaded, and so is the one to use without a network."""

    def has_checkpoint(self) -> bool:
        files = self.files()
        return _WEIGHTS in files or _INDEX in files

    def checkpoint(self) -> Path:
        """A folder with the text files and the safetensors weights. Nothing else is fetched.

        As in transformers, `model.safetensors` wins over an index that lies beside it.
        """
        files = [self.graph] if self.graph else self.files()
        if not (weights := self._checkpoint_files(files)):
            raise self._no_weights(files)
        text = self._text_files()
        folder = self.fetch(text)
        for name in text:
            if name.endswith(".json"):
                read_json(folder / name)  # later, the error would name a copy in the model cache
        return self.fetch(weights)

    def _checkpoint_files(self, files: list[str]) -> list[str]:
        if _WEIGHTS in files:
            return [_WEIGHTS]
        return [_INDEX, *_shards(self.fetch([_INDEX]) / _INDEX)] if _INDEX in files else []

    def _text_files(self) -> list[str]:
        return text_files_among(self.files())

    def _no_weights(self, files: list[str]) -> ModelError:
        problem = f"{self.name} has no {_WEIGHTS} or {_INDEX}"
        if others := [name for name in files if name.endswith(".safetensors")]:
            return ModelError(
                f"{problem} at its top level, though it has {others[0]}. "
                "Give the folder that transformers' save_pretrained wrote."
            )
        if graphs := [name for name in files if name.lower().endswith(".onnx")]:
            return ModelError(
                f"{problem}, only an ONNX export ({graphs[0]}), which needs no build. "
                "Run it as it is, or give the checkpoint that it was exported from."
            )
        if pickles := [name for name in files if name.endswith(_PICKLES)]:
            return ModelError(
                f"{problem}, only pickled weights ({pickles[0]}), which can run code when loaded. "
                "If you trust them, convert them with transformers, and give the new folder: "
                f"AutoModelForCausalLM.from_pretrained({self.name!r}).save_pretrained('converted')"
                ", and the same with AutoTokenizer."
            )
        return ModelError(f"{problem}. Give a model with safetensors weights or an ONNX file.")


def _shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(
            f"{index} has no 'weight_map' from tensors to files. Download the model again."
        )
    for name in weight_map.values():
        if (
            not isinstance(name, str)
            or not name.endswith(".safetensors")
            or set(name) & {*"/\\:\0"}
        ):
            raise ModelError(
                f"{index} names the shard {name!r}, but shards must be .safetensors files in the "
                "index's own folder. Correct the index, or download the model again."
            )
    return sorted(set(weight_map.values()))
