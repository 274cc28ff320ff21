"""Common exports as they are, against the results of the models that they came from."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from checkpoints import save
from common_exports import NAMES, cases_in

from kvdecode import LLM, ModelError, SamplingParams, runtime
from kvdecode.loading import load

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


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def folder(name, folder_of):
    return folder_of(name)


@pytest.fixture
def llm(folder):
    with LLM(folder, rewrite=False) as loaded:
        allocations = loaded.stats().kv_allocations
        yield loaded
        assert loaded.stats().kv_allocations == allocations


@pytest.fixture
def cases(folder):
    return cases_in(folder)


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


def test_context(name, folder, llm, cases, tmp_path):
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
    with LLM(folder, rewrite=False) as other, other.restore(tmp_path / "saved") as restored:
        assert restored.generate(max_tokens=16, **GREEDY).token_ids == greedy[8:]


@pytest.mark.parametrize("name", FASTEST)
def test_the_fastest_right_way_is_found(name, folder):
    found = load(folder, runtime.Options(), rewrite=False).signature
    assert (found.runner, found.continues_with_many, found.batches) == FASTEST[name]


def test_a_classifier_is_refused(tmp_path):
    sizes = {"vocab_size": 200, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.BertConfig(num_labels=3, **sizes)
    model = save(transformers.BertForSequenceClassification(config), tmp_path / "checkpoint")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(torch.ones(2, 4, dtype=torch.long) for _ in names),
            tmp_path / "model.onnx",
            input_names=names,
            output_names=["logits"],
            dynamic_axes={name: {0: "batch", 1: "sequence"} for name in names},
            dynamo=False,
        )
    with pytest.raises(ModelError, match="classifier"):
        LLM(tmp_path / "model.onnx")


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
def test_what_breaks_a_plain_loop(name, failure, folder, llm, cases):
    prompt = cases[-1]["prompt"]
    turns = [prompt[:30], prompt[30:31], prompt[31:]]
    with pytest.raises(Exception, match=failure):
        plain_loop(folder, turns)
    with llm.context() as context:
        for turn in turns:
            context.append(turn)
            logits = context.logits()
    assert_logits(name, logits, cases[-1])
