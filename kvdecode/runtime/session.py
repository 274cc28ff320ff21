"""An ONNX Runtime session on a device."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kvdecode import _core
from kvdecode.errors import DeviceError, KVDecodeError, ModelError
from kvdecode.graphs.manifest import Manifest
from kvdecode.runtime import library
from kvdecode.runtime.device import Device
from kvdecode.runtime.options import Options

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|failed to allocate|ALLOC_FAILED", re.IGNORECASE)


class Session(_core.NativeSession):
    def __init__(
        self,
        graph: bytes | Path,
        threads: int,
        data_folder: Path | None = None,
        device: Device | None = None,
        *,
        optimize: bool = True,
        capture: bool = False,
        spins: bool = True,
        is_built: bool = False,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        """`data_folder` is where the external data of a graph given as bytes lies.

        On the CPU, a graph that `is_built` runs on kvdecode's threads, and any other on ONNX
        Runtime's. There it has only one kind, since the two would fight over the cores.
        """
        library.start()
        self.device = device or Device()
        config: dict[str, str | bytes] = {**(settings or {})}
        if not spins:
            config["session.force_spinning_stop"] = "1"
        if data_folder is not None:
            config["session.model_external_initializers_file_folder_path"] = bytes(data_folder)
        if self.device.gpu is not None:
            config["session.record_ep_graph_assignment_info"] = "1"
        ours = theirs = threads
        if self.device.gpu is None:
            ours, theirs = (threads, 1) if is_built else (1, threads)
        with explaining_memory(self.device):
            super().__init__(graph, ours, optimize, config, self.device.gpu, capture, theirs)

    @classmethod
    def built(
        cls,
        graph: Path,
        options: Options,
        device: Device,
        manifest: Manifest,
        changed: tuple[bytes, Path] | None = None,
    ) -> "Session":
        """A graph that kvdecode built, with capture where the provider can do that.

        `changed` is a version of it to load instead, and the folder of its data.
        """
        given, folder = changed or (graph, None)
        threads, settings = options.thread_count(), manifest.settings
        start = partial(
            cls, given, threads, folder, device, optimize=False, is_built=True, settings=settings
        )
        if manifest.capturable and device.capture:
            try:
                return start(capture=True)
            except ModelError:
                pass
        try:
            return start()
        except ModelError as error:
            if device.gpu is not None:
                raise DeviceError(f"{device.name} cannot load {graph}: {error}") from None
            raise ModelError(
                f"The built model cannot be loaded ({error}). "
                f"Delete {graph.parent} to build it again."
            ) from None

    def operators_on_cpu(self) -> set[str]:
        """For a session on a GPU, the operators that its provider did not take."""
        return {kind for kind, provider in self.placements() if provider == "CPUExecutionProvider"}


def lacks_memory(error: KVDecodeError) -> bool:
    return _OUT_OF_MEMORY.search(str(error)) is not None


@contextmanager
def explaining_memory(device: Device) -> Iterator[None]:
    try:
        yield
    except KVDecodeError as error:
        if device.gpu is None or not lacks_memory(error):
            raise
        raise DeviceError(
            f"{device.name} is out of memory. Lower kv_memory, max_length or max_batch, or load "
            f"smaller weights with precision='int8' or 'int4'. ({error})"
        ) from None
