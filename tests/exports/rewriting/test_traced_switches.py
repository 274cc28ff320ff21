"""LongRoPE and dynamic scaling as PyTorch traces them, against transformers."""

import copy
from types import MethodType

import numpy as np
import pytest
import torch
from checkpoints import longrope, tiny
from rewrites import ids, note, rewritten
from traced import export

from kvdecode import LLM, ContextOverflowError, RequestError

SHORT = 1100  # beyond the probe, and beyond what is read of the graph that starts a sequence


@pytest.fixture
def model(tmp_path):
    return tiny("phi3", tmp_path / "checkpoint", max_position_embeddings=1200, **longrope(SHORT))


def with_frequencies(model, choose):
    """A copy that can be traced. `choose` takes the length and the short and long frequencies."""
    model = copy.deepcopy(model)
    rotary = model.model.rotary_emb
    sides = []
    for length in (1, SHORT + 1):
        rotary(torch.zeros(1), torch.arange(length)[None])
        sides.append(rotary.inv_freq.clone())

    def forward(self, _x, position_ids):
        angles = position_ids[..., None].float() * choose(position_ids.max() + 1, *sides)
        angles = torch.cat([angles, angles], -1)
        return angles.cos() * self.attention_scaling, angles.sin() * self.attention_scaling

    rotary.forward = MethodType(forward, rotary)
    return model


def where(length, short, long):
    return torch.where(length > SHORT, long, short)


def dynamic(length, short, _long):
    stretch = torch.maximum(length, torch.tensor(SHORT)) / SHORT
    return short / stretch ** (torch.arange(6) / 5)


def assert_right(llm, model, length):
    expected = model(torch.tensor([ids(length)])).logits[0].numpy()
    np.testing.assert_allclose(llm.logits(ids(length)), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("rewrite", [True, False])
def test_a_switch_by_where(model, tmp_path, rewrite):
    folder = export(with_frequencies(model, where), tmp_path / "export")
    with LLM(folder, device="cpu", threads=1, rewrite=rewrite) as llm:
        assert llm.stats().runner == ("paged" if rewrite else "alternating")
        assert_right(llm, model, SHORT)
        assert_right(llm, model, SHORT + 1)


@pytest.mark.parametrize("form", ["lost in tracing", "dynamic", "only at the start"])
def test_a_rewrite_is_held_too(model, tmp_path, form):
    traced = with_frequencies(
        model, dynamic if form == "dynamic" else lambda _, short, _long: short
    )
    name = "decoder_with_past_model.onnx" if form == "only at the start" else "model.onnx"
    folder = export(traced, tmp_path / "export", name=name)
    if form == "only at the start":
        export(with_frequencies(model, where), folder, name="decoder_model.onnx", starts=True)
    if form != "lost in tracing":
        (folder / "config.json").unlink()
    with rewritten(folder) as llm:
        assert llm.stats().max_length == SHORT
        assert_right(llm, model, SHORT)
        with pytest.raises(ContextOverflowError, match=f"held to {SHORT} tokens"):
            llm.generate(ids(SHORT + 1))
    assert f"held to {SHORT} tokens" in note(folder)
    with pytest.raises(RequestError, match=f"held to {SHORT} tokens"):
        LLM(folder, device="cpu", max_length=SHORT + 1)
