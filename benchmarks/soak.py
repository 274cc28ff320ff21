"""Thousands of mixed requests, with cancels and errors: `python -m benchmarks.soak`.

It fails if a request does not end exactly once, if a page stays in use, or if memory grows after
the warm-up. A small cache makes it preempt requests and evict prefixes. It needs Linux.
"""

import argparse
import gc
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from benchmarks.memory import resident
from benchmarks.processes import MODEL
from kvdecode import LLM, RequestError

LENGTH = 192
PARTS = 10
WARM_UP_PARTS = 3
ALLOWED_GROWTH = 8 << 20
IN_FLIGHT = 24


def _fail(ids: list[int], logits: Any) -> None:
    if len(ids) % 5 == 0:
        raise ZeroDivisionError("a logits processor's own fault")


def _poison(ids: list[int], logits: Any) -> None:
    logits[:] = float("nan")


SETTINGS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "seed": 1},
    {"temperature": 1.2, "top_k": 30, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"logprobs": 3, "logit_bias": {7: 30.0}},
    {"stop_token_ids": range(0, 300, 3), "min_tokens": 2},
    {"overflow": "shift", "ignore_eos": True},
    {"logits_processor": _fail},
    {"logits_processor": _poison},
    {"top_p": 7},
]


class Traffic:
    def __init__(self, llm: LLM, seed: int) -> None:
        self.llm = llm
        self.endings: Counter[str] = Counter()
        self._random = random.Random(seed)
        self._open: set[int] = set()
        self._systems = [self._ids(length) for length in (0, 33, 64, 100, LENGTH - 30)]

    def run(self, count: int) -> None:
        """Make so many requests, and wait for their ends."""
        for _ in range(count):
            call = self._random.choices([self._submit, self._drop, self._converse], [18, 1, 1])[0]
            try:
                call()
            except RequestError:
                self.endings["refused"] += 1
            while len(self._open) >= IN_FLIGHT:
                self._step()
        while self.llm.engine.pending:
            self._step()

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(3, 300), k=count)

    def _prompt(self) -> list[int]:
        return self._random.choice(self._systems) + self._ids(self._random.randint(1, 36))

    def _submit(self) -> None:
        settings = self._random.choice(SETTINGS) | {"max_tokens": self._random.randint(2, 24)}
        self._open.add(self.llm.engine.submit(self._prompt(), **settings))
        if self._random.random() < 0.15:
            self.llm.engine.cancel(self._random.choice(sorted(self._open)))

    def _drop(self) -> None:
        with closing(self.llm.stream(self._prompt())) as stream:
            list(islice(stream, 2))
        self.endings["dropped stream"] += 1

    def _converse(self) -> None:
        with self.llm.context() as context:
            context.append(self._prompt())
            fork = context.fork()  # left to its finaliser
            fork.rewind(len(fork.token_ids) // 2 + 1)
            fork.generate(max_tokens=2, prompt_logprobs=0)
        self.endings["context"] += 1

    def _step(self) -> None:
        for delta in self.llm.engine.step():
            if delta.request_id not in self._open:
                raise SystemExit(f"Request {delta.request_id} went on after its end.")
            if delta.finish_reason is not None:
                self._open.remove(delta.request_id)
                self.endings[delta.finish_reason] += 1


def soak(traffic: Traffic, requests: int) -> Iterator[int]:
    """The resident bytes after each part."""
    for part in range(PARTS):
        traffic.run(requests * (part + 1) // PARTS - requests * part // PARTS)
        gc.collect()
        stats = traffic.llm.stats()
        if stats.pages_used or stats.running or stats.waiting:
            raise SystemExit(f"Something is still held while idle: {stats}")
        yield resident()
    if traffic.endings.total() != requests:
        raise SystemExit(f"Only {traffic.endings.total()} of {requests} requests ended.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--kv-memory", default="24MiB")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    limits = {"max_length": LENGTH, "max_batch": 16, "kv_memory": args.kv_memory}
    llm = LLM(args.model, precision=args.precision, speculate="ngram", **limits)
    traffic, sizes = Traffic(llm, args.seed), []
    for size in soak(traffic, args.requests):
        sizes.append(size)
        print(f"{traffic.endings.total():7} requests {size / 2**20:8.1f} MiB", flush=True)

    stats, growth = llm.stats(), max(sizes) - max(sizes[:WARM_UP_PARTS])
    print("Endings:", ", ".join(f"{n} {name}" for name, n in traffic.endings.most_common()))
    print(f"Preemptions: {stats.preemptions}. Drafted tokens: {stats.drafted_tokens}.")
    print(f"Pages: {stats.pages_cached} cached, {stats.pages - stats.pages_cached} free.")
    print(f"Growth after the warm-up: {growth / 2**20:.1f} MiB.")
    if growth > ALLOWED_GROWTH:
        raise SystemExit(f"That is more than {ALLOWED_GROWTH >> 20} MiB.")


if __name__ == "__main__":
    main()
