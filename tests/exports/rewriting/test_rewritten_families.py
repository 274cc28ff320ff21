"""Each family as PyTorch traces it, against transformers, beyond any window or switch."""

import re

import numpy as np
import pytest
import torch
from checkpoints import FAMILIES, tiny
from rewrites import ids, note, rewritten
from traced import export

from kvdecode import LLM

_LATE = 150
"""More tokens than the probe has, so that only reading the graph can find what starts here."""
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
_SHORT = {"original_max_position_embeddings": 128}

_NOT_REWRITTEN = "moe|mixtral|gpt_oss|lfm2|qwen3_5|qwen3_next|gemma4|ministral3"
"""Experts, recurrent layers, per-layer inputs, and queries that are scaled by their position."""

CASES = {name: (name, {}, {}) for name in FAMILIES if not re.search(_NOT_REWRITTEN, name)} | {
    "eager": ("llama", {"tie_word_embeddings": True}, {"attention": "eager", "opset": 14}),
    "gemma2": ("gemma2", {"sliding_window": _LATE}, {"attention": "eager"}),
    "llama": ("llama", {"rope_scaling": _LLAMA3 | _SHORT}, {}),
    "mistral": ("mistral", {"sliding_window": _LATE}, {}),
    "qwen2": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | _SHORT}, {}),
}


def reference(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize(("family", "config", "options"), CASES.values(), ids=CASES)
def test_family(family, config, options, tmp_path):
    model = tiny(family, tmp_path / "checkpoint", **config)
    tokens = ids(_LATE + 50)
    with rewritten(export(model, tmp_path / "export", **options)) as llm:
        np.testing.assert_allclose(llm.logits(tokens), reference(model, tokens), atol=1e-3, rtol=0)
        assert llm.stats().precision == "fp32"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_precision_gives_what_the_checkpoint_would(family, request, tmp_path):
    checkpoint, model = request.getfixturevalue(family)
    folder, tokens = export(model, tmp_path), ids(40)
    for precision in ("bf16", "int8", "int4"):
        with rewritten(folder, precision=precision) as llm:
            assert llm.stats().precision == precision
            with LLM(checkpoint, precision=precision, device="cpu", threads=1) as built:
                assert llm.stats().kv_bytes == built.stats().kv_bytes
                got, expected = llm.logits(tokens), built.logits(tokens)
        error = np.abs(expected - reference(model, tokens)).mean()
        assert np.abs(got - expected).mean() < error / 2


@pytest.mark.parametrize(
    ("window", "nudge", "reason"),
    [
        (_LATE, 0, None),
        (_LATE + 1, 0, "starts a sequence has another architecture"),
        (_LATE, 1e-4, "starts a sequence has another embedding.weight"),
    ],
)
def test_both_graphs_of_a_pair_must_be_one_model(window, nudge, reason, tmp_path):
    model, folder = tiny("mistral", tmp_path / "one", sliding_window=_LATE), tmp_path / "export"
    other = tiny("mistral", tmp_path / "other", sliding_window=window)
    other.get_input_embeddings().weight[-1, 0] += nudge
    export(model, folder, name="decoder_with_past_model.onnx")
    export(other, folder, name="decoder_model.onnx", starts=True)
    if reason:
        assert reason in note(folder)
        return
    with rewritten(folder) as llm:
        tokens = ids(_LATE + 50)
        np.testing.assert_allclose(llm.logits(tokens), reference(model, tokens), atol=1e-3, rtol=0)


def test_a_config_that_lies_changes_nothing(llama, tmp_path):
    folder, tokens = export(llama[1], tmp_path), ids(40)
    (folder / "config.json").write_text('{"model_type": "mistral", "sliding_window": 5}')
    with rewritten(folder) as llm:
        np.testing.assert_allclose(llm.logits(tokens), reference(llama[1], tokens), atol=1e-3)


def test_a_family_that_computes_something_else(tmp_path):
    model = tiny("llama", tmp_path / "checkpoint", hidden_act="mish")
    assert "not understood" in note(export(model, tmp_path / "export"))
