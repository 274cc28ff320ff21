"""kvdecode, through its public interface."""

from importlib.metadata import distributions
from time import perf_counter
from typing import Any

import numpy as np

from kvdecode import LLM, SamplingParams

VERSION = next((found.version for found in distributions(name="kvdecode")), "(not installed)")


def _greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, stop=[])


class Engine:
    def __init__(self, **arguments: Any) -> None:
        self.arguments = {"speculate": None} | arguments
        self.llm = LLM(prefix_cache=False, **self.arguments)
        self.kept = None

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        steps, start = self.llm.stats().steps, perf_counter()
        done = self.llm.generate_batch(prompts, _greedy(tokens))
        total = perf_counter() - start
        if len(prompts) > 1 and self.llm.stats().steps - steps > tokens:
            raise RuntimeError("The prompts took several steps, so some decoding went untimed.")
        return total - min(c.total_time - c.time_to_first_token for c in done), total

    def resume(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        if self.kept is None or self.kept.token_ids[: len(prompt)] != prompt:
            self.kept = self.llm.context()
            self.kept.append(prompt)
        self.kept.rewind(len(prompt))
        done = self.kept.generate(params=_greedy(tokens))
        return done.time_to_first_token, done.total_time

    def serve(self, system: list[int], prompts: list[list[int]], tokens: list[int]) -> float:
        """The one job with the prefix cache on.

        A GPU captures each size of step on first use, so a batch runs behind another prefix first.
        """
        params = list(map(_greedy, tokens))
        with LLM(**self.arguments) as llm:
            llm.generate_batch([system[::-1] + p for p in prompts[:64]], params[:64])
            start = perf_counter()
            llm.generate_batch([system + p for p in prompts], params)
            return perf_counter() - start

    serve_batched = serve

    def beams(self, prompt: list[int], width: int, tokens: int) -> float:
        return self.llm.beam_search(prompt, width, _greedy(tokens))[0].total_time

    def logits(self, ids: list[int], path: str) -> None:
        np.save(path, self.llm.logits(ids))
