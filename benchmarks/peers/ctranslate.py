"""CTranslate2's generator."""

import json
from pathlib import Path
from time import perf_counter
from typing import Any

import ctranslate2
import numpy as np

VERSION = ctranslate2.__version__


def convert(source: str, precision: str, folder: str) -> None:
    quantization = "float32" if precision == "auto" else "int8_float32"
    converter = ctranslate2.converters.TransformersConverter(source)
    converter.convert(folder, quantization=quantization, force=True)


class Engine:
    def __init__(self, folder: str, threads: int) -> None:
        self.generator = ctranslate2.Generator(folder, intra_threads=threads)
        self.vocabulary = json.loads(Path(folder, "vocabulary.json").read_bytes())

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        return self._run(prompts, [tokens] * len(prompts))

    def resume(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        return self._run([prompt[-1:]], [tokens], static_prompt=self._spell(prompt[:-1]))

    def serve(self, system: list[int], prompts: list[list[int]], tokens: list[int]) -> float:
        """A batch reads what exceeds its shortest prompt a token at a time, so they are small."""
        return self._run(prompts, tokens, static_prompt=self._spell(system), max_batch_size=4)[1]

    def logits(self, ids: list[int], path: str) -> None:
        np.save(path, np.array(self.generator.forward_batch([ids]))[0])

    def _run(
        self, prompts: list[list[int]], tokens: list[int], **options: Any
    ) -> tuple[float, float]:
        times: list[list[float]] = [[] for _ in prompts]

        def is_last(step: ctranslate2.GenerationStepResult) -> bool:
            times[step.batch_id].append(perf_counter() - start)
            return len(times[step.batch_id]) == tokens[step.batch_id]

        most, start = max(tokens) + max(map(len, prompts)), perf_counter()
        self.generator.generate_batch(
            [self._spell(prompt) for prompt in prompts],
            max_length=most,
            min_length=most,
            include_prompt_in_result=False,
            callback=is_last,
            **options,
        )
        if list(map(len, times)) != tokens:
            raise RuntimeError(f"It gave {list(map(len, times))} tokens, not {tokens}.")
        return max(row[0] for row in times), max(row[-1] for row in times)

    def _spell(self, ids: list[int]) -> list[str]:
        return [self.vocabulary[token] for token in ids]
