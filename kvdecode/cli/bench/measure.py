"""Timing one batch size at one context length."""

import random
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

from kvdecode import runtime
from kvdecode.cli.loading import load_runner
from kvdecode.cli.options import ModelOptions
from kvdecode.exports.files.onnx_file import data_files
from kvdecode.graphs.manifest import Manifest
from kvdecode.llm import LLM
from kvdecode.loading import Loaded
from kvdecode.params import SamplingParams
from kvdecode.runtime.runner import slot_bytes

Step = list[tuple[int, int]]
"""For each sequence that a step advanced, its number and how many tokens it gained."""


@dataclass(frozen=True)
class ModelSizes:
    """What a model takes, what it has room for, and what a step has to read and compute."""

    weight_bytes: int
    token_bytes: int
    state_bytes: int
    """Of the recurrent layers' state, which each decoded token reads and writes."""
    prompt_work: int | None
    """The multiply-adds with weights for a token of a prompt. Unknown for an export as it is."""
    decode_work: int | None
    words: bool
    """Whether 16-bit floats were packed as 16-bit integers."""
    vocab_size: int
    hidden_size: int | None
    limits: runtime.Limits

    @classmethod
    def of(cls, model: str, options: ModelOptions) -> "ModelSizes":
        """This loads the model, with any download or build, and frees it again."""
        return cls.closing(load_runner(model, options))

    @classmethod
    def closing(cls, loaded: Loaded) -> "ModelSizes":
        with closing(loaded.runner) as runner:
            prompt_work = decode_work = None
            words = False
            if (path := loaded.files[-1]).is_dir():
                manifest = Manifest.read(path)
                weights, words = manifest.weight_bytes, manifest.words
                if manifest.block_work:
                    prompt_work = manifest.block_work
                    decode_work = manifest.block_work + manifest.head_work
            else:
                path = loaded.files[0]
                weights = sum(file.stat().st_size for file in (path, *data_files(path)))
            return cls(
                weight_bytes=weights,
                token_bytes=runner.token_bytes,
                state_bytes=2 * slot_bytes(runner.signature),
                prompt_work=prompt_work,
                decode_work=decode_work,
                words=words,
                vocab_size=runner.vocab_size,
                hidden_size=runner.hidden_size,
                limits=runner.limits,
            )

    def new_tokens(self, batch: int, context: int, tokens: int) -> int:
        """The first sequences already decode while the last prompts are read, so they need more."""
        return 1 + tokens + (batch - 1) * -(-context // self.limits.step_tokens)

    def obstacle(self, batch: int, context: int, tokens: int) -> str | None:
        limits, length = self.limits, context + self.new_tokens(batch, context, tokens)
        if length > limits.max_length:
            return f"it needs {length} tokens in a sequence, and max_length is {limits.max_length}"
        if batch > limits.max_batch:
            return f"max_batch is {limits.max_batch}"
        if batch * -(-length // limits.page_tokens) > limits.pages:
            return "it needs more kv_memory"
        return None


@dataclass(frozen=True, kw_only=True)
class Figures:
    prompt_tokens_per_second: float
    first_token_ms: float
    decode_tokens_per_second: float
    inter_token_p50_ms: float
    inter_token_p99_ms: float
    decode_gb_per_second: float
    peak_memory_bytes: int | None


def shares(
    figures: Figures, footprint: ModelSizes, bandwidth: float | None, peak: float | None
) -> dict[str, float | None]:
    """Of the machine's limits, which are in bytes and in operations a second."""

    def of_peak(tokens_per_second: float, work: int | None) -> float | None:
        return 2 * work * tokens_per_second / peak if work and peak else None

    return {
        "bandwidth_share": 1e9 * figures.decode_gb_per_second / bandwidth if bandwidth else None,
        "prompt_peak_share": of_peak(figures.prompt_tokens_per_second, footprint.prompt_work),
        "decode_peak_share": of_peak(figures.decode_tokens_per_second, footprint.decode_work),
    }


def measure(llm: LLM, footprint: ModelSizes, batch: int, context: int, tokens: int) -> Figures:
    """Decoding is timed from the step in which the last prompt gives its first token."""
    watching_memory = _reset_peak_memory()
    run = _generate if footprint.hidden_size is None else _feed_hidden_states
    lengths = [context] * batch
    firsts: list[float] = []
    gaps: list[float] = []
    latest: dict[int, float] = {}
    bytes_read = 0

    start = perf_counter()
    with closing(run(llm, footprint, batch, context, tokens)) as steps:
        for step in steps:
            now, decoding = perf_counter(), len(firsts) == batch
            if decoding:
                cached = sum(lengths[sequence] for sequence, _ in step)
                bytes_read += footprint.weight_bytes + cached * footprint.token_bytes
                bytes_read += len(step) * footprint.state_bytes
            for sequence, count in step:
                if decoding:
                    gaps += [now - latest[sequence]] + [0.0] * (count - 1)
                elif sequence not in latest:
                    firsts.append(now - start)
                latest[sequence] = now
                lengths[sequence] += count
            if len(gaps) >= batch * tokens:
                break

    seconds = now - start - firsts[-1]
    p50, p99 = np.percentile(gaps, [50, 99]).tolist()
    return Figures(
        prompt_tokens_per_second=batch * context / firsts[-1],
        first_token_ms=1e3 * float(np.median(firsts)),
        decode_tokens_per_second=len(gaps) / seconds,
        inter_token_p50_ms=1e3 * p50,
        inter_token_p99_ms=1e3 * p99,
        decode_gb_per_second=bytes_read / seconds / 1e9,
        peak_memory_bytes=peak_memory() if watching_memory else None,
    )


def _generate(
    llm: LLM, footprint: ModelSizes, batch: int, context: int, tokens: int
) -> Generator[Step, None, None]:
    draw, most = random.Random(0), footprint.new_tokens(batch, context, tokens)
    prompts = [draw.choices(range(footprint.vocab_size), k=context) for _ in range(batch)]
    plain = SamplingParams(
        max_tokens=most,
        temperature=0,
        ignore_eos=True,
        stop=[],
        bad_words=[],
        no_repeat_ngram_size=0,
    )
    ids = [llm.engine.submit(prompt, plain) for prompt in prompts]
    numbers = {request: number for number, request in enumerate(ids)}
    try:
        while llm.engine.pending:
            deltas = llm.engine.step()
            for delta in deltas:
                if delta.completion and delta.completion.error:
                    raise delta.completion.error
            yield [(numbers[d.request_id], len(d.token_ids)) for d in deltas if d.token_ids]
    finally:
        for request in ids:
            llm.engine.cancel(request)
        while llm.engine.pending:
            llm.engine.step()


def _feed_hidden_states(
    llm: LLM, footprint: ModelSizes, batch: int, context: int, tokens: int
) -> Generator[Step, None, None]:
    """Such a graph draws no tokens, so a row of its input stands for each."""
    rows = np.random.default_rng(0).normal(size=(context, footprint.hidden_size or 0))
    with ExitStack() as stack:
        sequences = [stack.enter_context(closing(llm.context())) for _ in range(batch)]
        for fed in [rows] + [rows[:1]] * tokens:
            for number, sequence in enumerate(sequences):
                sequence.append_embeddings(fed)
                yield [(number, 1)]


def _reset_peak_memory() -> bool:
    """Only Linux can. Elsewhere the peak would be that of the build, or of the bandwidth test."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_memory() -> int:
    """The most bytes that this process has had resident, on Linux."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
