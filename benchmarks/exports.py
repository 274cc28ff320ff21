"""The same export in kvdecode and in its usual loop: `python -m benchmarks.exports`."""

import argparse
from statistics import median

from benchmarks.compare import take_turns
from benchmarks.processes import MODEL, PEERS, converted, start
from benchmarks.report import ratio
from benchmarks.work import WARM_UP, Streams
from kvdecode import LLM
from kvdecode.runtime.machine import usable_cores

# The peer that makes and runs each, its model and precision, and the long context.
EXPORTS = {
    "genai-int4": ("genai", MODEL, "int4", 2048),
    "genai-int8": ("genai", MODEL, "int8", 2048),
    "optimum": ("optimum", MODEL, "auto", 2048),
    "optimum-gpt2": ("optimum", "openai-community/gpt2", "auto", 900),
}
_SHORT = 16


def _measure(name: str, rounds: int, threads: int) -> None:
    peer, model, precision, long = EXPORTS[name]
    folder = str(converted(peer, model, precision))
    with LLM(folder, device="cpu", threads=threads, speculate=None) as llm:
        if llm.stats().runner != "paged":
            raise SystemExit(f"It was not rewritten. See `kvdecode inspect {folder}`.")
    with (
        start("ours", folder, "auto", threads) as rewritten,
        start("ours", folder, "auto", threads, rewrite=False) as unchanged,
        start(peer, model, precision, threads) as theirs,
    ):
        workers = {"rewritten": rewritten, peer: theirs, "unchanged": unchanged}
        for worker in workers.values():
            WARM_UP.rate(worker, 0)
        for length in (_SHORT, long):
            work = Streams("", precision, prompt=length, tokens=25, resumes=True)
            on, other, off = take_turns(work, workers, rounds).values()
            cells = [name, length, f"{median(other):.1f}, {PEERS[peer].label}"]
            for ours in (on, off):
                cells += [f"{median(ours):.1f}", ratio(ours, other)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", nargs="+", default=list(EXPORTS), choices=EXPORTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    print("| Export | After | Peer, tokens/s | Rewritten | Ratio | `rewrite=False` | Ratio |")
    print("|---" * 7 + "|")
    for name in args.exports:
        _measure(name, args.rounds, args.threads)


if __name__ == "__main__":
    main()
