"""What the engine gains and costs: `python -m benchmarks.engine`.

The two sides of each ratio take turns, and each figure is a median.
"""

import argparse
import random
from collections.abc import Callable
from statistics import median
from time import perf_counter

from kvdecode import LLM

_random = random.Random(0)


class Stopwatch:
    """Stands in for the native runner, and adds up the time spent inside it."""

    def __init__(self, native):
        self.native = native
        self.seconds = 0.0

    def step(self, rows):
        start = perf_counter()
        tokens = self.native.step(rows)
        self.seconds += perf_counter() - start
        return tokens


def fresh(length: int) -> list[int]:
    """A prompt that the prefix cache has not seen."""
    return _random.choices(range(100, 30_000), k=length)


def decode_rate(llm: LLM, streams: int) -> float:
    """Tokens a second, counted from the step in which the last stream starts."""
    for _ in range(streams):
        llm.engine.submit(fresh(16), max_tokens=48, ignore_eos=True)
    started = set()
    while len(started) < streams:
        started |= {delta.request_id for delta in llm.engine.step()}
    start, tokens = perf_counter(), 0
    while llm.engine.pending:
        tokens += len(llm.engine.step())
    return tokens / (perf_counter() - start)


def second_turn_gain(llm: LLM) -> float:
    """Time to the first token of a prompt when it is cold, over that when 2,000 are history."""
    cold = llm.generate(fresh(2_020), max_tokens=1).time_to_first_token
    history = fresh(1_990)
    history += llm.generate(history, max_tokens=10, ignore_eos=True).token_ids
    return cold / llm.generate(history + fresh(20), max_tokens=1).time_to_first_token


def python_percent(llm: LLM, call: Callable[..., object]) -> float:
    runner = llm._loop.runner
    runner.native = watch = Stopwatch(runner.native)
    start = perf_counter()
    call(fresh(16), max_tokens=128, ignore_eos=True)
    wall = perf_counter() - start
    runner.native = watch.native
    return 100 * (1 - watch.seconds / wall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    llm = LLM(args.model, precision=args.precision)
    llm.generate(fresh(16), max_tokens=8)

    def stream(prompt, **settings):
        return list(llm.stream(prompt, **settings))

    figures = {
        "16 streams over one (x)": lambda: decode_rate(llm, 16) / decode_rate(llm, 1),
        "second turn over cold (x)": lambda: second_turn_gain(llm),
        "Python in stream (%)": lambda: python_percent(llm, stream),
        "Python in generate (%)": lambda: python_percent(llm, llm.generate),
    }
    rounds = [[measure() for measure in figures.values()] for _ in range(args.rounds)]
    for name, values in zip(figures, zip(*rounds, strict=True), strict=True):
        print(f"{name:26} {median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
