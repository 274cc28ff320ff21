"""Unchanged exports in kvdecode and in their usual loop: `python -m benchmarks.exports`."""

import argparse
from statistics import median

from benchmarks.compare import take_turns
from benchmarks.processes import MODEL, PEERS, converted, start
from benchmarks.report import ratio
from benchmarks.work import WARM_UP, Streams
from kvdecode.runtime.machine import usable_cores

EXPORTS = {
    "gpt2": ("optimum", "openai-community/gpt2", "auto"),
    "smollm": ("optimum", MODEL, "auto"),
    "genai": ("genai", MODEL, "int4"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", nargs="+", default=list(EXPORTS), choices=EXPORTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    print("| Export | After | kvdecode, tokens/s | Peer | Ratio |\n|---|---|---|---|---|")
    for peer, model, precision in map(EXPORTS.get, args.exports):
        folder = str(converted(peer, model, precision))
        with (
            start("ours", folder, "auto", args.threads, rewrite=False) as ours,
            start(peer, model, precision, args.threads) as theirs,
        ):
            WARM_UP.rate(ours, 0)
            WARM_UP.rate(theirs, 0)
            for length in (16, 900):
                work = Streams("", precision, prompt=length, tokens=25, resumes=True)
                mine, other = take_turns(work, {"ours": ours, peer: theirs}, args.rounds).values()
                print(
                    f"| {model}, by {peer} | {length} | {median(mine):.1f} "
                    f"| {median(other):.1f}, {PEERS[peer].label} | {ratio(mine, other)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
