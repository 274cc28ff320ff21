"""The figures as a table, and as a plot."""

from collections.abc import Callable, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from typer import echo

from kvdecode.cli.printing import show_lines, size

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "batch": ("batch", str),
    "context": ("context", str),
    "prompt_tokens_per_second": ("prompt t/s", "{:.0f}".format),
    "prompt_peak_share": ("of peak", "{:.0%}".format),
    "first_token_ms": ("first ms", "{:.0f}".format),
    "decode_tokens_per_second": ("decode t/s", "{:.1f}".format),
    "decode_peak_share": ("of peak", "{:.0%}".format),
    "inter_token_p50_ms": ("p50 ms", "{:.2f}".format),
    "inter_token_p99_ms": ("p99 ms", "{:.2f}".format),
    "decode_gb_per_second": ("GB/s", "{:.1f}".format),
    "bandwidth_share": ("of bandwidth", "{:.0%}".format),
    "peak_memory_bytes": ("memory", size),
}
_PANELS = {
    "prompt_tokens_per_second": "Prompt, tokens/s",
    "decode_tokens_per_second": "Decoding, tokens/s",
    "decode_gb_per_second": "Memory read in decoding, GB/s",
}


def show_table(facts: Mapping[str, Any]) -> None:
    bandwidth, peak = facts["bandwidth_gb_per_second"], facts["peak_gops"]
    kv = f"{size(facts['kv_bytes_per_token'])} of {facts['kv_dtype']} KV for each cached token"
    if state := facts["state_bytes_per_sequence"]:
        kv += f". It also reads and writes {size(state)} of state for each sequence"
    unknown = "not measured on this device"
    show_lines(
        {
            "Model": _setup(facts),
            "A step reads": f"{size(facts['weight_bytes'])} of weights, and {kv}",
            "Bandwidth": f"{bandwidth:.1f} GB/s" if bandwidth else unknown,
            "Arithmetic peak": f"{peak:.0f} GOPS in {facts['arithmetic']}" if peak else unknown,
        }
    )
    echo()
    columns = [
        [title, *("-" if row[key] is None else show(row[key]) for row in facts["rows"])]
        for key, (title, show) in _COLUMNS.items()
    ]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    for line in zip(*padded, strict=True):
        echo("  ".join(line))


def draw(facts: Mapping[str, Any], path: Path, kind: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(_setup(facts).encode(errors="replace").decode(), parse_math=False)
    batches = sorted({row["batch"] for row in facts["rows"]})
    for number, (key, title) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), number, title=title, xlabel="Batch size")
        for context, rows in groupby(facts["rows"], itemgetter("context")):
            points = zip(*map(itemgetter("batch", key), rows), strict=True)
            axes.plot(*points, marker="o", label=f"context of {context}")
        if key == "decode_gb_per_second" and (peak := facts["bandwidth_gb_per_second"]):
            axes.axhline(peak, color="grey", linestyle="--", label="measured bandwidth")
        axes.set_xscale("log")
        axes.set_xticks(batches, list(map(str, batches)))
        axes.minorticks_off()
        axes.set_ylim(0, 1.1 * axes.dataLim.ymax)
        axes.legend()
    figure.savefig(path, format=kind, dpi=120)


def _setup(facts: Mapping[str, Any]) -> str:
    return "{model}: {precision}, {runner} runner, {device}, {threads} threads".format_map(facts)
