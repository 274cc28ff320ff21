"""The runner for a model that kvdecode built."""

import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kvdecode import platforms
from kvdecode.graphs.manifest import WEIGHTS_FILE, Manifest, graph_file
from kvdecode.runtime.dense import DenseRunner
from kvdecode.runtime.device import Device
from kvdecode.runtime.mapped import MappedFiles
from kvdecode.runtime.options import Options
from kvdecode.runtime.paged import PagedRunner
from kvdecode.runtime.runner import Identity, Runner
from kvdecode.runtime.session import Session
from kvdecode.runtime.warm_up import warmed_up
from kvdecode.weights.low_rank import Unmerged


def open_built(
    folder: Path,
    options: Options,
    device: Device | None = None,
    owner: Runner | None = None,
    *,
    fast_words: bool = False,
    adapters: Sequence[Unmerged] = (),
) -> Runner:
    """With an `owner`, which is another build of the model on the CPU, the two share its KV.

    With `fast_words`, quantised weights get a cache of 16-bit integers by default.
    """
    manifest, device = Manifest.read(folder), device or Device()
    possible = [*manifest.graphs]
    if fast_words and manifest.precision.startswith("int"):
        possible.sort(key=lambda name: name != "int16")
    kv_dtype = options.choose_kv_dtype(possible)
    signature, identity = (
        manifest.graphs[kv_dtype],
        Identity(manifest.precision, manifest.fingerprint),
    )
    graph = graph_file(folder, kv_dtype)
    if adapters:
        from kvdecode.graphs.adapters import adapted  # It imports `onnx`.

        with adapted(graph, signature, adapters) as (changed, data_folder, signature, tidy):
            session = Session.built(graph, options, device, manifest, (changed, data_folder))
        if platforms.PINS_OPEN_FILES:
            weakref.finalize(session, tidy)
    else:
        session = Session.built(graph, options, device, manifest)
    if signature.layout != "paged":
        return warmed_up(
            partial(DenseRunner, signature, [session], identity=identity), options, device
        )
    paged = partial(
        PagedRunner, signature, session, identity=identity, work=manifest.work, owner=owner
    )
    runner = warmed_up(paged, options, device)
    if device.gpu is None:
        runner.mapped = MappedFiles([folder / WEIGHTS_FILE], manifest.digest)
    return runner
