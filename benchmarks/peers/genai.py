"""onnxruntime-genai, on an export that its own builder made."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as og


def export(checkpoint: str, precision: str, folder: Path) -> None:
    """Its fastest export: int8 arithmetic where it quantises, and logits for one token only."""
    options = ["hf_token=false", "prune_lm_head=true", "accuracy_level=4"]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i", checkpoint, "-p", precision, "-o", f"{scratch}/model", "-c", scratch]
        subprocess.run([*command, "--extra_options", *options], check=True)
        Path(scratch, "model").rename(folder)


class Engine:
    def __init__(self, model: str, precision: str, threads: int, folder: str) -> None:
        if not Path(folder).exists():
            export(model, "fp32" if precision == "auto" else precision, Path(folder))
        config = og.Config(folder)
        session = {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = og.Model(config)

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        length = len(prompts[0]) + tokens
        start = time.perf_counter()
        params = og.GeneratorParams(self.model)
        params.set_search_options(
            do_sample=False, min_length=length, max_length=length, batch_size=len(prompts)
        )
        generator = og.Generator(self.model, params)
        generator.append_tokens(np.array(prompts, np.int32))
        generator.generate_next_token()
        first = time.perf_counter() - start
        for _ in range(tokens - 1):
            generator.generate_next_token()
        return first, time.perf_counter() - start
