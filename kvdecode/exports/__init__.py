"""From a foreign ONNX export to a runner. Importing this does not import `onnx`."""

from typing import TYPE_CHECKING

from kvdecode import runtime
from kvdecode.exports.files.export import Export

if TYPE_CHECKING:
    from kvdecode.exports.probing.opening import Opened

__all__ = ["Export", "open_export"]


def open_export(export: Export, options: runtime.Options, device: runtime.Device) -> "Opened":
    """Find out how to call the export, or recall it, and start its runner."""
    from kvdecode.exports.probing import opening

    return opening.open_export(export, options, device)
