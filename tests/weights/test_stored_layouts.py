"""The ways in which one model's tensors are stored: fused or apart, MXFP4, and beside towers."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoints import FAMILIES, VOCAB_SIZE, save, tiny, tiny_mxfp4
from safetensors.torch import load_file, save_file

from kvdecode import LLM, ModelError
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.weights import build

IDS = np.random.default_rng(0).integers(20, VOCAB_SIZE, 90).tolist()
_VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
_SIGLIP = _VISION | {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
_QWEN = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 1}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 3, 3]}
TOWERS = {
    "gemma3": ("gemma3_text", _SIGLIP, {"final_logit_softcapping": 2.0}),
    "gemma4": ("gemma4_text", _VISION | {"position_embedding_size": 4}, {}),
    "gemma4_unified": ("gemma4_unified_text", None, {}),
    "lfm2_vl": ("lfm2", _VISION | {"num_attention_heads": 1}, {"model_type": "lfm2"}),
    "mistral3": ("ministral3", _SIGLIP, {"model_type": "ministral3"}),
    "qwen3_5": ("qwen3_5_text", _QWEN, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN, {}),
    "qwen3_vl": ("qwen3", _QWEN | {"deepstack_visual_indexes": []}, {"rope_parameters": _MROPE}),
}


def assert_matches(folder, model, bound=2e-4, **options):
    expected = model(torch.tensor([IDS]), use_cache=False).logits[0]
    with LLM(folder, threads=1, **options) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=bound)


def store(folder, tensors):
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("outer", TOWERS)
def test_the_text_model_beside_a_tower(tmp_path, outer):
    inner, vision, more = TOWERS[outer]
    text = FAMILIES[inner] | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0} | more
    config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config=vision)
    auto = transformers.AutoModelForImageTextToText
    model = save(auto.from_config(config, experts_implementation="eager"), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == outer
    assert_matches(tmp_path, model)
    store(tmp_path, model.state_dict() | {"mtp.layers.0.input_layernorm.weight": torch.ones(3)})
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    "family", ["granitemoe", "lfm2_moe", "mixtral", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"]
)
def test_experts_that_are_stored_as_they_lie_in_memory(tmp_path, family):
    model = tiny(family, tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() - model.state_dict().keys()
    store(tmp_path, model.state_dict())
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "qwen3_next"])
def test_the_cuts_between_slabs_do_not_matter(tmp_path, monkeypatch, family):
    model = tiny(family, tmp_path / "model")
    monkeypatch.setattr("kvdecode.weights.rows.SLAB_VALUES", 700)
    build(locate(tmp_path / "model"), tmp_path / "built", "auto")
    assert_matches(tmp_path / "built", model)


def test_a_missing_expert_is_named(tmp_path):
    tiny("mixtral", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    store(tmp_path, tensors)
    with pytest.raises(ModelError, match=r"no tensor model.layers.1.*experts.2.w3"):
        LLM(tmp_path)


def test_mxfp4_matches_transformers(tmp_path, isa):
    assert_matches(tmp_path, tiny_mxfp4(tmp_path), 2e-3)


@pytest.mark.parametrize("precision", ["auto", "fp32", "int8", "int4"])
def test_mxfp4_is_never_widened(tmp_path, precision):
    model = tiny_mxfp4(tmp_path / "model", num_local_experts=256, intermediate_size=256)
    values = sum(each.numel() for name, each in model.named_parameters() if name.endswith("proj"))
    build(locate(tmp_path / "model"), tmp_path / "built", precision)
    packed = prepare(locate(tmp_path / "model"), precision) / "weights.bin"
    for file in (packed, tmp_path / "built/weights.safetensors"):
        assert 4.25 < 8 * file.stat().st_size / values < 5
    with LLM(tmp_path / "built") as built, LLM(tmp_path / "model", precision=precision) as llm:
        np.testing.assert_array_equal(built.logits(IDS), llm.logits(IDS))


@pytest.mark.parametrize(
    ("given", "hint"), [("qwen2_moe", "nearest that is supported is qwen3_moe"), ("t5", "ONNX")]
)
def test_an_unknown_type_is_named_with_the_nearest(tmp_path, given, hint):
    tiny("llama", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": given}))
    with pytest.raises(ModelError, match=f'"{given}".*{hint}'):
        LLM(tmp_path)
