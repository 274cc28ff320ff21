"""What the engine gains and costs: `python -m benchmarks.engine`.

The two sides of each ratio take turns, and each figure is a median.
"""

import argparse
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter

from kvdecode import LLM

_random = random.Random(0)


class Stopwatch:
    """Stands in for the native runner, and adds up the time spent inside it."""

    def __init__(self, native):
        self.native = native
        self.seconds = 0.0

    def __getattr__(self, name):
        return getattr(self.native, name)

    def step(self, *arguments):
        start = perf_counter()
        tokens = self.native.step(*arguments)
        self.seconds += perf_counter() - start
        return tokens


def fresh(length: int) -> list[int]:
    """A prompt that the prefix cache has not seen."""
    return _random.choices(range(100, 30_000), k=length)


def decode_rate(llm: LLM, streams: int, tokens: int = 48, **sampling: float) -> float:
    """Tokens a second, counted from the step in which the last stream starts."""
    for _ in range(streams):
        llm.engine.submit(fresh(16), max_tokens=tokens, ignore_eos=True, **sampling)
    started = set()
    while len(started) < streams:
        started |= {delta.request_id for delta in llm.engine.step()}
    start, made = perf_counter(), 0
    while llm.engine.pending:
        made += sum(len(delta.token_ids) for delta in llm.engine.step())
    return made / (perf_counter() - start)


def ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
    """Each side runs twice, in mirrored order, so that a drift in speed favours neither."""
    early, middle, late = first(), second() + second(), first()
    return (early + late) / middle


def top_p_over_greedy(llm: LLM) -> float:
    return ratio(
        lambda: decode_rate(llm, 64, 16, temperature=1, top_p=0.95),
        lambda: decode_rate(llm, 64, 16, temperature=0),
    )


@contextmanager
def busy_process() -> Iterator[None]:
    code = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def over_one_thread(llm: LLM, single: LLM) -> float:
    return ratio(lambda: decode_rate(llm, 1), lambda: decode_rate(single, 1))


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
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    args = parser.parse_args()

    llm = LLM(args.model, precision=args.precision, speculate=None)
    single = LLM(args.model, precision=args.precision, speculate=None, threads=1)
    for each in (llm, single):
        each.generate(fresh(16), max_tokens=8)

    def beside_a_busy_process():
        with busy_process():
            return over_one_thread(llm, single)

    def stream(prompt, **settings):
        return list(llm.stream(prompt, **settings))

    figures = {
        "16 streams over one (x)": lambda: decode_rate(llm, 16) / decode_rate(llm, 1),
        "64 streams, top-p over greedy (x)": lambda: top_p_over_greedy(llm),
        "all threads over one (x)": lambda: over_one_thread(llm, single),
        "the same beside a busy process (x)": beside_a_busy_process,
        "second turn over cold (x)": lambda: second_turn_gain(llm),
        "Python in stream (%)": lambda: python_percent(llm, stream),
        "Python in generate (%)": lambda: python_percent(llm, llm.generate),
    }
    figures = {name: measure for name, measure in figures.items() if args.only in name}
    rounds = [[measure() for measure in figures.values()] for _ in range(args.rounds)]
    for name, values in zip(figures, zip(*rounds, strict=True), strict=True):
        print(f"{name:35} {median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
