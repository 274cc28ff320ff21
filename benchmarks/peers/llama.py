"""llama.cpp through its C API, which batches sequences and shares their common prefix."""

import ctypes
import importlib
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

_SOURCE = Path(sys.prefix, "source")
_FILE = "model.gguf"
_CELLS = 4096
_SEQUENCES = 32
# The converter refuses a tokenizer that it does not know, but the engines are given only ids.
_CONVERT = """
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
convert_hf_to_gguf.main()
"""

os.environ["LLAMA_CPP_LIB_PATH"] = str(_SOURCE / "build" / "bin")
sys.path.append(str(_SOURCE))
api = importlib.import_module("llama_cpp")
api.llama_backend_init()
VERSION = f"llama-cpp-python {api.__version__}"


def convert(source: str, precision: str, folder: str) -> None:
    target = Path(folder, _FILE)
    if precision == "auto":
        command = [sys.executable, "-c", _CONVERT, source, "--outtype", "f16", "--outfile", target]
        if "qwen3_5" in Path(source, "config.json").read_text():
            command.append("--no-mtp")  # It would insist on the extra prediction head.
        subprocess.run(command, check=True, cwd=_SOURCE / "vendor" / "llama.cpp")
        return
    params = api.llama_model_quantize_default_params()
    params.ftype = (
        api.LLAMA_FTYPE_MOSTLY_Q8_0 if precision == "int8" else api.LLAMA_FTYPE_MOSTLY_Q4_0
    )
    if api.llama_model_quantize(bytes(Path(source, _FILE)), bytes(target), ctypes.byref(params)):
        raise RuntimeError("llama.cpp could not quantise the model.")


class Engine:
    def __init__(self, folder: str, threads: int) -> None:
        path = bytes(Path(folder, _FILE))
        model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        self.width = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        params = api.llama_context_default_params()
        params.n_ctx = params.n_batch = _CELLS
        params.n_seq_max, params.kv_unified = _SEQUENCES, True
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.context = api.llama_init_from_model(model, params)
        self.memory = api.llama_get_memory(self.context)
        self.batch = api.llama_batch_init(_CELLS, 0, 1)
        self.kept: list[int] = []

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        self._clear()
        return self._decode(prompts, [tokens] * len(prompts), 0)

    def resume(self, prompt: list[int], tokens: int) -> tuple[float, float]:
        if self.kept != prompt:
            self.generate([prompt], 1)
            self.kept = prompt
        api.llama_memory_seq_rm(self.memory, 0, len(prompt) - 1, -1)
        return self._decode([prompt[-1:]], [tokens], len(prompt) - 1)

    def serve(self, system: list[int], prompts: list[list[int]], tokens: list[int]) -> float:
        start = perf_counter()
        self.generate([system], 1)
        for first in range(0, len(prompts), _SEQUENCES):
            wave = slice(first, first + _SEQUENCES)
            api.llama_memory_seq_rm(self.memory, -1, len(system), -1)
            for sequence in range(1, len(prompts[wave])):
                api.llama_memory_seq_cp(self.memory, 0, sequence, -1, -1)
            self._decode(prompts[wave], tokens[wave], len(system))
        return perf_counter() - start

    def logits(self, ids: list[int], path: str) -> None:
        self._clear()
        np.save(path, self._step([(token, 0, at, True) for at, token in enumerate(ids)]))

    def _clear(self) -> None:
        api.llama_memory_clear(self.memory, False)
        self.kept = []

    def _decode(
        self, prompts: list[list[int]], tokens: list[int], cached: int
    ) -> tuple[float, float]:
        start, times = perf_counter(), []
        cells = [
            (token, sequence, cached + at, at == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for at, token in enumerate(prompt)
        ]
        while cells:
            drawn = self._step(cells).argmax(axis=1).tolist()
            times.append(perf_counter() - start)
            ends = [(sequence, position) for _, sequence, position, wanted in cells if wanted]
            cells = [
                (token, sequence, position + 1, True)
                for token, (sequence, position) in zip(drawn, ends, strict=True)
                if len(times) < tokens[sequence]
            ]
        return times[0], times[-1]

    def _step(self, cells: list[tuple[int, int, int, bool]]) -> np.ndarray:
        """A cell is a token, its sequence, its position, and whether its logits are wanted."""
        batch = self.batch
        batch.n_tokens = len(cells)
        for i, cell in enumerate(cells):
            batch.token[i], batch.seq_id[i][0], batch.pos[i], batch.logits[i] = cell
            batch.n_seq_id[i] = 1
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        shape = sum(wanted for *_, wanted in cells), self.width
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), shape)
