"""Quantise a saved checkpoint with another library's code, which also gives the reference."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = list(range(3, 27))
LAYERS = (
    r"layers\..*(proj\w*|w[123]|query_key_value|h_to_4h|4h_to_h|dense)(\.weight)?$|\.c_\w+\.weight"
)


def quantise(folder, settings, pack, names=LAYERS):
    """In place. It returns transformers' logits for the dequantised weights.

    `pack(name, matrix)` gives the tensors that replace a matrix, and the floats they stand for.
    """
    path = folder / "model.safetensors"
    tensors = load_file(path)
    floats = {name: tensor.float() for name, tensor in tensors.items()}
    for name in sorted(name for name in tensors if re.search(names, name)):
        if tensors[name].ndim > 1:
            packed, floats[name] = pack(name, tensors.pop(name))
            tensors |= packed
    with tempfile.TemporaryDirectory() as reference:
        shutil.copy(folder / "config.json", reference)
        _save(floats, Path(reference, path.name))
        config = transformers.AutoConfig.from_pretrained(reference)
        model = getattr(transformers, config.architectures[0]).from_pretrained(
            reference, dtype=torch.float32, experts_implementation="eager"
        )
        with torch.no_grad():
            logits = model(torch.tensor([IDS])).logits[0].numpy()
    _save(tensors, path)
    edit_config(folder, quantization_config=settings)
    return logits


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    _save(tensors, folder / "model.safetensors")


def _save(tensors, path):
    save_file({name: it.contiguous().clone() for name, it in tensors.items()}, path)
