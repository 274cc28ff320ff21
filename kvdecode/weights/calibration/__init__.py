"""int4 that is fitted to what the model computes on sample text. The result is a built folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvdecode.errors import RequestError
from kvdecode.files import Source, cached, locate
from kvdecode.weights.built_record import RECORD_FILE
from kvdecode.weights.formats import HELD_BITS

VERSION = 3
"""Raise this when the same checkpoint and text would give other values."""
_TOO_NARROW = "already quantised to 4 bits or fewer"


@dataclass(frozen=True)
class Calibration:
    key: str
    """Identifies the sequences without the work of making them."""
    sequences: Callable[[], list[list[int]]]
    """Token ids. It is called only when there is something to build."""
    threads: int


def calibrated(source: Source, precision: str, calibration: Calibration) -> Source:
    """A built folder in the cache, so that one calibration serves every device."""
    if precision != "int4":
        raise RequestError(
            f"calibration is only for precision int4, not {precision!r}. "
            "Set precision to int4, or leave calibration out."
        )
    if source.graph is not None:
        raise _not_a_checkpoint(source, "an ONNX export")

    def make(entry: Path) -> None:
        from kvdecode.weights import built_folder, readers
        from kvdecode.weights.calibration.calibrated_weights import Calibrated
        from kvdecode.weights.calibration.threads import workers

        files = source.files()
        if RECORD_FILE in files:
            raise _not_a_checkpoint(source, "a built folder")
        if not source.has_checkpoint() and any(name.lower().endswith(".onnx") for name in files):
            raise _not_a_checkpoint(source, "an ONNX export")
        if any(scheme.bits <= 4 for scheme in readers.read_description(source)[2].schemes[:1]):
            raise _not_a_checkpoint(source, _TOO_NARROW)
        exact, folder = readers.open_weights(source, "auto")
        if HELD_BITS[exact.precision] <= HELD_BITS["int4"]:  # A GGUF's config does not show it.
            raise _not_a_checkpoint(source, _TOO_NARROW)
        readers.copy_text_files(folder, entry)
        sequences = calibration.sequences()
        with workers(calibration.threads) as run:
            built_folder.write(Calibrated(exact, sequences, run), entry, "Calibrating")

    key = {"calibration": [VERSION, calibration.key]}
    result = locate(cached(source.origin(), key, make, "calibration"))
    result.made_from = source
    return result


def _not_a_checkpoint(source: Source, kind: str) -> RequestError:
    return RequestError(
        f"{source.name} is {kind}, and calibration needs the original checkpoint. "
        "Give that, or leave calibration out."
    )
