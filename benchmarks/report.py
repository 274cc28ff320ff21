"""The saved results of `compare`, as Markdown tables and as a plot."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import PEERS
from benchmarks.work import WORK

_LABELS = {"ours": "kvdecode"} | {name: peer.label for name, peer in PEERS.items()}


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of the paired ratios, and their range."""
    pairs = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    spread = f" ({min(pairs):.2f} to {max(pairs):.2f})" if len(pairs) > 1 else ""
    return f"{median(pairs):.2f}x{spread}"


def table(results: dict[str, Any]) -> str:
    """One table for each question."""
    rows = _rows(results)
    versions = {e: got["version"] for row in rows.values() for e, got in row["engines"].items()}
    engines = [engine for engine in _LABELS if engine in versions]
    peers, labels = engines[1:], [_LABELS[engine] for engine in engines]
    speeds, worst = [["Work", "Tokens/s", "Bandwidth", *labels[1:]]], [["Work", *labels[1:]]]
    divergences = {"": ["Precision", *labels]}
    for name, work in WORK.items():
        if row := results["rows"].get(name):
            got = row["engines"]
            rate = f"{median(got['ours']['rates']):,.0f}"
            speeds.append([work.title, rate, _share(row), *(_lead(got, p, median) for p in peers)])
            worst.append([work.title, *(_lead(got, peer, min) for peer in peers)])
            cells = (_divergence(got[engine]) if engine in got else "-" for engine in engines)
            divergences.setdefault(work.precision, [f"`{work.precision}`", *cells])
    return "\n\n".join(
        [
            f"{_setup(results)}. kvdecode's speed over each peer's, in the median round:",
            _markdown(speeds),
            "In the worst round:",
            _markdown(worst),
            "The KL divergence from fp32:",
            _markdown([*divergences.values()]),
            f"Versions: ONNX Runtime {results['onnxruntime']}, "
            + ", ".join(f"{_LABELS[engine]} {versions[engine]}" for engine in engines)
            + ".\n",
        ]
    )


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = _rows(results)
    height, most = -(-len(rows) // 2), max(len(row["engines"]) for row in rows.values())
    figure = Figure(figsize=(12, 0.5 + (0.5 + 0.3 * most) * height), layout="constrained")
    figure.suptitle(f"{_setup(results)}: tokens/s, with the KL divergence from fp32")
    for number, (title, row) in enumerate(rows.items(), 1):
        engines = row["engines"]
        speeds = [median(got["rates"]) for got in engines.values()]
        colours = ["tab:blue" if engine == "ours" else "silver" for engine in engines]
        axes = figure.add_subplot(height, 2, number, xticks=[], xlim=(0, 1.35 * max(speeds)))
        bars = axes.barh([_LABELS[engine] for engine in engines], speeds, color=colours)
        axes.bar_label(bars, [_speed(got) for got in engines.values()], padding=4)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_ylim(most - 0.4, -0.6)
        axes.spines[["top", "right", "bottom", "left"]].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(path, dpi=100)


def _rows(results: dict[str, Any]) -> dict[str, Any]:
    saved = results["rows"]
    return {work.title: saved[name] for name, work in WORK.items() if name in saved}


def _setup(results: dict[str, Any]) -> str:
    return "{model} on {hardware}, {threads} threads".format_map(results)


def _share(row: dict[str, Any]) -> str:
    if not all(bandwidths := row.get("bandwidths", [None])):
        return "-"
    pairs = zip(row["engines"]["ours"]["rates"], bandwidths, strict=True)
    share = median(rate * row["token_bytes"] / most for rate, most in pairs)
    return f"{share:.0%}"


def _divergence(got: dict[str, Any]) -> str:
    return "< 1e-5" if got["kl"] < 1e-5 else f"{got['kl']:.2g}"


def _speed(got: dict[str, Any]) -> str:
    return f"{median(got['rates']):.0f}, KL {_divergence(got)}"


def _lead(engines: dict[str, Any], peer: str, choose: Callable[[list[float]], float]) -> str:
    if peer not in engines:
        return "-"
    pairs = zip(engines["ours"]["rates"], engines[peer]["rates"], strict=True)
    return f"{choose([ours / theirs for ours, theirs in pairs]):.2f}x"


def _markdown(lines: list[list[str]]) -> str:
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
