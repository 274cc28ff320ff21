"""How time and memory grow at ten times the usual size: `python -m benchmarks.sizes`.

Each job runs in a process of its own. It needs Linux, and a model that takes 8,000 tokens.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

from benchmarks import memory
from benchmarks.processes import MODEL
from benchmarks.work import random_ids
from kvdecode import LLM, ContextOverflowError


def read_prompt(llm: LLM, size: int) -> None:
    llm.generate(random_ids(size, 0), max_tokens=1)


def score_prompt(llm: LLM, size: int) -> None:
    llm.score(random_ids(size, 0))


def queue_prompts(llm: LLM, size: int) -> None:
    llm.generate_batch([random_ids(2, row) for row in range(size)], max_tokens=1)


def refuse_text(llm: LLM, size: int, chat: bool = False) -> None:
    text = "Many words make a long text. " * (size // 29)
    try:
        llm.generate([{"role": "user", "content": text}] if chat else text)
    except ContextOverflowError:
        return
    raise SystemExit("The prompt was not refused.")


def refuse_message(llm: LLM, size: int) -> None:
    refuse_text(llm, size, chat=True)


JOBS = {
    "Read a prompt of {:,} tokens": (read_prompt, 800),
    "Score a prompt of {:,} tokens": (score_prompt, 800),
    "Queue and run {:,} prompts": (queue_prompts, 1000),
    "Refuse a text of {:,} bytes": (refuse_text, 1_000_000),
    "Refuse a message of {:,} bytes": (refuse_message, 1_000_000),
}


def cost(args: argparse.Namespace, title: str, size: int) -> tuple[float, int]:
    """Seconds, and the bytes by which the peak exceeds what a warm model holds."""
    llm = LLM(args.model, precision=args.precision, speculate=None)
    llm.generate("Hello", max_tokens=2)
    memory.reset_peak()
    before, start = memory.resident(), perf_counter()
    JOBS[title][0](llm, size)
    return perf_counter() - start, memory.peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default="int8")
    args = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for title, (_, usual) in JOBS.items():
            for size in (usual, 10 * usual):
                seconds, grown = pool.submit(cost, args, title, size).result()
                print(f"{title.format(size):40} {seconds:7.2f} s {grown / 1e6:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
