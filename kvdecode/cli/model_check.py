"""`kvdecode doctor --check`: a model on a device, in a report that can be pasted into a bug."""

import os
import re
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kvdecode import runtime
from kvdecode.check import Agreement, Trial
from kvdecode.cli.bench.measure import Figures, ModelSizes, measure
from kvdecode.cli.loading import load_runner
from kvdecode.cli.options import ModelOptions
from kvdecode.cli.printing import size
from kvdecode.errors import DeviceError, ModelError, NumericsError
from kvdecode.runtime.bandwidth import memory_bandwidth, rated_bandwidth
from kvdecode.runtime.versions import versions

_VARIABLES = ("KVDECODE_CAPTURE", "KVDECODE_GPU_RUNNER", "KVDECODE_ISA", "CUDA_VISIBLE_DEVICES")
_CONTEXT, _TOKENS, _BATCH, _ROUNDS = 16, 32, 8, 3
_FLAT_BYTES = 16 << 20
_SLASH = r"[/\\]+"


def run(model: str, options: ModelOptions) -> dict[str, Any]:
    usual, trials = asdict(ModelOptions()), list[Trial]()
    given = {name: value for name, value in asdict(options).items() if value != usual[name]}
    facts: dict[str, Any] = {
        "model": model,
        "options": given | {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        **dict.fromkeys(["versions", "runs_as", "speed", "memory", "error"]),
    }
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            facts["versions"] = versions(runtime.open_device(options.device))
            sizes = ModelSizes.closing(load_runner(model, options, trials))
            device = trials[-1].device  # With "auto", the GPU may have failed.
            timed = replace(options, device=device, prefix_cache=False, speculate="none")
            facts |= _measured(model, timed, sizes)
        except (DeviceError, ModelError, NumericsError) as error:
            facts["error"] = str(error)
    return facts | {
        "trials": [asdict(trial) | {"passed": not trial.fault} for trial in trials],
        "warnings": [*dict.fromkeys(str(each.message) for each in caught)],
        "passed": not facts["error"] and not any(trial.fault for trial in trials),
    }


def _measured(model: str, options: ModelOptions, sizes: ModelSizes) -> dict[str, Any]:
    gauge = runtime.open_device(options.device).gpu
    batches = {1, min(_BATCH, sizes.limits.max_batch)}
    runs: dict[int, list[Figures]] = {
        batch: [] for batch in sorted(batches) if not sizes.obstacle(batch, _CONTEXT, _TOKENS)
    }
    levels = []
    with options.load(model) as llm:
        stats = llm.stats()
        shown = ("device", "runner", "precision", "kv_dtype", "threads")
        facts: dict[str, Any] = {"runs_as": {name: getattr(stats, name) for name in shown}}
        if not runs:
            return facts
        for _ in range(1 + _ROUNDS):  # The first may allocate, compile and capture.
            for batch, figures in runs.items():
                figures.append(measure(llm, sizes, batch, _CONTEXT, _TOKENS))
            free = gauge.free_memory() if gauge else None
            used = None if free is None else -free
            levels.append((figures[-1].peak_memory_bytes, used, llm.stats().kv_allocations))
    peak = rated_bandwidth(stats.device) or memory_bandwidth(stats.device, stats.threads)
    best = {b: max(each[1:], key=lambda it: it.decode_gb_per_second) for b, each in runs.items()}
    facts["speed"] = {
        "bandwidth_gb_per_second": peak and peak / 1e9,
        "rows": [
            {
                "batch": batch,
                "decode_tokens_per_second": it.decode_tokens_per_second,
                "bandwidth_share": peak and 1e9 * it.decode_gb_per_second / peak,
            }
            for batch, it in best.items()
        ],
    }
    host, device, allocations = (
        None if first is None or last is None else last - first
        for first, last in zip(levels[0], levels[-1], strict=True)
    )
    facts["memory"] = {
        "tokens": _ROUNDS * _TOKENS * sum(runs),
        "host_growth_bytes": host,
        "device_growth_bytes": device,
        "new_kv_allocations": allocations,
        "flat": not allocations and max(host or 0, device or 0) <= _FLAT_BYTES,
    }
    return facts


def lines(facts: dict[str, Any]) -> dict[str, list[str]]:
    runs_as = "{precision} weights, {kv_dtype} KV, the {runner} runner, on {device}"
    return {
        "Model": [facts["model"], *(f"{k}={v}" for k, v in facts["options"].items())],
        "Versions": [f"{name}: {value}" for name, value in (facts["versions"] or {}).items()],
        "Agreement": [line for trial in facts["trials"] for line in _trial(trial)],
        "Runs with": [runs_as.format_map(facts["runs_as"])] if facts["runs_as"] else [],
        "Speed": _speed(facts["speed"]) if facts["speed"] else ["not measured"],
        "Growth": [_memory(facts["memory"]) if facts["memory"] else "not measured"],
        "Warnings": facts["warnings"],
        "Error": [facts["error"]] if facts["error"] else [],
        "Result": [_result(facts)],
    }


def without_private(facts: Any, model: str) -> Any:
    """The same, without home folders, URLs, and the folders above a local model."""
    if isinstance(facts, dict):
        return {name: without_private(value, model) for name, value in facts.items()}
    if isinstance(facts, list):
        return [without_private(value, model) for value in facts]
    if not isinstance(facts, str):
        return facts
    text, path = re.sub(r"\w+://\S+", "URL", facts), Path(model)
    hidden = {os.path.expanduser("~"): "~"}  # noqa: PTH111 (Path's raises without a home)
    if os.path.lexists(model):
        hidden |= {str(each.parent): "..." for each in (path.absolute(), path.resolve())}
    for folder in sorted(hidden.keys() - {"/", "~"}, key=len, reverse=True):
        # Windows takes either slash and any case, and a quoted path has its backslashes doubled.
        spelled = _SLASH.join(map(re.escape, re.split(_SLASH, folder)))
        text = re.sub(rf"(?i)(?<![\w.]){spelled}(?![\w-])", hidden[folder], text)
    return re.sub(rf"(\b\w:)?{_SLASH}(home|Users){_SLASH}[^/\\\s]+", "~", text)


def _trial(trial: dict[str, Any]) -> list[str]:
    title = f"{trial['device']} {trial['change'] or 'as asked'}, {trial['replays']} replays"
    phases = [Agreement(**each) for each in trial["phases"]]
    return [
        f"{title}: {'right' if trial['passed'] else 'WRONG'}",
        *(f"  {'ok' if each.passed else 'WRONG':5}  {each}" for each in phases),
        *([f"  {trial['error']}"] if trial["error"] else []),
    ]


def _speed(speed: dict[str, Any]) -> list[str]:
    def share(row: dict[str, Any]) -> str:
        if row["bandwidth_share"] is None:
            return "share of the bandwidth unknown"
        return f"{row['bandwidth_share']:.0%} of {speed['bandwidth_gb_per_second']:.1f} GB/s"

    return [
        f"batch {row['batch']}: {row['decode_tokens_per_second']:.1f} tokens/s, {share(row)}"
        for row in speed["rows"]
    ]


def _memory(memory: dict[str, Any]) -> str:
    host, device = (
        "unknown" if count is None else f"+{size(max(count, 0))}"
        for count in (memory["host_growth_bytes"], memory["device_growth_bytes"])
    )
    return (
        f"memory {'stayed flat' if memory['flat'] else 'GREW'} over {memory['tokens']} tokens: "
        f"host {host}, GPU {device}, {memory['new_kv_allocations']} new KV allocations"
    )


def _result(facts: dict[str, Any]) -> str:
    if facts["passed"]:
        return "passed"
    if not (right := [each for each in facts["trials"] if each["passed"]]) or facts["error"]:
        return "FAILED"
    return f"FAILED as asked, but right on {right[0]['device']} {right[0]['change']}".rstrip()
