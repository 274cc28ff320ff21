"""A model that is ready to open on a device, and where its right logits come from."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import msgspec
import numpy as np

from kvdecode import runtime
from kvdecode.check.agreement import Reference
from kvdecode.check.plan import Plan
from kvdecode.files import Origin, recall, remember
from kvdecode.graphs.manifest import Manifest
from kvdecode.text import Tokenizer
from kvdecode.weights.low_rank import Unmerged

if TYPE_CHECKING:
    from kvdecode.weights.interface import Weights

VERSION = 2
"""Raise it when the plan, the reference or the tolerance changes, so that all is checked again."""

_MARGIN = 4
_LEAST, _MOST = 0.02, 0.3
"""Bounds on a built model's tolerance. Another token's logits are further off than the second."""


class Opened(Protocol):
    @property
    def runner(self) -> runtime.Runner: ...
    @property
    def tokenizer(self) -> Tokenizer | None: ...


T = TypeVar("T", bound=Opened)


@dataclass(frozen=True)
class Candidate(Generic[T]):
    """It has a `folder` and `weights` if kvdecode built its graph, and otherwise `on_cpu`."""

    device: runtime.Device
    open: Callable[[], T]
    origin: Callable[[], Origin]
    folder: Path | None = None
    weights: Callable[[], "Weights"] | None = None
    """With the values that were packed into the folder."""
    on_cpu: Callable[[runtime.Options], runtime.Runner] | None = None
    adapters: Sequence[Unmerged] = ()

    @cached_property
    def model(self) -> str:
        return self.origin().model

    @cached_property
    def version(self) -> str:
        """It changes with the weights' values. A cache entry's name covers how it was built."""
        base = self.folder.name if self.folder else self.origin().version
        return "+".join([base, *(adapter.digest for adapter in self.adapters)])

    def manifest(self) -> Manifest | None:
        return Manifest.read(self.folder) if self.folder else None

    def reference(
        self, plan: Plan, runner: runtime.Runner, options: runtime.Options, *, fresh: bool
    ) -> Reference:
        """It is noted, so another driver, setting or size of cache costs only the steps."""
        built = self.manifest()
        kind = [
            built and built.precision,
            self.device.gpu is None,
            *(a.digest for a in self.adapters),
        ]
        key = {"reference for": self.model, "kind": kind, "plan": [plan.sequences, plan.places]}
        note = None
        with suppress(msgspec.ValidationError):
            note = msgspec.convert({} if fresh else recall(key), _Note)
        if note is None or note != note.sealed(self.version):
            note = self._computed(plan, options).sealed(self.version)
            remember(key, msgspec.to_builtins(note), self.model)
        logits = np.frombuffer(note.logits, "<f4").reshape(len(plan.places), -1)
        if self.weights is None:
            return Reference(logits, _export_tolerance(runner))
        margin = _MARGIN * _coarseness(runner)
        tolerance = min(max(margin * note.usual, _LEAST), _MOST)
        outlier = None if note.worst is None else max(_MARGIN * tolerance, margin * note.worst)
        return Reference(logits, tolerance, outlier)

    def _computed(self, plan: Plan, options: runtime.Options) -> "_Note":
        if self.weights is not None:
            from kvdecode.check.numpy_reference import reference

            logits, usual, worst = reference(
                self.weights(), plan, options.thread_count(), self.adapters
            )
            return _Note(logits.astype("<f4").tobytes(), usual, worst)
        assert self.on_cpu is not None
        length = max(map(len, plan.sequences))
        small = runtime.Options(device="cpu", max_length=length, threads=options.threads)
        with closing(self.on_cpu(small)) as other:
            return _Note(plan.run(other, plan.one_by_one()).astype("<f4").tobytes())


@dataclass(frozen=True)
class _Note:
    logits: bytes
    usual: float = 0.0
    worst: float | None = None
    """How far bf16 moves a row."""
    seal: str = ""

    def sealed(self, version: str) -> "_Note":
        """A damaged note, or one of other weights, must not condemn a device."""
        content = [VERSION, version, self.logits, self.usual, self.worst]
        return replace(self, seal=hashlib.sha256(msgspec.json.encode(content)).hexdigest())


def _coarseness(runner: runtime.Runner) -> float:
    """A bound on its rounding error, as a multiple of bf16's."""
    if runner.device == "cpu":  # Beside quantised weights, it rounds inputs to 8 bits.
        return 3 if runner.precision.startswith("int") or runner.kv_dtype == "int8" else 1
    # fp16 is eight times finer, but WebGPU and the quantised kernels also add up in it.
    return 0.25 if runner.device != "webgpu" and runner.precision == "fp16" else 1


def _export_tolerance(runner: runtime.Runner) -> float:
    """The CPU computes an fp16 graph mostly in float32, and may round the inputs of quantised
    matrices to 8 bits. CUDA multiplies float32 with fp16's ten bits.
    """
    if runner.signature.shares_scales:
        return 0.7
    if runner.precision not in ("fp32", "fp16"):
        return _MOST
    is_single = runner.precision == "fp32" and runner.kv_dtype in ("fp32", "none")
    return _LEAST if is_single and not runner.device.startswith("cuda") else 0.1
