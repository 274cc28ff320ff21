"""From a foreign export to a built model with the same weights, where that can be shown right.

Opening one that is in the cache imports nothing else from this folder, and reads no graph.
"""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.files.export import CONVERTIBLE, Export
from kvdecode.exports.files.identity import findings_key, origin, stored_precision
from kvdecode.exports.rewriting.refusal import RefusalError, require
from kvdecode.exports.rewriting.verdict import Verdict
from kvdecode.files import Origin, cached
from kvdecode.graphs import manifest
from kvdecode.graphs.manifest import GpuTarget

if TYPE_CHECKING:
    from kvdecode.exports.rewriting.building import Rewriter
    from kvdecode.weights.interface import Weights

__all__ = ["RefusalError", "Rewritten", "rewrite"]

_VERSION = 2
"""Raise it when what is understood changes, so that older verdicts are not used."""


@dataclass(frozen=True)
class Rewritten:
    folder: Path
    note: str
    why_limited: str
    weights: Callable[[], "Weights"]
    """Reads the values that the folder was built from."""


def rewrite(
    export: Export, precision: str, options: runtime.Options, device: runtime.Device
) -> Rewritten:
    """Raises `RefusalError` if the export has to run as it is.

    The model with the export's own values is always made, because the probe can judge only that.
    """
    stored = stored_precision(export.graph)
    precision = stored if precision == "auto" else precision
    target = _target(stored, precision, device) if device.gpu else None

    @functools.cache
    def rewriter() -> "Rewriter":
        from kvdecode.exports.rewriting.building import Rewriter

        return Rewriter(export, options.thread_count())

    source = origin(export)
    key = findings_key() | {"rewritten": _VERSION, "version": manifest.VERSION}
    folder = _cached(source, key, "rewrite", lambda entry: rewriter().write_exact(entry))
    verdict = Verdict.read(folder)
    require(verdict.accepted, verdict.note)
    require(
        verdict.longest is None or (options.max_length or 0) <= verdict.longest,
        verdict.why_limited.removesuffix(".")
        or f"it states no limit, and was checked only up to {verdict.longest} tokens",
    )
    if is_converted := precision != stored or target is not None:
        key |= {"precision": precision, "target": target and asdict(target)}
        kind = f"rewrite to {precision}" + " for a GPU" * bool(target)
        folder = _cached(source, key, kind, lambda to: rewriter().write_as(to, precision, target))
    note = f"Rewritten. In {stored}, a probe showed {verdict.note}. {verdict.why_limited}"

    def weights() -> "Weights":
        return rewriter().weights(precision if is_converted else "auto", rotates=target is None)

    return Rewritten(folder, note.rstrip(), verdict.why_limited, weights)


def _cached(
    source: Origin, key: dict[str, object], kind: str, make: Callable[[Path], None]
) -> Path:
    try:
        return cached(source, key, make, kind)
    except ModelError as error:
        if isinstance(error.__cause__, OSError):
            raise RefusalError(f"the model cache cannot be written ({error.__cause__})") from error
        raise


def _target(stored: str, precision: str, device: runtime.Device) -> GpuTarget:
    require(stored in CONVERTIBLE, f"{stored} weights are repacked only for the CPU")
    dtype: Literal["fp16", "bf16"] = "bf16" if precision == "bf16" else "fp16"
    target = device.target(dtype)
    require(
        precision in (target.dtype, "int8", "int6", "int4"),
        f"on {device.name} that takes precision {target.dtype}, int8, int6 or int4, "
        f"not {precision}",
    )
    return target
