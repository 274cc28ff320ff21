"""How the CPU's speed grows with its threads: `python -m benchmarks.threads`.

The model is random weights in a published shape, so it needs no network. Each figure is a median.
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.environments import STORE
from benchmarks.shapes import SHAPES, write_checkpoint
from kvdecode import LLM
from kvdecode.cli.bench.measure import ModelSizes, measure
from kvdecode.cli.options import ModelOptions
from kvdecode.runtime.bandwidth import memory_bandwidth

_PROMPT, _BATCH = 256, 16


def _round(llm: LLM, sizes: ModelSizes) -> tuple[float, ...]:
    bandwidth = memory_bandwidth("cpu", llm.stats().threads) / 1e9
    one = measure(llm, sizes, 1, _PROMPT, 16)
    batch = measure(llm, sizes, _BATCH, 2, 4)
    return (
        one.decode_tokens_per_second,
        one.prompt_tokens_per_second,
        batch.decode_tokens_per_second,
        bandwidth,
        one.decode_gb_per_second / bandwidth,
    )


def table(model: str, precision: str, counts: list[int], rounds: int) -> None:
    """The counts take turns, so that a drift in the machine's speed affects all alike."""
    settings = {"precision": precision, "device": "cpu", "prefix_cache": False}
    sizes = ModelSizes.of(model, ModelOptions(speculate="none", **settings))
    with ExitStack() as stack:
        llms = [
            stack.enter_context(LLM(model, threads=count, speculate=None, **settings))
            for count in counts
        ]
        for llm in llms:
            measure(llm, sizes, _BATCH, 1, 1)
        turns = [[_round(llm, sizes) for llm in llms] for _ in range(rounds)]
    rows = [[*map(median, zip(*each, strict=True))] for each in zip(*turns, strict=True)]
    print(f"| Threads | One stream | Prompt of {_PROMPT} | Batch of {_BATCH} | GB/s | Share |")
    print("|---" * 6 + "|")
    for count, (*rates, bandwidth, share) in zip(counts, rows, strict=True):
        cells = (f"{rate:.1f} ({rate / rows[0][i]:.2f}x)" for i, rate in enumerate(rates))
        print(f"| {count} | {' | '.join(cells)} | {bandwidth:.0f} | {share:.0%} |", flush=True)


def main() -> None:
    usual = [count for count in (1, 2, 4, 8, 16) if count <= (os.cpu_count() or 1)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="Llama-3.2-1B", choices=SHAPES)
    parser.add_argument("--precisions", nargs="+", default=["int8"])
    parser.add_argument("--threads", nargs="+", type=int, default=usual)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.rounds, *args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    STORE.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=STORE) as model,
        TemporaryDirectory(dir=STORE) as cache,
        patch.dict(os.environ, KVDECODE_CACHE=cache),
    ):
        write_checkpoint(Path(model), SHAPES[args.shape])
        for precision in args.precisions:
            print(f"\n{args.shape}'s shape at {precision}, in tokens/s:\n", flush=True)
            table(model, precision, args.threads, args.rounds)


if __name__ == "__main__":
    main()
