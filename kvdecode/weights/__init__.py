"""A model's values: their formats, their readers, quantising, and the folders that users keep.

Every start imports this module, so it imports the readers only when there is something to read.
"""

from pathlib import Path

from kvdecode.files import Source, Watch
from kvdecode.weights.adapters.source import find_tuned
from kvdecode.weights.built_record import check_precision_name
from kvdecode.weights.calibration import Calibration, calibrated
from kvdecode.weights.footprint import DeviceMemory, check_fits

__all__ = ["Calibration", "DeviceMemory", "build", "calibrated", "check_fits", "find_tuned"]


def build(
    source: Source, output: Path, precision: str, calibration: Calibration | None = None
) -> None:
    """Write a self-contained, device-neutral folder, which can be a source in its turn."""
    from kvdecode.weights import built_folder, readers

    check_precision_name(precision)
    watch = Watch(source.local_files())
    with built_folder.replacing(output) as staging:
        if calibration is not None:
            source = calibrated(source, precision, calibration)
        weights, folder = readers.open_weights(source, precision)
        readers.copy_text_files(folder, staging)
        built_folder.write(weights, staging)
        watch.check()
