"""The rows of the comparison."""

import random
from dataclasses import dataclass

from benchmarks.processes import Worker


def random_ids(count: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 30_000), k=count)


@dataclass(frozen=True)
class Streams:
    """Equal prompts. The rate is that of reading them if `tokens` is 1, else that of decoding."""

    title: str
    precision: str
    batch: int = 1
    prompt: int = 16
    tokens: int = 33
    resumes: bool = False
    """Every round has the same prompt, and an engine reads it only once."""

    @property
    def length(self) -> int:
        return self.prompt + self.tokens

    def rounds(self, wanted: int) -> int:
        return wanted

    def runs_on(self, peer: str) -> bool:
        return True

    def rate(self, worker: Worker, turn: int) -> float:
        if self.resumes:
            prompt = random_ids(self.prompt, self)
            first, total = worker.call("resume", prompt=prompt, tokens=self.tokens)
        else:
            prompts = [random_ids(self.prompt, (self, turn, row)) for row in range(self.batch)]
            first, total = worker.call("generate", prompts=prompts, tokens=self.tokens)
        if self.tokens == 1:
            return self.batch * self.prompt / first
        return self.batch * (self.tokens - 1) / (total - first)


@dataclass(frozen=True)
class Requests:
    """Mixed lengths behind one system prompt. The rate is new tokens over the whole time."""

    title: str
    job: str
    precision: str = "int8"
    batch: int = 32
    system: int = 512
    most: int = 40
    """Tokens in a request's own prompt, and in its reply."""
    reply: int | None = None
    """If given, every reply has so many tokens."""

    @property
    def length(self) -> int:
        return self.system + 2 * self.most

    def rounds(self, wanted: int) -> int:
        """One takes as long as several of any other row."""
        return min(wanted, 3)

    def runs_on(self, peer: str) -> bool:
        return self.job == "serve" or peer == "genai"

    def rate(self, worker: Worker, turn: int) -> float:
        lengths = random.Random(0)
        sizes = [lengths.randint(8, self.most) for _ in range(self.batch)]
        prompts = [random_ids(size, (turn, row)) for row, size in enumerate(sizes)]
        tokens = [self.reply or lengths.randint(8, self.most) for _ in prompts]
        system = random_ids(self.system, (self, turn))
        return sum(tokens) / worker.call(self.job, system=system, prompts=prompts, tokens=tokens)


@dataclass(frozen=True)
class Beams:
    """The rate is that of the best beam's new tokens, over the whole time."""

    title: str
    precision: str = "int8"
    batch: int = 4
    """The width."""
    prompt: int = 64
    tokens: int = 48

    @property
    def length(self) -> int:
        return self.prompt + self.tokens

    def rounds(self, wanted: int) -> int:
        return wanted

    def runs_on(self, peer: str) -> bool:
        return peer == "genai"

    def rate(self, worker: Worker, turn: int) -> float:
        prompt = random_ids(self.prompt, (self, turn))
        return self.tokens / worker.call(
            "beams", prompt=prompt, width=self.batch, tokens=self.tokens
        )


Work = Streams | Requests | Beams
WORK: dict[str, Work] = {
    "auto": Streams("One stream, unquantised", "auto"),
    "int8": Streams("One stream, int8", "int8"),
    "int4": Streams("One stream, int4", "int4"),
    "long": Streams("After 2,048 tokens, int8", "int8", prompt=2048, tokens=17, resumes=True),
    "prompt": Streams("Prompt of 512, int8", "int8", prompt=512, tokens=1),
    "batch": Streams("Batch of 16, int8", "int8", batch=16, prompt=6, tokens=17),
    "requests": Requests("32 requests, one system prompt, int8", "serve"),
    "padded": Requests("The same, the peer in padded batches", "serve_batched"),
    "labels": Requests(
        "1,000 rows, one instruction, int8", "serve", batch=1000, system=500, most=20, reply=2
    ),
    "beams": Beams("Beam search of width 4, int8"),
}
WARM_UP = Streams("Warm-up", "", prompt=8, tokens=4)
