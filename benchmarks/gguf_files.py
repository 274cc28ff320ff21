"""The same GGUF files in kvdecode and in llama.cpp: `python -m benchmarks.gguf_files FILE...`."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.compare import take_turns
from benchmarks.processes import Worker, start
from benchmarks.report import ratio
from benchmarks.work import WARM_UP, Streams
from kvdecode.graphs.manifest import Manifest
from kvdecode.loading import load
from kvdecode.runtime import Options
from kvdecode.runtime.machine import usable_cores


def _measure(file: Path, rounds: int, threads: int, prompt: int) -> None:
    loaded = load(file, Options(device="cpu"))
    loaded.runner.close()
    size = Manifest.read(loaded.files[0]).weight_bytes / file.stat().st_size
    with (
        tempfile.TemporaryDirectory() as folder,
        start("ours", str(file), "auto", threads) as ours,
        Worker("llama") as theirs,
    ):
        Path(folder, "model.gguf").symlink_to(file.resolve())
        theirs.call("load", folder=folder, threads=threads)
        workers = {"ours": ours, "llama": theirs}
        for worker in workers.values():
            WARM_UP.rate(worker, 0)
        cells = [file.name, f"{size:.2f}x"]
        for work in (Streams("", "auto"), Streams("", "auto", prompt=prompt, tokens=1)):
            rates, other = take_turns(work, workers, rounds).values()
            cells += [f"{median(rates):.0f}", ratio(rates, other)]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    print("| File | Bytes read, over its size | One stream | Ratio | Prompt | Ratio |")
    print("|---" * 6 + "|")
    for file in args.files:
        _measure(file, args.rounds, args.threads, args.prompt)


if __name__ == "__main__":
    main()
