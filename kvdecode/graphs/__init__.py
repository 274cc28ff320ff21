"""From a model's weights to a cached graph that is ready to run.

Every start imports this module, so it imports the rest only when there is something to build.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kvdecode.errors import DeviceError
from kvdecode.files import Source, cached, recall, remember
from kvdecode.graphs import manifest
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.weights.built_record import RECORD_FILE, BuiltRecord, check_precision_name
from kvdecode.weights.formats import HELD_BITS

if TYPE_CHECKING:
    from kvdecode.weights.interface import Weights


def prepare(
    source: Source,
    precision: str,
    target: GpuTarget | None = None,
    *,
    fast_words: bool = False,
    meanwhile: Callable[["Weights"], AbstractContextManager[object]] = nullcontext,
) -> Path:
    """The cache entry with the model's manifest, graphs, packed weights and text files.

    They are for the CPU, unless there is a `target`. `fast_words` says that the CPU multiplies
    16-bit integers faster than floats, so that 16-bit floats are packed as those. Any packing for
    the CPU happens within `meanwhile`.
    """
    key = entry_key(source, precision, target)
    if words := fast_words and target is None and key["precision"] in ("auto", "fp16", "bf16"):
        key["words"] = True

    def make(entry: Path) -> None:
        from kvdecode.graphs import cpu, gpu
        from kvdecode.weights import readers

        weights, folder = readers.open_weights(source, precision, rotates=target is None)
        if target is None:
            with meanwhile(weights):
                cpu.write(weights, entry, words=words)
        else:
            gpu.write(weights, target, entry)
        readers.copy_text_files(folder, entry)
        if precision == "auto":
            _note_precision(source, weights.precision)

    kind = f"calibrated {precision}" if source.made_from else precision
    return cached(source.origin(), key, make, f"{kind} for a GPU" if target else kind)


def entry_key(source: Source, precision: str, target: GpuTarget | None = None) -> dict[str, object]:
    check_precision_name(precision)
    key: dict[str, object] = {"precision": precision, "version": manifest.VERSION}
    if target is not None:
        _check_on_gpu(precision, target.dtype)
        key["target"] = asdict(target)
    if record := _local_record(source, precision):
        key |= {"precision": record.precision, "fingerprint": record.fingerprint}
    return key


def stored_dtype(source: Source, precision: str) -> Literal["fp16", "bf16"]:
    """The 16-bit type that is nearest to the model's values. Quantisation scales are fp16."""
    check_precision_name(precision)
    if record := _local_record(source, precision):
        precision = record.precision
    elif precision == "auto":
        precision = _stored_precision(source)
    return "bf16" if precision == "bf16" else "fp16"


def _local_record(source: Source, precision: str) -> BuiltRecord | None:
    if source.folder is None or not (source.folder / RECORD_FILE).exists():
        return None
    record = BuiltRecord.read(source.folder)
    record.check_precision(precision, source.name)
    return record


def _stored_precision(source: Source) -> str:
    origin = source.origin()
    known = recall({"precision of": origin.model}).get(origin.version)
    if known in [*HELD_BITS]:
        return str(known)
    from kvdecode.weights import readers

    weights, _ = readers.open_weights(source, "auto")
    _note_precision(source, weights.precision)
    return weights.precision


def _note_precision(source: Source, precision: str) -> None:
    origin = source.origin()
    remember({"precision of": origin.model}, {origin.version: precision}, origin.model)


def _check_on_gpu(precision: str, dtype: str) -> None:
    if precision not in ("auto", dtype, "int8", "int6", "int4"):
        raise DeviceError(
            f"precision is {precision}, but this GPU computes in {dtype}. "
            f"Use precision auto, {dtype}, int8, int6 or int4, or device cpu."
        )
