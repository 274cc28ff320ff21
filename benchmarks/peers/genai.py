"""onnxruntime-genai, on an export that its own builder made."""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import packages_distributions
from pathlib import Path
from time import perf_counter

import numpy as np
import onnxruntime_genai as og

og.disable_telemetry_events()
VERSION = og.__version__


def convert(source: str, precision: str, folder: str, device: str = "cpu") -> None:
    """Its fastest export: logits for one token only, and int8 arithmetic or a captured graph."""
    options = ["hf_token=false", "prune_lm_head=true", "exclude_embeds=false"]
    options.append("accuracy_level=4" if device == "cpu" else "enable_cuda_graph=true")
    if precision == "auto":
        precision = "fp32" if device == "cpu" else "fp16"
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", device]
        command += ["-i", source, "-p", precision, "-o", folder, "-c", scratch]
        subprocess.run([*command, "--extra_options", *options], check=True)


class Engine:
    def __init__(self, folder: str, threads: int) -> None:
        if "onnxruntime-gpu" in packages_distributions().get("onnxruntime", ()):
            import onnxruntime

            onnxruntime.preload_dlls()
        config = og.Config(folder)
        session = {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = og.Model(config)
        settings = json.loads(Path(folder, "genai_config.json").read_text())
        self.pad = settings["model"]["pad_token_id"]
        self.kept = None

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        start = perf_counter()
        generator = self._generator(len(prompts[0]) + tokens, len(prompts))
        return _decode(generator, prompts, tokens, start)

    def resume(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        if self.kept is None or self.kept[0] != (prompt, tokens):
            self.kept = (prompt, tokens), self._generator(len(prompt) + tokens)
            self.kept[1].append_tokens(np.array([prompt], np.int32))
        self.kept[1].rewind_to(len(prompt) - 1)
        return _decode(self.kept[1], [prompt[-1:]], tokens, perf_counter())

    def serve(self, system: list[int], prompts: list[list[int]], tokens: list[int]) -> float:
        """On the CPU it can batch or reuse a prefix, but not both. Reuse is the faster."""
        start = perf_counter()
        generator = self._generator(len(system) + max(map(len, prompts)) + max(tokens))
        generator.append_tokens(np.array([system], np.int32))
        for prompt, count in zip(prompts, tokens, strict=True):
            _decode(generator, [prompt], count, start)
            generator.rewind_to(len(system))
        return perf_counter() - start

    def serve_batched(
        self, system: list[int], prompts: list[list[int]], tokens: list[int]
    ) -> float:
        """Batches of 8 with similar lengths, which waste less on padding than one of all."""
        requests = sorted(zip(tokens, prompts, strict=True))
        seconds = 0.0
        for first in range(0, len(requests), 8):
            counts, own = zip(*requests[first : first + 8], strict=True)
            width = max(map(len, own))
            rows = [system + prompt + [self.pad] * (width - len(prompt)) for prompt in own]
            seconds += self.generate(rows, max(counts))[1]
        return seconds

    def beams(self, prompt: list[int], width: int, tokens: int) -> float:
        start = perf_counter()
        return _decode(self._generator(len(prompt) + tokens, beams=width), [prompt], tokens, start)[
            1
        ]

    def logits(self, ids: list[int], path: str) -> None:
        generator, rows = self._generator(len(ids)), []
        for token in ids:
            generator.append_tokens(np.array([[token]], np.int32))
            rows.append(np.array(generator.get_logits(), np.float32).ravel())
        np.save(path, rows)

    def _generator(self, length: int, batch: int = 1, beams: int = 1) -> og.Generator:
        params = og.GeneratorParams(self.model)
        params.set_search_options(
            do_sample=False,
            min_length=length + 1,
            max_length=length + 1,
            batch_size=batch,
            num_beams=beams,
        )
        return og.Generator(self.model, params)


def _decode(
    generator: og.Generator, prompts: list[list[int]], tokens: int, start: float
) -> tuple[float, float]:
    generator.append_tokens(np.array(prompts, np.int32))
    generator.generate_next_token()
    first = perf_counter() - start
    for _ in range(tokens - 1):
        generator.generate_next_token()
    return first, perf_counter() - start
