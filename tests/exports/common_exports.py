"""Decoders as common exporters lay them out, each with an expected.json of its model's results.

data/ has those that only their exporter can write. The others are made when a test asks for them.
"""

import json
from functools import partial
from pathlib import Path

import fused
import numpy as np
import torch
import traced
import transformers
from checkpoints import VOCAB_SIZE, save, tiny

DATA = Path(__file__).with_name("data")


def _traced(family, folder, *, config=None, **options):
    model = _checkpoint(family, folder / "checkpoint", config or {})
    traced.export(model, folder / "export", **options)
    return lambda ids: model(torch.tensor([ids])).logits[0].numpy()


def _pair(folder):
    """One graph for the prompt and one for the rest. Neither takes positions."""
    _traced("gpt2", folder, name="decoder_model.onnx", starts=True, positions=False)
    return _traced("gpt2", folder, name="decoder_with_past_model.onnx", positions=False)


def _fused(folder):
    return partial(fused.original_logits, fused.write(folder / "export"))


def _checkpoint(family, folder, config):
    if family not in ("bloom", "gpt_bigcode"):  # kvdecode builds neither from a checkpoint.
        return tiny(family, folder, **config)
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 48, "n_layer": 2, "n_head": 4}
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes)
    return save(transformers.AutoModelForCausalLM.from_config(config), folder)


MADE = {
    "fused-fp32": _fused,
    "traced-bloom": partial(_traced, "bloom", attention="eager", positions=False),
    "traced-gpt-bigcode": partial(_traced, "gpt_bigcode"),
    "traced-gpt2": partial(_traced, "gpt2"),
    "traced-gpt2-pair": _pair,
    "traced-llama": partial(_traced, "llama"),
    "traced-mistral-window": partial(_traced, "mistral", config={"sliding_window": 16}),
    "traced-no-cache": partial(_traced, "gpt2", starts=True, presents=False),
    "traced-phi3": partial(_traced, "phi3"),
    "traced-qwen2": partial(_traced, "qwen2"),
}
"""Each writes `folder / "export"`, and returns a function from ids to the right logits."""
NAMES = sorted([*MADE, *(file.parent.name for file in DATA.glob("*/expected.json"))])


def make(name, folder):
    logits, cases = MADE[name](folder), []
    for length in (1, 7, 40):
        prompt, greedy = np.random.default_rng(length).integers(3, 200, length).tolist(), []
        for _ in range(24):
            greedy.append(int(logits(prompt + greedy)[-1].argmax()))
        last = logits(prompt)[-1].tolist()
        cases.append({"prompt": prompt, "greedy": greedy, "last_logits": last})
    (folder / "export/expected.json").write_text(json.dumps({"cases": cases}))
    return folder / "export"


def cases_in(folder):
    return json.loads((folder / "expected.json").read_text())["cases"]
