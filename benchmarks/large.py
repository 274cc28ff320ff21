"""A random checkpoint of Phi-3-mini's shape, beside a small model: `python -m benchmarks.large`.

It reports the builder's peak memory, and the share of the memory's bandwidth that decoding reaches.
It needs Linux, 9 GB of memory and 16 GB of disk, which it frees again.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

from benchmarks.environments import STORE
from benchmarks.processes import MODEL
from benchmarks.shapes import SHAPES, write_checkpoint
from benchmarks.startup import largest_tensor
from kvdecode import LLM
from kvdecode.cli.bench.measure import Figures, ModelSizes, measure, peak_memory
from kvdecode.cli.options import ModelOptions
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.runtime import has_fast_words
from kvdecode.runtime.bandwidth import memory_bandwidth
from kvdecode.runtime.machine import usable_cores

PHI3_MINI = SHAPES["Phi-3-mini"]
PROMPT_TOKENS = 16


def build(model: str, precision: str) -> tuple[float, int]:
    """Seconds, and the peak resident bytes of the process, which should be a new one."""
    start = perf_counter()
    prepare(locate(model), precision, fast_words=has_fast_words())
    return perf_counter() - start, peak_memory()


def compare(models: dict[str, str], precision: str, args: argparse.Namespace) -> None:
    """The models and the bandwidth test take turns, so that a drift affects all alike."""
    settings = {"precision": precision, "device": "cpu", "threads": args.threads}
    footprints = {name: ModelSizes.of(at, ModelOptions(**settings)) for name, at in models.items()}
    figures: dict[str, list[Figures]] = {name: [] for name in models}
    bandwidths = []
    with ExitStack() as stack:
        llms = {
            name: stack.enter_context(LLM(at, speculate=None, **settings))
            for name, at in models.items()
        }
        for llm in llms.values():
            llm.generate([0], max_tokens=2, ignore_eos=True)
        for _ in range(args.rounds):
            bandwidths.append(memory_bandwidth("cpu", args.threads) / 1e9)
            for name, llm in llms.items():
                figures[name].append(measure(llm, footprints[name], 1, PROMPT_TOKENS, args.tokens))
    for name, rounds in figures.items():
        rate = median(each.decode_tokens_per_second for each in rounds)
        shares = [f.decode_gb_per_second / most for f, most in zip(rounds, bandwidths, strict=True)]
        print(
            f"  {name}: {rate:.1f} tokens/s, {median(shares):.0%} "
            f"({min(shares):.0%} to {max(shares):.0%}) of {median(bandwidths):.0f} GB/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=PHI3_MINI["num_hidden_layers"])
    parser.add_argument("--precisions", nargs="+", default=["auto", "int4"])
    parser.add_argument("--small", default=MODEL, help="The model to compare with.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    STORE.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=STORE) as work:
        large = f"{work}/checkpoint"
        Path(large).mkdir()
        parameters = write_checkpoint(Path(large), PHI3_MINI | {"num_hidden_layers": args.layers})
        print(f"{parameters / 1e9:.2f} billion parameters, {args.threads} threads")
        bound, peaks = 1e9 + 3 * largest_tensor(large), []
        for precision in args.precisions:
            with (
                TemporaryDirectory(dir=work) as cache,
                patch.dict(os.environ, KVDECODE_CACHE=cache),
            ):
                with ProcessPoolExecutor(1, get_context("spawn")) as child:
                    seconds, peak = child.submit(build, large, precision).result()
                peaks.append(peak)
                memory = f"{peak / 1e6:.0f} MB of at most {bound / 1e6:.0f}"
                print(f"{precision}: built in {seconds:.0f} s, {memory}", flush=True)
                compare({"Phi-3-mini's shape": large, args.small: args.small}, precision, args)
    if max(peaks) > bound:
        sys.exit("The builder took more memory than its bound.")


if __name__ == "__main__":
    main()
