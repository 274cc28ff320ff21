"""The command: its options, and the order of its measurements."""

import importlib.util
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from kvdecode.cli.bench import report
from kvdecode.cli.options import Model, ModelOptions
from kvdecode.cli.printing import AsJson, show_json
from kvdecode.errors import RequestError
from kvdecode.files.atomic import atomic_file
from kvdecode.progress import progress

_PLOT_FORMATS = ("png", "svg", "pdf")


def bench(
    model: Model,
    *,
    batch: Annotated[str, Option(help="Batch sizes, with commas between them.")] = "1,4,16",
    context: Annotated[str, Option(help="Prompt lengths, with commas between them.")] = "16,512",
    tokens: Annotated[int, Option(min=1, help="Tokens to time in each sequence.")] = 32,
    plot: Annotated[Path | None, Option(help="Also draw a .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
    options: ModelOptions,
) -> None:
    """Measure a model's speed and memory, over batch sizes and context lengths."""
    cases = list(product(_numbers("--context", context), _numbers("--batch", batch)))
    if options.speculate == "auto":  # Drafts say nothing on random tokens.
        options = replace(options, speculate="none")
    with ExitStack() as stack:
        # The file is opened first, so that a bad path does not cost a whole run.
        kind = _plot_format(plot) if plot else ""
        draft = stack.enter_context(atomic_file(plot)) if plot else None
        facts = _run(model, replace(options, prefix_cache=False), cases, tokens)
        if as_json:
            show_json(facts)
        else:
            report.show_table(facts)
        if draft:
            report.draw(facts, draft, kind)


def _numbers(option: str, text: str) -> list[int]:
    try:
        numbers = sorted({int(part) for part in text.split(",")})
    except ValueError:
        numbers = [0]
    if numbers[0] < 1:
        raise RequestError(f"{option} takes whole numbers from 1, such as 1,4,16, not {text!r}.")
    return numbers


def _plot_format(path: Path) -> str:
    if (kind := path.suffix[1:].lower()) not in _PLOT_FORMATS:
        raise RequestError(f"--plot is {path}. Name a .png, .svg or .pdf file.")
    if importlib.util.find_spec("matplotlib") is None:
        raise RequestError('--plot needs matplotlib. Run: pip install "kvdecode[bench]"')
    return kind


def _run(
    model: str, options: ModelOptions, cases: list[tuple[int, int]], tokens: int
) -> dict[str, Any]:
    from kvdecode.cli.bench.measure import ModelSizes, measure, shares
    from kvdecode.runtime.bandwidth import arithmetic_of, arithmetic_peak, memory_bandwidth

    footprint = ModelSizes.of(model, options)
    obstacles = {(c, b): footprint.obstacle(b, c, tokens) for c, b in cases}
    skipped = [f"batch {b} at context {c}: {why}" for (c, b), why in obstacles.items() if why]
    if len(skipped) == len(cases):
        raise RequestError(f"Cannot run {skipped[0]}. Lower --context, --tokens or --batch.")
    for line in skipped:
        echo(f"Skipping {line}.", err=True)
    cases = [case for case in cases if not obstacles[case]]

    rows = []
    with options.load(model) as llm, progress("Measuring", len(cases)) as advance:
        stats = llm.stats()
        bandwidth = memory_bandwidth(stats.device, stats.threads)
        arithmetic = arithmetic_of(stats.precision, footprint.words)
        peak = arithmetic_peak(stats.device, stats.threads, arithmetic)
        for context, batch in cases:
            # A new shape may allocate, or capture a graph, in its first steps.
            measure(llm, footprint, batch, min(context, 16), min(tokens, 2))
            figures = measure(llm, footprint, batch, context, tokens)
            case = {"batch": batch, "context": context}
            rows.append(case | asdict(figures) | shares(figures, footprint, bandwidth, peak))
            advance(1)
    shown = ("runner", "device", "precision", "kv_dtype", "threads")
    return {
        "model": model,
        **{name: getattr(stats, name) for name in shown},
        "weight_bytes": footprint.weight_bytes,
        "kv_bytes_per_token": footprint.token_bytes,
        "state_bytes_per_sequence": footprint.state_bytes,
        "bandwidth_gb_per_second": bandwidth / 1e9 if bandwidth else None,
        "arithmetic": arithmetic if peak else None,
        "peak_gops": peak / 1e9 if peak else None,
        "tokens": tokens,
        "rows": rows,
        "skipped": skipped,
    }
