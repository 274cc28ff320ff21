"""Whether a model's weights fit a device's memory, judged before any work."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvdecode.errors import ModelError
from kvdecode.files import Source, recall, remember
from kvdecode.gguf_files import GgufSource
from kvdecode.weights.adapters.source import Adapted
from kvdecode.weights.built_record import RECORD_FILE, check_precision_name
from kvdecode.weights.formats import BF16, HELD_BITS, PRECISIONS, Format
from kvdecode.weights.quantiser_files import may_be_quantised

if TYPE_CHECKING:
    from kvdecode.models.spec import Spec

_SHARE = 0.9
"""The rest is for the KV cache, the activations and the program."""
_NARROWER = ("bf16", "int8", "int6", "int4")
_CONFIG_TYPES = {"float32": "fp32", "float16": "fp16"}


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    size: int

    def holds(self, weight_bytes: float) -> bool:
        return weight_bytes <= _SHARE * self.size

    def refusal(
        self, model: str, precision: str, sizes: Mapping[str, float], start: str = "Use"
    ) -> ModelError:
        """`sizes` has the bytes at each precision. `start` begins the advice."""
        fitting = (name for name in _NARROWER if self.holds(sizes[name]))
        if best := next(fitting, None):
            cure = f"{start} precision {best}, which takes {_shown(sizes[best])}."
        else:
            cure = f"Even int4 takes {_shown(sizes['int4'])}: use a smaller model or more memory."
        return ModelError(
            f"{model} is too big for this machine: at precision {precision} its weights take "
            f"{_shown(sizes[precision])}, and the {self.device} has {_shown(self.size)} of "
            f"memory. {cure}"
        )


def check_fits(source: Source, precision: str, memory: DeviceMemory) -> None:
    """Only a GGUF's weights are downloaded. A model that has fitted before costs little."""
    check_precision_name(precision)
    rotates = memory.device == "cpu"
    if source.folder is None:
        key = {"footprint of": source.name, "rotates": rotates}
        version = source.origin().version
        if (sizes := recall(key).get(version)) is None:
            remember(key, {version: (sizes := _sizes(source, rotates))}, source.name)
    elif memory.holds(_most_bytes(source)):
        return
    else:
        sizes = _sizes(source, rotates)
    if not memory.holds(sizes[precision]):
        is_built = RECORD_FILE in source.files()
        start = "Build it again from its checkpoint, at" if is_built else "Use"
        raise memory.refusal(source.name, precision, sizes, start)


def _most_bytes(source: Source) -> int:
    """No precision more than doubles a float, but 2 bits can become 32."""
    stored = sum(file.stat().st_size for file in source.local_files() if file.is_file())
    return stored * (16 if may_be_quantised(source) else 2)


def _sizes(source: Source, rotates: bool) -> dict[str, float]:
    """The weights' bytes at each precision, `auto` included."""
    from kvdecode.weights import readers, tensor_files
    from kvdecode.weights.quantised_formats import expected_formats

    if isinstance(source, Adapted):  # Merging widens a quantised base.
        readers.read_description(source)
        sizes = _sizes(source.base, rotates)
        return sizes | {"auto": max(sizes["auto"], sizes["fp16"])}
    if isinstance(source, GgufSource):
        return _gguf_sizes(source, rotates)
    record, config, architecture = readers.read_description(source)
    if record is not None:
        stored = record.precision
    elif source.folder is not None:
        counts: Counter[str] = Counter()
        for tensor in tensor_files.open_checkpoint(source.checkpoint()).values():
            counts[tensor.dtype] += tensor.size
        stored = str(
            tensor_files.FLOAT_CODES[max(tensor_files.FLOAT_CODES, key=counts.__getitem__)]
        )
    else:
        stored = _CONFIG_TYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "bf16")
    sizes = {name: _weight_bytes(architecture.spec, name, rotates) for name in PRECISIONS}
    if (schemes := architecture.schemes) and (record is None or stored not in sizes):
        kept = expected_formats(architecture.spec, schemes)
        own = "auto" if schemes[0].packing == "fp8" else "int4" if schemes[0].bits <= 4 else "int8"
        return sizes | dict.fromkeys(
            ("auto", own), _weight_bytes(architecture.spec, "auto", rotates, kept)
        )
    if stored not in sizes:  # It was built from a GGUF file.
        return sizes | {"auto": sizes["int4"] * HELD_BITS[stored] / HELD_BITS["int4"]}
    return sizes | {"auto": sizes[stored]}


def _gguf_sizes(source: GgufSource, rotates: bool) -> dict[str, float]:
    from kvdecode.weights.readers import open_weights

    weights, _ = open_weights(source, "auto")
    stored = {name: weights.format(name) for name in weights.spec.shapes()}
    sizes = {n: _weight_bytes(weights.spec, n, rotates, stored) for n in ("auto", *PRECISIONS)}
    return (
        sizes
        if weights.precision.startswith(("fp", "bf"))
        else sizes | {weights.precision: sizes["auto"]}
    )


def _weight_bytes(
    spec: "Spec", precision: str, rotates: bool, stored: Mapping[str, Format] | None = None
) -> float:
    from kvdecode.models.spec import HEAD
    from kvdecode.weights.conversion import format_at, unrotated

    shapes = spec.shapes()
    formats = {
        name: format_at(precision, spec, name, (stored or {}).get(name, BF16), spec.tied)
        for name in shapes
    }
    if not rotates:
        formats = {name: unrotated(format) for name, format in formats.items()}
    if spec.tied and formats[HEAD] == formats["embedding.weight"]:
        del shapes[HEAD]
    return sum(math.prod(shape) * formats[name].stored_bits for name, shape in shapes.items()) / 8


def _shown(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
