"""OpenVINO GenAI's continuous batching, with its prefix cache."""

import shutil
from pathlib import Path
from time import perf_counter

import numpy as np
import openvino
import openvino_genai as genai

VERSION = genai.__version__.partition("-")[0]
_GRAPH = "openvino_model.xml"


def convert(source: str, precision: str, folder: str) -> None:
    if precision == "auto":
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        main_export(source, folder, "text-generation-with-past", ov_config=OVConfig(dtype="fp16"))
        return

    import nncf

    others = shutil.ignore_patterns("*model.*", "quality-*")
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=others)
    # Its default of 128 inputs in a group does not divide the widths of small models.
    int4 = {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 64}
    model = openvino.Core().read_model(Path(source, _GRAPH))
    model = nncf.compress_weights(model, **(int4 if precision == "int4" else {}))
    openvino.save_model(model, Path(folder, _GRAPH))


class Engine:
    def __init__(self, folder: str, threads: int) -> None:
        self.folder, self.properties = folder, {"INFERENCE_NUM_THREADS": threads}
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 512
        scheduler.cache_size = 1  # GB
        self.pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", self.properties)

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        return self._run(prompts, [tokens] * len(prompts))

    def resume(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        return self._run([prompt], [tokens])

    def serve(self, system: list[int], prompts: list[list[int]], tokens: list[int]) -> float:
        """The system prompt goes first, alone, so that every request finds it in the cache."""
        return self._run([system], [1])[1] + self._run([system + p for p in prompts], tokens)[1]

    def logits(self, ids: list[int], path: str) -> None:
        """The pipeline gives none, so this runs its model."""
        model = openvino.compile_model(Path(self.folder, _GRAPH), "CPU", self.properties)
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "position_ids": np.arange(len(ids))[None],
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "beam_idx": np.zeros(1, np.int32),
        }
        np.save(path, model(inputs)["logits"][0])

    def _run(self, prompts: list[list[int]], tokens: list[int]) -> tuple[float, float]:
        start, first = perf_counter(), None
        handles = [
            self.pipeline.add_request(
                number,
                openvino.Tensor(np.array([prompt], np.int64)),
                genai.GenerationConfig(max_new_tokens=count, ignore_eos=True),
            )
            for number, (prompt, count) in enumerate(zip(prompts, tokens, strict=True))
        ]
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            if first is None and all(handle.can_read() for handle in handles):
                first = perf_counter() - start
        total = perf_counter() - start
        if (given := [len(h.read_all()[0].generated_ids) for h in handles]) != tokens:
            raise RuntimeError(f"It gave {given} tokens, not {tokens}.")
        return first, total
