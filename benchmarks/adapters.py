"""What adapters per request cost on the CPU: `python -m benchmarks.adapters`.

The adapters are random, and change every linear layer but the head. Each round times the base and
then the adapters, and a share is the median of the rounds' ratios.
"""

import argparse
import json
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from kvdecode import LLM
from kvdecode.files import locate

_WORK = {"Batch of 16": (16, 16, 16), "One stream": (1, 16, 16), "Prompt of 256": (1, 256, 1)}
"""Requests, and the tokens that each reads and writes."""


def write_adapter(model: str, folder: Path, rank: int, seed: int) -> Path:
    rng, shapes = np.random.default_rng(seed), {}
    for shard in locate(model).checkpoint().glob("*.safetensors"):
        with safe_open(shard, "numpy") as file:
            names = filter(lambda name: name.endswith("_proj.weight"), file.keys())
            shapes |= {n.removesuffix(".weight"): file.get_slice(n).get_shape() for n in names}
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": 0.01 * rng.standard_normal(shape, np.float32)
        for name, (outputs, inputs) in shapes.items()
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "base_model_name_or_path": model}
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in shapes})
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _speed(llm: LLM, requests: int, prompt: int, tokens: int) -> float:
    """Tokens a second in a usual step: of decoding, unless there is none."""
    for i, adapter in zip(range(requests), cycle(llm.adapters or [None]), strict=False):
        ids = list(range(100 + i, 100 + i + prompt))
        llm.engine.submit(ids, adapter=adapter, max_tokens=tokens, ignore_eos=True)
    seconds = []
    while llm.engine.pending:
        start = perf_counter()
        llm.engine.step()
        seconds.append(perf_counter() - start)
    return requests / median(seconds) if tokens > 1 else prompt / sum(seconds)


def table(model: str, precisions: list[str], count: int, rank: int, rounds: int) -> None:
    print(f"| Precision | {' | '.join(_WORK)} |\n{'|---' * (1 + len(_WORK))}|")
    with TemporaryDirectory() as folder:
        adapters = {
            f"{i}": write_adapter(model, Path(folder, f"{i}"), rank, i) for i in range(count)
        }
        for precision in precisions:
            same = {"precision": precision, "device": "cpu", "speculate": None}
            with (
                LLM(model, prefix_cache=False, **same) as base,
                LLM(model, prefix_cache=False, adapters=adapters, **same) as adapted,
            ):
                cells = []
                for work in _WORK.values():
                    pairs = [(_speed(base, *work), _speed(adapted, *work)) for _ in range(rounds)]
                    share = median(after / before for before, after in pairs)
                    cells.append(f"{share:.0%} of {median(before for before, _ in pairs):,.0f}")
            print(f"| {precision} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", default=["int8", "auto"])
    parser.add_argument("--count", type=int, default=4, help="How many adapters.")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    table(**vars(parser.parse_args()))
