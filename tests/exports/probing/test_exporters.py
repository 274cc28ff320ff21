"""Exports by common exporters, against the results recorded beside each.

data/ has one for each layout. A larger set is used too if it lies beside the checkout.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from kvdecode import LLM, ModelError, SamplingParams, runtime
from kvdecode.loading import load

_PLACES = [Path(__file__).parents[4] / "shared" / "exports", Path(__file__).parents[1] / "data"]
FOLDERS = {file.parent.name: file.parent for p in _PLACES for file in p.glob("*/expected.json")}
EXPECTED = {name: json.loads((f / "expected.json").read_text()) for name, f in FOLDERS.items()}
REFUSED = sorted(name for name in FOLDERS if EXPECTED[name].get("refuse"))
HIDDEN = sorted(n for n in FOLDERS if n not in REFUSED and "input" in EXPECTED[n]["cases"][0])
DECODERS = sorted(set(FOLDERS) - {*REFUSED, *HIDDEN})
GREEDY = {"ignore_eos": True, "temperature": 0}

# The runner, whether several tokens can follow a past, and whether it batches.
FASTEST = {
    "genai-phi3-int4": ("shared", True, True),
    "genai03-phi3-mha": ("alternating", False, True),
    "optimum-llama-fp16": ("alternating", True, True),
    "optimum-merged-gpt2": ("alternating", True, False),
    "optimum1-bloom": ("alternating", True, True),
    "stacked-kv-misdeclared": ("alternating", True, True),
    "static-cache": ("static", False, False),
}


@pytest.fixture(params=DECODERS)
def name(request):
    return request.param


@pytest.fixture
def llm(name):
    with LLM(FOLDERS[name], rewrite=False) as loaded:
        allocations = loaded.stats().kv_allocations
        yield loaded
        assert loaded.stats().kv_allocations == allocations


@pytest.fixture
def cases(name):
    return EXPECTED[name]["cases"]


def assert_logits(name, got, case):
    # The int4 figures come from ORT's kernels on one CPU type, and others round differently.
    tolerance = 3e-2 if "fp16" in name else 5e-2 if "int4" in name else 1e-4
    np.testing.assert_allclose(got, case["last_logits"], atol=tolerance, rtol=0)


def test_alone(name, llm, cases):
    for case in cases:
        assert llm.generate(case["prompt"], max_tokens=24, **GREEDY).token_ids == case["greedy"]
        assert_logits(name, llm.logits(case["prompt"])[-1], case)


def test_ragged_batch(llm, cases):
    lengths = [24, 9, 17, 3, 24, 24]
    params = [SamplingParams(max_tokens=length, **GREEDY) for length in lengths]
    completions = llm.generate_batch([case["prompt"] for case in cases * 2], params)
    for case, length, completion in zip(cases * 2, lengths, completions, strict=True):
        assert completion.token_ids == case["greedy"][:length]


def test_second_turn_reuses_the_first(llm, cases):
    prompt, greedy = cases[-1]["prompt"], cases[-1]["greedy"]
    assert llm.generate(prompt, max_tokens=5, **GREEDY).token_ids == greedy[:5]
    second = llm.generate(prompt + greedy[:12], max_tokens=12, **GREEDY)
    assert second.token_ids == greedy[12:]
    assert second.cached_tokens >= 32


def test_streaming_stops_and_sampling(llm, cases):
    prompt, greedy = cases[1]["prompt"], cases[1]["greedy"]
    deltas = llm.stream(prompt, max_tokens=24, stop_token_ids=[greedy[6]], **GREEDY)
    streamed = [token for delta in deltas for token in delta.token_ids]
    assert streamed == greedy[: greedy.index(greedy[6]) + 1]

    def sample(seed):
        return llm.generate(prompt, max_tokens=12, temperature=1.0, top_k=50, seed=seed).token_ids

    assert sample(1) == sample(1) != sample(2)


def test_context(name, llm, cases, tmp_path):
    case = cases[-1]
    prompt, greedy = case["prompt"], case["greedy"]
    with llm.context() as context:
        context.append(prompt[:30])
        context.logits()
        context.append(prompt[30:])
        assert_logits(name, context.logits(), case)
        assert context.generate(max_tokens=8, **GREEDY).token_ids == greedy[:8]
        context.save(tmp_path / "saved")
        with context.fork() as fork:
            context.rewind(len(prompt))
            assert_logits(name, context.logits(), case)
            assert fork.generate(max_tokens=16, **GREEDY).token_ids == greedy[8:]
        assert context.generate(max_tokens=4, **GREEDY).token_ids == greedy[:4]
    with LLM(FOLDERS[name], rewrite=False) as other, other.restore(tmp_path / "saved") as restored:
        assert restored.generate(max_tokens=16, **GREEDY).token_ids == greedy[8:]


@pytest.mark.parametrize("name", FASTEST)
def test_the_fastest_right_way_is_found(name):
    found = load(FOLDERS[name], runtime.Options(), rewrite=False).signature
    assert (found.runner, found.continues_with_many, found.batches) == FASTEST[name]


def test_others_of_the_larger_set():
    if not HIDDEN + REFUSED:
        pytest.skip("the larger set of exports is not here")
    for name in REFUSED:
        with pytest.raises(ModelError, match="classifier"):
            LLM(FOLDERS[name], rewrite=False)
    for name in HIDDEN:
        with LLM(FOLDERS[name], rewrite=False) as llm:
            for case in EXPECTED[name]["cases"]:
                rows = np.array(case["input"], np.float32)
                parts = np.split(rows, range(case["prompt_length"], len(rows)))
                with llm.context() as context:
                    got = np.concatenate([context.append_embeddings(part) for part in parts])
                np.testing.assert_allclose(got, case["output"], atol=1e-4, rtol=0)


def plain_loop(folder, turns):
    """Feed each turn to `session.run`, passing the presents back as pasts."""
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    shapes = {given.name: given.shape for given in session.get_inputs()}
    pasts = {
        name: np.zeros([d if type(d) is int else int("batch" in d) for d in shape], np.float32)
        for name, shape in shapes.items()
        if name.startswith("past")
    }
    length = 0
    for turn in turns:
        total = length + len(turn)
        mask = np.ones((1, total), np.int64)
        if len(shapes["attention_mask"]) == 4:
            mask = np.tri(len(turn), total, length, bool)[None, None]
        positions = np.arange(length, total)[None]
        feeds = {"input_ids": np.array([turn]), "attention_mask": mask, "position_ids": positions}
        _, *presents = session.run(None, feeds | pasts)
        pasts, length = dict(zip(pasts, presents, strict=True)), total


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("stacked-kv-misdeclared", "Shape mismatch attempting to re-use buffer"),
        ("genai03-phi3-mha", "Expand"),
    ],
)
def test_what_breaks_a_plain_loop(name, failure, llm, cases):
    prompt = cases[-1]["prompt"]
    turns = [prompt[:30], prompt[30:31], prompt[31:]]
    with pytest.raises(Exception, match=failure):
        plain_loop(FOLDERS[name], turns)
    with llm.context() as context:
        for turn in turns:
            context.append(turn)
            logits = context.logits()
    assert_logits(name, logits, cases[-1])
