"""Trying a model on a device, with ever safer settings until it is right, and noting the result."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from kvdecode import runtime
from kvdecode.check.agreement import Agreement, Reference, compare
from kvdecode.check.candidate import VERSION, Candidate, T
from kvdecode.check.plan import Plan
from kvdecode.errors import DeviceError, KVDecodeError, ModelError
from kvdecode.files import recall, remember
from kvdecode.progress import progress
from kvdecode.runtime.session import explaining_memory, lacks_memory
from kvdecode.runtime.versions import versions

_CHEAP_WORK = 1e9
"""Up to so many parameters for a token, the reference takes seconds even for a long prompt."""
_ADVICE = "`kvdecode doctor --check MODEL` tries again, and prints a report for a bug."


class MismatchError(DeviceError):
    """No setting makes the device compute this model rightly."""


@dataclass(frozen=True)
class Trial:
    device: str
    change: str
    """From the settings that were asked for, in words."""
    phases: list[Agreement] = field(default_factory=list)
    replays: int = 0
    """The runs that went through a captured graph."""
    error: str | None = None
    """Why it did not open, or did not run."""

    @property
    def fault(self) -> str | None:
        return self.error or next((str(each) for each in self.phases if not each.passed), None)


@dataclass(frozen=True)
class _Verdict:
    settings: runtime.GpuSettings
    """Those that passed."""
    fault: str | None
    """Of those that were asked for."""


class _NoReferenceError(ModelError):
    """That is no fault of the device's."""


def open_checked(
    first: Candidate[T],
    prepare: Callable[[runtime.Device], Candidate[T]],
    options: runtime.Options,
    *,
    may_retype: bool,
    audit: list[Trial] | None = None,
) -> T:
    """The `first`, or else what `prepare` gives for safer settings, with a warning.

    An `audit` gets every trial. It asks for the full check, on any device, whatever is noted.
    """
    device = first.device
    if audit is None and (device.gpu is None or not device.checks):
        return first.open()
    key = {
        "check": VERSION,
        "of": [first.model, first.version],
        "on": versions(device),
        "with": [asdict(device.settings), may_retype],
        "sizes": [options.max_length, options.max_batch, options.kv_memory, options.kv_dtype],
    }

    def with_settings(settings: runtime.GpuSettings) -> Candidate[T]:
        is_first = settings == device.settings
        return first if is_first else prepare(replace(device, **asdict(settings)))

    verdict = None
    with suppress(msgspec.ValidationError):
        verdict = msgspec.convert(recall(key), _Verdict) if audit is None else None
    if verdict is not None:
        opened = with_settings(verdict.settings).open()
    else:
        remember(key, {}, first.model)  # A device that fails is tried afresh at every load.
        try:
            with progress(f"Checking {device.name} against the CPU", None):
                opened, verdict = _Ladder(first, options, audit).climb(with_settings, may_retype)
        except _NoReferenceError as error:
            if audit is not None:
                raise
            warnings.warn(f"{error} It runs on {device.name} unchecked.", stacklevel=2)
        if verdict is None:
            return first.open()
        remember(key, asdict(verdict), first.model)
    if verdict.fault:
        warnings.warn(
            f"{device.name} runs {first.model} {_change(device.settings, verdict.settings)}, "
            f"because it is wrong otherwise ({verdict.fault}). {_ADVICE}",
            stacklevel=2,
        )
    return opened


