"""The int4 build that drafts for a wider one, and the process that makes it in the background.

That process runs this module. It has the lowest priority, no terminal and no network, and it may
outlive its parent, so that programs that end sooner than it does get a copy too.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from kvdecode.after_fork import no_fork
from kvdecode.errors import ModelError
from kvdecode.files import Source, cache, locate, notes, recall, remember
from kvdecode.graphs import entry_key, manifest, prepare
from kvdecode.graphs.manifest import Manifest
from kvdecode.weights.built_record import RECORD_FILE
from kvdecode.weights.formats import INT4, PRECISIONS

_LEAST_BYTES = 1 << 29
"""Of weights in a step. A smaller model waits less for them, and its copy errs more often."""
_MEMORY_SHARE = 0.75
_SPARE_DISK = 2 << 30


class LowBitCopy:
    def __init__(self, source: Source, original: Manifest) -> None:
        self.original = original
        self._source = source
        self._bits = PRECISIONS[original.precision].stored_bits
        self._size = original.parameters * (INT4.stored_bits + 0.5) / 8  # with a wider embedding
        self._is_started = False

    def obstacle(self) -> str | None:
        """Why there can be none."""
        if self._bits <= INT4.stored_bits:
            return "the model's weights are no wider than that"
        if self._bits < 16 and _is_built(self._source):
            return "this built folder is already quantised"
        return None

    def pays(self) -> bool:
        """With experts, the tokens of a draft share few weights, and so cost nearly a step each."""
        model = self.original
        is_dense = model.work == model.parameters
        return self._bits >= 16 and is_dense and model.weight_bytes >= _LEAST_BYTES

    def fits_beside(self, kv_bytes: int, memory: int) -> bool:
        weights = self.original.parameters * self._bits / 8
        return weights + self._size + kv_bytes <= _MEMORY_SHARE * memory

    def find(self) -> Path | None:
        return cache.find(self._source.origin(), _key(self._source))

    def make(self) -> Path:
        return _make(self._source)

    def make_in_background(self) -> None:
        """Start to, unless it has before, or the process would be in vain."""
        if self._is_started:
            return
        self._is_started = True
        origin, root = self._source.origin(), notes.location()
        # A program that embeds Python would be started again itself.
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        if (
            not (is_python and os.access(root, os.W_OK))
            or shutil.disk_usage(root).free < self._size + _SPARE_DISK
            or origin.version in recall(_failure(origin.model))
            or cache.is_being_built(origin, _key(self._source))
        ):
            return
        _start([origin.model, origin.version, self._source.revision or ""], root)


def _start(arguments: list[str], cache_folder: Path) -> None:
    settings = {
        "KVDECODE_CACHE": str(cache_folder),
        "HF_HUB_OFFLINE": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, map(str, sys.path))),
    }
    flags, group = 0, None
    if sys.platform == "win32":
        flags = subprocess.IDLE_PRIORITY_CLASS | subprocess.CREATE_NO_WINDOW
    else:  # Out of a Ctrl-C's reach. In a session of its own, Linux might ignore its priority.
        group = 0
    with no_fork:  # A child would keep open the pipe whose end `Popen` waits for.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            process_group=group,
            creationflags=flags,
        )
    if sys.platform != "win32":
        os.setpriority(os.PRIO_PROCESS, process.pid, 19)
    threading.Thread(target=process.wait, name="kvdecode-copy", daemon=True).start()


def _is_built(source: Source) -> bool:
    return RECORD_FILE in source.files()


def _key(source: Source) -> dict[str, object]:
    """A checkpoint's copy is the build that precision int4 loads."""
    if _is_built(source):
        return entry_key(source, "auto") | {"copy": "int4"}
    return entry_key(source, "int4")


def _make(source: Source) -> Path:
    if not _is_built(source):
        return prepare(source, "int4")

    def make(entry: Path) -> None:
        from kvdecode.graphs import cpu
        from kvdecode.weights import readers
        from kvdecode.weights.requantised import Requantised

        cpu.write(Requantised(readers.open_weights(source, "auto")[0], "int4"), entry)

    return cache.cached(source.origin(), _key(source), make, "int4")


def _failure(model: str) -> dict[str, object]:
    return {"no copy of": model, "version": manifest.VERSION}


def _main(model: str, version: str, revision: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding removes what it has written.
    source = locate(model, revision or None)
    if source.origin().version != version:  # Its entry would replace those of the loaded version.
        return
    try:
        _make(source)
    except ModelError as error:
        if error.__cause__ is None:  # The weights are at fault, not the disk or the hub cache.
            remember(_failure(model), {version: str(error)}, model)
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
