"""The loop that people write by hand: `session.run` on an optimum export, passing the past back."""

from pathlib import Path
from time import perf_counter

import numpy as np
import onnxruntime

VERSION = onnxruntime.__version__


def convert(source: str, precision: str, folder: str) -> None:
    from optimum.exporters.onnx import main_export

    main_export(source, folder, "text-generation-with-past", dtype="fp32", do_validation=False)


class Engine:
    def __init__(self, folder: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
        self.empty = {
            past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32)
            for past in self.session.get_inputs()
            if past.name.startswith("past")
        }
        self.outputs = ["logits", *(n.replace("past_key_values", "present") for n in self.empty)]
        self.kept = [], self.empty

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        (prompt,) = prompts
        return self._decode(prompt, self.empty, tokens)

    def resume(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        if self.kept[0] != prompt:
            self.kept = prompt, self._step(prompt[:-1], self.empty)[1]
        return self._decode(prompt[-1:], self.kept[1], tokens)

    def logits(self, ids: list[int], path: str) -> None:
        np.save(path, self._step(ids, self.empty)[0])

    def _decode(self, ids: list[int], past: dict, tokens: int) -> tuple[float, float]:
        start, times = perf_counter(), []
        for _ in range(tokens):
            logits, past = self._step(ids, past)
            ids = [int(logits[-1].argmax())]
            times.append(perf_counter() - start)
        return times[0], times[-1]

    def _step(self, ids: list[int], past: dict) -> tuple[np.ndarray, dict]:
        cached = next(iter(past.values())).shape[2]
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "position_ids": np.arange(cached, cached + len(ids))[None],
            "attention_mask": np.ones((1, cached + len(ids)), np.int64),
        }
        logits, *present = self.session.run(self.outputs, inputs | past)
        return logits[0], dict(zip(past, present, strict=True))
