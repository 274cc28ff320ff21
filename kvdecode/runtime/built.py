"""The runner for a built model: `paged`, or `shared` on a GPU that cannot capture that."""

from pathlib import Path

from kvdecode.graphs.manifest import GpuTarget, Manifest
from kvdecode.graphs.signature import Cache, Call, Input, Signature
from kvdecode.runtime.device import Device
from kvdecode.runtime.export import ExportRunner
from kvdecode.runtime.options import Options
from kvdecode.runtime.paged import PagedRunner
from kvdecode.runtime.runner import DTYPES, Runner
from kvdecode.runtime.session import Session

_SHARED_INPUTS = (
    Input(name="input_ids", role="ids", dtype="int32", axes=("batch", "new")),
    Input(name="position_ids", role="positions", dtype="int32", axes=("batch", "new")),
    Input(name="last_positions", role="total_length", dtype="int32", axes=("batch",), offset=-1),
    Input(name="capacity", role="capacity", dtype="int32", axes=(1,)),
    Input(name="first_result", role="first_result", dtype="int32", axes=(1,)),
)


def open_built(folder: Path, options: Options, device: Device, target: GpuTarget | None) -> Runner:
    manifest = Manifest.read(folder)
    if target is None or manifest.form == "paged":
        return PagedRunner(folder, options, device, target)

    caches = tuple(
        Cache(
            past=f"past.{layer}.{kind}",
            present=f"present.{layer}.{kind}",
            dtype=DTYPES[target.dtype],
            shape=(1, manifest.kv_heads, 1, manifest.head_size),
            batch_axis=0,
            time_axis=2,
        )
        for layer in range(manifest.layers)
        for kind in ("key", "value")
    )
    signature = Signature(
        layout="shared",
        caches=caches,
        call=Call(inputs=_SHARED_INPUTS, output="logits"),
        width=manifest.vocab_size,
        max_length=manifest.max_length,
        short_length=manifest.short_length,
        continues_with_many=True,
        batches=True,
    )
    graph = folder / manifest.graphs[target.dtype]
    session = Session.built(graph, options, device, manifest.capturable)
    return ExportRunner(
        signature,
        session,
        None,
        options,
        precision=manifest.precision,
        fingerprint=manifest.fingerprint,
    )
