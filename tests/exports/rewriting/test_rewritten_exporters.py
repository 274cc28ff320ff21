"""Common exports with rewriting on, against the results of the models that they came from."""

import numpy as np
import pytest
from common_exports import DATA, NAMES, cases_in
from fused import original_logits
from made_exports import HIDDEN, Interface, export
from rewrites import divergence, ids, note, rewritten

from kvdecode import LLM, SamplingParams

GREEDY = {"ignore_eos": True, "temperature": 0}

LEFT = {
    "optimum1-bloom": "not understood as a token's embedding",
    "stacked-kv-misdeclared": "not ids, positions or a 2-D mask",
    "static-cache": "no cache that grows",
    "traced-bloom": "not understood as a token's embedding",
    "traced-no-cache": "no cache that grows",
}
REWRITTEN = [name for name in NAMES if name not in LEFT and "int4" not in name]


def check(name, llm, cases):
    for case in cases:
        assert llm.generate(case["prompt"], max_tokens=24, **GREEDY).token_ids == case["greedy"]
        got, tolerance = llm.logits(case["prompt"])[-1], 3e-2 if "fp16" in name else 1e-4
        np.testing.assert_allclose(got, case["last_logits"], atol=tolerance, rtol=0)
    params = SamplingParams(max_tokens=24, **GREEDY)
    batch = llm.generate_batch([case["prompt"] for case in cases], params)
    assert [each.token_ids for each in batch] == [case["greedy"] for case in cases]


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(name, folder_of):
    folder = folder_of(name)
    with rewritten(folder) as llm:
        check(name, llm, cases_in(folder))


@pytest.mark.parametrize(("name", "reason"), LEFT.items())
def test_left_as_it_is(name, reason, folder_of):
    folder = folder_of(name)
    assert (text := note(folder)).startswith("Not rewritten: ") and reason in text
    with LLM(folder, device="cpu", threads=1) as llm:
        check(name, llm, cases_in(folder))


def test_int4_is_within_twice_its_own_divergence():
    folder = DATA / "genai-phi3-int4"
    with rewritten(folder) as llm:
        assert llm.stats().precision == "int4"
        for case in cases_in(folder):
            tokens = case["prompt"] + case["greedy"]
            exact = original_logits(folder, tokens)
            own = divergence(exact, original_logits(folder, tokens, exact=False))
            assert divergence(exact, llm.logits(tokens)) <= 2 * own


@pytest.mark.parametrize("length", [160, 161, 400])
def test_longrope_by_onnxruntime_genai(length):
    """Its builder made this of a random Phi-4-mini: tied, partly rotary, and switching at 160."""
    folder, tokens = DATA / "genai-phi4-longrope", ids(length)
    exact = original_logits(folder, tokens)
    own = divergence(exact, original_logits(folder, tokens, exact=False))
    with rewritten(folder) as llm:
        assert divergence(exact, llm.logits(tokens)) <= 2 * own


def test_hidden_states_are_left_as_they_are(tmp_path):
    export(Interface(hidden=True, width=HIDDEN), tmp_path / "model.onnx")
    assert "takes hidden states" in note(tmp_path)
