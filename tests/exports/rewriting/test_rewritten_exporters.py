"""Exports by common exporters with rewriting on, against the results recorded beside each."""

import json
from pathlib import Path

import numpy as np
import pytest
from fused import original_logits
from rewrites import DATA, divergence, ids, note, rewritten

from kvdecode import LLM, SamplingParams

_PLACES = [DATA.parents[3] / "shared" / "exports", DATA]
FOLDERS = {file.parent.name: file.parent for p in _PLACES for file in p.glob("*/expected.json")}
GREEDY = {"ignore_eos": True, "temperature": 0}

REWRITTEN = [
    "genai-phi3-fp32",
    "genai03-phi3-mha",
    "optimum-gpt-bigcode",
    "optimum-gpt2",
    "optimum-llama-fp16",
    "optimum-llama-gqa",
    "optimum-merged-gpt2",
    "optimum-mistral-window",
    "optimum-phi3",
    "optimum-qwen2",
    "optimum-split-gpt2",
]
LEFT = {
    "no-cache": "no cache that grows",
    "optimum-bloom": "not understood as a token's embedding",
    "optimum1-bloom": "not understood as a token's embedding",
    "stacked-kv-misdeclared": "not ids, positions or a 2-D mask",
    "static-cache": "no cache that grows",
}


def cases_of(name):
    if name not in FOLDERS:
        pytest.skip("the larger set of exports is not here")
    return json.loads((FOLDERS[name] / "expected.json").read_text())["cases"]


def check(name, llm, cases):
    for case in cases:
        assert llm.generate(case["prompt"], max_tokens=24, **GREEDY).token_ids == case["greedy"]
        got, tolerance = llm.logits(case["prompt"])[-1], 3e-2 if "fp16" in name else 1e-4
        np.testing.assert_allclose(got, case["last_logits"], atol=tolerance, rtol=0)
    params = SamplingParams(max_tokens=24, **GREEDY)
    batch = llm.generate_batch([case["prompt"] for case in cases], params)
    assert [each.token_ids for each in batch] == [case["greedy"] for case in cases]


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(name):
    cases = cases_of(name)
    with rewritten(FOLDERS[name]) as llm:
        check(name, llm, cases)


@pytest.mark.parametrize(("name", "reason"), LEFT.items())
def test_left_as_it_is(name, reason):
    cases = cases_of(name)
    assert (text := note(FOLDERS[name])).startswith("Not rewritten: ") and reason in text
    with LLM(FOLDERS[name], device="cpu", threads=1) as llm:
        check(name, llm, cases)


def test_int4_is_within_twice_its_own_divergence():
    folder = FOLDERS["genai-phi3-int4"]
    with rewritten(folder) as llm:
        assert llm.stats().precision == "int4"
        for case in cases_of(folder.name):
            tokens = case["prompt"] + case["greedy"]
            exact = original_logits(folder, tokens)
            own = divergence(exact, original_logits(folder, tokens, exact=False))
            assert divergence(exact, llm.logits(tokens)) <= 2 * own


@pytest.mark.parametrize("length", [160, 161, 400])
def test_longrope_by_onnxruntime_genai(length):
    """Its builder made this of a random Phi-4-mini: tied, partly rotary, and switching at 160."""
    folder, tokens = Path(__file__).parents[1] / "data" / "genai-phi4-longrope", ids(length)
    exact = original_logits(folder, tokens)
    own = divergence(exact, original_logits(folder, tokens, exact=False))
    with rewritten(folder) as llm:
        assert divergence(exact, llm.logits(tokens)) <= 2 * own


def test_hidden_states_are_left_as_they_are():
    cases_of("stacked-kv-hidden")
    assert "takes hidden states" in note(FOLDERS["stacked-kv-hidden"])
