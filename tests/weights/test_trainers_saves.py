"""Checkpoints whose tensors and classes are named by a trainer's wrappers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from kvdecode import LLM, ModelError


def resaved(source, folder, rename, **config):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {new: values for name, values in tensors.items() for new in rename(name)}
    save_file(renamed, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def logits(folder):
    return LLM(folder, device="cpu", threads=1).logits([5, 6, 7])


def inside_layers(name):
    parts = name.split(".")
    if len(parts) > 3:
        parts[3:3] = ["_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"]
    return ".".join(parts)


RENAMES = {
    "compiled": "_orig_mod.{}".format,
    "ddp": "module.{}".format,
    "both": "module._orig_mod.{}".format,
    "fsdp": lambda name: "_fsdp_wrapped_module." + inside_layers(name),
    "layers": inside_layers,
    "peft": "base_model.model.{}".format,
    "lightning": "model.{}".format,
    "trl": "pretrained_model.{}".format,
    "headless": lambda name: name.removeprefix("model.").removeprefix("transformer."),
}


@pytest.mark.parametrize("wrapper", RENAMES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_wrapper_changes_no_logit(request, tmp_path, family, wrapper):
    source = request.getfixturevalue(family)[0]
    folder = resaved(source, tmp_path / "model", lambda name: [RENAMES[wrapper](name)])
    assert np.array_equal(logits(folder), logits(source))


def test_the_names_that_torch_gives(llama, tmp_path):
    names = torch.nn.DataParallel(torch.compile(llama[1])).state_dict().keys()
    given = dict(zip(llama[1].state_dict(), names, strict=True))
    folder = resaved(llama[0], tmp_path / "model", lambda name: [given[name]])
    assert np.array_equal(logits(folder), logits(llama[0]))


@pytest.mark.parametrize("name", ["FSDPLlamaForCausalLM", "OptimizedModule", "FSDPOptimizedModule"])
def test_a_wrappers_class(llama, tmp_path, name):
    folder = resaved(llama[0], tmp_path / "model", lambda name: [name], architectures=[name])
    assert np.array_equal(logits(folder), logits(llama[0]))


def test_a_wrapped_classifier_is_still_refused(llama, tmp_path):
    classes = ["FSDPLlamaForSequenceClassification"]
    with pytest.raises(ModelError, match="architectures"):
        logits(resaved(llama[0], tmp_path / "model", lambda name: [name], architectures=classes))


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        (lambda name: [f"policy.{name}", f"reference.{name}"], r"both policy\..* and reference\."),
        (lambda name: [name, f"module.{name}"], "more than one model"),
        (lambda name: [name, name.replace("q_proj", "q_proj.lora_A.default")], "adapter.*lora_A"),
        (lambda name: [name, name.replace("q_proj", "q_proj.lokr_w1")], "adapter.*lokr_w1"),
        (lambda name: [name, f"prompt_encoder.{len(name)}"], "adapter.*prompt_encoder"),
        (lambda name: [name.replace("q_proj", "q_proj.base_layer")], "adapter.*base_layer"),
        (lambda name: [name.replace(".", "/")], "no tensor model.embed_tokens.*first is .*/"),
    ],
)
def test_what_is_ambiguous_is_named(llama, tmp_path, rename, cause):
    with pytest.raises(ModelError, match=cause):
        logits(resaved(llama[0], tmp_path / "model", rename))
