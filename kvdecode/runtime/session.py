"""An ONNX Runtime session of a foreign graph."""

from pathlib import Path

from kvdecode import _core
from kvdecode.runtime import library


class Session(_core.Session):
    def __init__(self, graph: bytes | Path, threads: int, data_folder: Path | None = None) -> None:
        """`data_folder` is where the external data of a graph given as bytes lies."""
        library.start()
        config = {}
        if data_folder is not None:
            config["session.model_external_initializers_file_folder_path"] = bytes(data_folder)
        super().__init__(_core.SessionSettings(graph, threads, optimize=True, config=config))
