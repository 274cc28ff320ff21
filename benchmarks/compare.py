"""Tokens per second beside onnxruntime-genai: `python -m benchmarks.compare`.

The engines take turns within one run, and the figure to quote is the median of the paired ratios.
"""

import argparse
import random
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median

from benchmarks.processes import STORE, Worker
from kvdecode import hub
from kvdecode.runtime.machine import usable_cores


@dataclass(frozen=True)
class Work:
    batch: int
    prompt: int
    tokens: int

    def rate(self, worker: Worker) -> float:
        """Prompt tokens a second if only one token is asked for, else decoded tokens a second."""
        ids = random.Random(0)
        prompts = [ids.choices(range(100, 30_000), k=self.prompt) for _ in range(self.batch)]
        first, total = worker.call("generate", prompts=prompts, tokens=self.tokens)
        if self.tokens == 1:
            return self.batch * self.prompt / first
        return self.batch * (self.tokens - 1) / (total - first)


WORK = {
    "decode": Work(batch=1, prompt=16, tokens=128),
    "prompt": Work(batch=1, prompt=512, tokens=1),
    "long": Work(batch=1, prompt=2048, tokens=64),
    "batch": Work(batch=16, prompt=16, tokens=32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8", choices=["auto", "int8", "int4"])
    parser.add_argument("--work", nargs="+", default=["decode"], choices=WORK)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    shared = {"precision": args.precision, "threads": args.threads}
    checkpoint = str(hub.locate(args.model).checkpoint())
    export = STORE / f"genai-{args.model.replace('/', '-')}-{args.precision}"
    with ExitStack() as stack:
        ours = stack.enter_context(closing(Worker("ours", model=args.model, **shared)))
        peer = stack.enter_context(
            closing(Worker("genai", model=checkpoint, folder=str(export), **shared))
        )
        for worker in (ours, peer):
            Work(batch=1, prompt=16, tokens=8).rate(worker)
        for name in args.work:
            pairs = [(WORK[name].rate(ours), WORK[name].rate(peer)) for _ in range(args.rounds)]
            ratios = [mine / theirs for mine, theirs in pairs]
            mine, theirs = map(median, zip(*pairs, strict=True))
            print(
                f"{name:7} kvdecode {mine:5.0f}  onnxruntime-genai {theirs:5.0f}  "
                f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
