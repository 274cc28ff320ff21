"""The saved results of `compare`, as a Markdown table and as a plot."""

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
    rows = _rows(results)
    versions = {e: got["version"] for row in rows.values() for e, got in row["engines"].items()}
    engines = [engine for engine in _LABELS if engine in versions]
    lines = [["Work", "Share of bandwidth", *map(_LABELS.get, engines)]]
    lines.append(["---"] * len(lines[0]))
    for title, row in rows.items():
        lines.append([title, _share(row), *(_cell(row["engines"], engine) for engine in engines)])
    return "\n".join(
        [
            f"{_setup(results)}. Each cell has the median tokens/s, the KL divergence from fp32,",
            "and kvdecode's speed over that peer's: the median and the range of the rounds.",
            "",
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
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
    return f"{share:.0%} of {median(bandwidths) / 1e9:.0f} GB/s"


def _speed(got: dict[str, Any]) -> str:
    divergence = "< 1e-5" if got["kl"] < 1e-5 else f"{got['kl']:.2g}"
    return f"{median(got['rates']):.0f}, KL {divergence}"


def _cell(engines: dict[str, Any], engine: str) -> str:
    if engine not in engines:
        return "-"
    if engine == "ours":
        return _speed(engines[engine])
    return (
        f"{_speed(engines[engine])}<br>{ratio(engines['ours']['rates'], engines[engine]['rates'])}"
    )