class _Ladder:
    def __init__(
        self, first: Candidate[Any], options: runtime.Options, audit: list[Trial] | None
    ) -> None:
        self._first, self._options, self._is_audit = first, options, audit is not None
        self._trials = [] if audit is None else audit
        self._manifest = first.manifest()
        self._is_fresh = self._is_audit

    def climb(
        self, candidate: Callable[[runtime.GpuSettings], Candidate[T]], may_retype: bool
    ) -> tuple[T, _Verdict]:
        device = self._first.device
        if opened := self._attempt(candidate(device.settings)):
            return opened, _Verdict(device.settings, None)
        failed, tried = self._trials[-1], []
        for settings in dict.fromkeys(self._safer(failed, may_retype)):
            tried.append(change := _change(device.settings, settings))
            try:
                if opened := self._attempt(candidate(settings)):
                    return opened, _Verdict(settings, failed.fault)
            except KVDecodeError as error:  # It cannot be built, or does not fit.
                self._trials.append(Trial(device.name, change, error=str(error)))
        others = f" It is also wrong, or fails, {'; '.join(tried)}." if tried else ""
        raise MismatchError(
            f"{device.name} does not compute {self._first.model} rightly ({failed.fault})."
            f"{others} {_ADVICE}"
        )

    def _safer(self, failed: Trial, may_retype: bool) -> Iterator[runtime.GpuSettings]:
        """Each change alone, so that no more speed is lost than must be, and then all together."""
        device, asked = self._first.device, self._first.device.settings
        if self._manifest is None or device.gpu is None:
            return
        ((dtype, signature),) = self._manifest.graphs.items()
        plain: dict[str, Any] = {}
        if asked.capture and self._manifest.capturable:
            plain["capture"] = False
        if asked.fused and device.is_cuda:
            plain["fused"] = False
        if asked.form is None and signature.layout == "paged":
            plain["form"] = "shared"
        types: list[dict[str, Any]] = []
        if may_retype and device.is_ampere:  # bf16 has the wider range, and fp16 the finer steps.
            types.append({"dtype": "bf16" if dtype == "fp16" else "fp16"})
        alone = [{name: value} for name, value in plain.items()]
        overflows = dtype == "fp16" and any(each.error is None for each in failed.phases)
        ordered = types + alone if overflows else alone + types
        for changes in filter(None, [*ordered, plain, *(plain | each for each in types)]):
            yield replace(asked, **changes)

    def _attempt(self, candidate: Candidate[T]) -> T | None:
        """A runner that fails is freed. Lack of memory is no verdict, and is raised."""
        device = candidate.device
        trial = Trial(device.name, _change(self._first.device.settings, device.settings))
        try:
            opened = candidate.open()
        except DeviceError as error:
            if candidate.folder is None or lacks_memory(error):
                raise
            self._trials.append(replace(trial, error=str(error)))
            return None
        with ExitStack() as failure:
            failure.callback(opened.runner.close)
            self._trials.append(trial := self._judged(trial, candidate, opened))
            if trial.fault:
                return None
            failure.pop_all()
        return opened

    def _judged(self, trial: Trial, candidate: Candidate[T], opened: T) -> Trial:
        runner, manifest = opened.runner, self._manifest
        is_long = self._is_audit or (manifest is not None and manifest.work <= _CHEAP_WORK)
        plan = Plan.of(runner, opened.tokenizer, is_long=is_long)
        long = plan.long(runner, opened.tokenizer) if candidate.device.is_cuda else None
        before = runner.session.captured_runs
        with explaining_memory(candidate.device):
            try:
                found = plan.run(runner)
                if long:
                    prompted, decoded = (
                        long.run(runner, long.as_prompts(runner.limits)),
                        long.run(runner),
                    )
            except (DeviceError, ModelError) as error:
                if lacks_memory(error):
                    raise
                return replace(trial, error=f"a step fails: {error}")
        # Every build has the same values, so the first one's reference serves them all.
        source = self._first if candidate.folder else candidate
        try:
            reference = source.reference(plan, runner, self._options, fresh=self._is_fresh)
        except (ModelError, MemoryError, OSError) as error:
            raise _NoReferenceError(
                f"The CPU cannot give a reference for {source.model}: {str(error) or 'no memory.'}"
            ) from error
        if not (reference.logits < np.inf).all():
            raise _NoReferenceError(f"Even on the CPU, {source.model} gives NaN or infinity.")
        self._is_fresh = False
        replays = runner.session.captured_runs - before
        phases = compare(plan, found, reference)
        if long:  # Both sides have rounding errors.
            phases += compare(long, decoded, Reference(prompted, 1.5 * reference.tolerance))
        return replace(trial, phases=phases, replays=replays)


def _change(asked: runtime.GpuSettings, used: runtime.GpuSettings) -> str:
    words = {
        "capture": "without capture",
        "fused": "without fused operators",
        "form": f"in the {used.form} form",
        "dtype": f"in {used.dtype}",
    }
    changed = (text for name, text in words.items() if getattr(asked, name) != getattr(used, name))
    return " and ".join(changed)
