"""Sampled text against jsonschema and re, and constraints beside every other setting."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from drafting import eager
from guided_models import PADDING, SCHEMAS, STYLES
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode import LLM, NumericsError, RequestError, SamplingParams
from kvdecode.engine.generation import Generation

WORDS = r"[a-z]{1,5}( [a-zé]{1,5}){3,12}\."
MIXED = [
    SamplingParams(temperature=temperature, seed=seed, max_tokens=70, **constraint)
    for seed, temperature in enumerate([0, 1])
    for constraint in [
        {"json_schema": SCHEMAS[0]},
        {},
        {"regex": WORDS, "top_k": 5, "repetition_penalty": 1.2},
        {"regex": "(the cat|the dog){9}", "logprobs": 1},
        {"choices": ["yes", "no"]},
        {"json_schema": SCHEMAS[6], "logits_processor": lambda ids, logits: None},
    ]
]
PROMPTS = [f"the cat the dog the cat {i}" for i in range(len(MIXED))]


def samples(llm, count, prompt="the cat", **settings):
    each = [SamplingParams(temperature=1, seed=seed, max_tokens=150) for seed in range(count)]
    return llm.generate_batch([prompt] * count, each, **settings)


def outcomes(completions):
    return [(done.text, done.token_ids, done.finish_reason) for done in completions]


def assert_valid(completions, schema):
    """Returns how many were whole."""
    assert {done.finish_reason for done in completions} <= {"stop", "length"}
    whole = [done.text for done in completions if done.finish_reason == "stop"]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in whole:
        validator.validate(json.loads(text))
    return len(whole)


@pytest.mark.parametrize("style", STYLES)
def test_200_samples_validate(llm_of, style):
    counts = [assert_valid(samples(llm_of(style), 25, json_schema=s), s) for s in SCHEMAS]
    assert counts[:6] == [25] * 6
    assert counts[6] > 15


@pytest.mark.hub
def test_a_real_model_writes_valid_json():
    question = [{"role": "user", "content": "Describe a cat in JSON."}]
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", precision="int8") as llm:
        for schema in SCHEMAS[:3]:
            assert assert_valid(samples(llm, 3, question, json_schema=schema), schema) == 3
        capital = llm.generate("The capital of France is", choices=[" Rome", " Paris", " Oslo"])
        assert capital.text == " Paris"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "pattern", [WORDS, r"^\d{2}/\d\n$", "[^a]{3}", " (😀|😁)+!", "a?", r"[\d./]\\/\\d\/"]
)
def test_samples_match_a_regex(llm_of, style, pattern):
    for done in samples(llm_of(style), 10, regex=pattern):
        assert re.fullmatch(pattern, done.text)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=25)
@given(
    choices=st.lists(
        st.text(max_size=5) | st.sampled_from(["</s>", " a", "▁"]), min_size=1, max_size=3
    ),
    prompt=st.sampled_from(["the", "", [1, 5 + 0xE6]]),
)
def test_the_text_is_exactly_a_choice(llm_of, style, choices, prompt):
    """Even where the prompt has no text, or ends inside a character."""
    for done in samples(llm_of(style), 2, prompt, choices=choices):
        assert (done.text in choices, done.finish_reason) == (True, "stop")


@pytest.mark.parametrize("style", STYLES)
def test_a_long_forced_text_takes_the_usual_tokens(llm_of, style):
    llm = llm_of(style)
    done = llm.generate("the", choices=[" café" * 300], overflow="shift")
    assert done.text == " café" * 300
    assert done.token_ids[:200] == llm.tokenize("the" + done.text)[len(llm.tokenize("the")) :][:200]


def test_every_choice_can_be_drawn(llm):
    choices = ["a", "ab", "abc", ""]
    assert {done.text for done in samples(llm, 200, choices=choices, temperature=9)} == {*choices}


def test_a_recursive_grammar(llm):
    texts = {done.text for done in samples(llm, 20, grammar='start: "(" start ")" | "x"')}
    assert len(texts) > 1
    assert texts <= {"(" * depth + "x" + ")" * depth for depth in range(75)}


def test_greedy_takes_the_best_allowed_token_and_logprobs_stay_the_models(llm):
    prompt = llm.tokenize("the cat")
    done = llm.generate(prompt, regex="[a-z]+", max_tokens=12, min_tokens=12, logprobs=0)
    logits = llm.logits(prompt + done.token_ids)[len(prompt) - 1 : -1]
    allowed = [bool(re.fullmatch("[a-z]+", llm.detokenize([i]))) for i in range(logits.shape[1])]
    assert done.token_ids == np.where(allowed, logits, -np.inf).argmax(1).tolist()
    expected = llm.score(prompt + done.token_ids)[len(prompt) - 1 :]
    np.testing.assert_allclose([entry.logprob for entry in done.logprobs], expected, atol=1e-5)


@pytest.fixture(scope="module")
def alone(llm):
    return outcomes(map(llm.generate, PROMPTS, MIXED))


def test_a_mixed_batch_equals_each_alone(llm, alone):
    assert outcomes(llm.generate_batch(PROMPTS, MIXED)) == alone


def test_preemption_changes_nothing(folder_of, alone):
    llm = LLM(folder_of(), threads=1, device="cpu", max_length=128, kv_memory=5 * (16 << 10))
    assert outcomes(llm.generate_batch(PROMPTS, MIXED)) == alone
    assert llm.stats().preemptions


@pytest.mark.parametrize("draft", ["ngram", "self", "itself", "another"])
def test_speculation_changes_nothing(folder_of, alone, draft):
    folders = {"itself": folder_of(), "another": folder_of("bytes", "hermes", "added", 1)}
    llm = LLM(folder_of(), threads=1, device="cpu", speculate=folders.get(draft, draft))
    eager(llm)
    assert outcomes(llm.generate_batch(PROMPTS, MIXED)) == alone
    assert outcomes(map(llm.generate, PROMPTS, MIXED)) == alone
    assert llm.stats().accepted_tokens


def test_a_draft_model_keeps_to_the_constraint(folder_of):
    llm = LLM(folder_of(), threads=1, device="cpu", speculate=folder_of())
    eager(llm)
    llm.generate("the", regex=r"\d{40}", max_tokens=20, temperature=1, seed=0)
    assert llm.stats().accepted_tokens >= 0.8 * llm.stats().drafted_tokens > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("export", ["genai-phi3-int4", "optimum-llama-fp16", "static-cache"])
def test_exports_on_other_runners(folder_of, tmp_path, export):
    shutil.copytree(Path(__file__).parents[2] / "exports/data" / export, tmp_path / "model")
    tokenizer = folder_of("incomplete")
    llm = LLM(tmp_path / "model", tokenizer=tokenizer, rewrite=False, threads=1, device="cpu")
    assert llm.stats().runner != "paged"
    for done in samples(llm, 4, [1, 5, 6], regex=r"[12]{3}:[ace]{2}"):
        assert re.fullmatch(r"[12]{3}:[ace]{2}", done.text)


def test_an_interrupt_changes_nothing(llm, monkeypatch):
    params = SamplingParams(regex=WORDS, temperature=1, seed=3)
    expected, accept, calls = llm.generate("the", params), Generation._accept, []

    def interrupted(task, token):
        reason = accept(task, token)
        calls.append(token)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return reason

    monkeypatch.setattr(Generation, "_accept", interrupted)
    llm.engine.submit("the", params)
    deltas = []
    with pytest.raises(KeyboardInterrupt):
        while True:
            deltas += llm.engine.step()
    while llm.engine.pending:
        deltas += llm.engine.step()
    assert "".join(delta.text for delta in deltas) == expected.text


def test_a_context_takes_one_constraint_after_another(llm):
    with llm.context() as context:
        context.append("the cat is ")
        first = context.generate(regex=r"\d{3}").text
        context.append(" and ")
        second = "".join(delta.text for delta in context.stream(choices=["yes", "no"]))
        assert re.fullmatch(r"\d{3}(yes|no)", first + second)
        assert llm.detokenize(context.token_ids) == f"the cat is {first} and {second}"


def test_a_shift_keeps_the_place_in_the_grammar(folder_of):
    llm = LLM(folder_of(), threads=1, device="cpu", max_length=32)
    done = llm.generate("the", regex=r"\d{90}!", overflow="shift")
    assert re.fullmatch(r"\d{90}!", done.text)


@pytest.mark.parametrize("eos", [2, 3])
def test_each_eos_comes_only_where_the_text_may_end(llm, eos):
    params = SamplingParams(regex="[A-Z]{3,8}", logit_bias={eos: 99})
    assert llm.generate("the", params).token_ids[3:] == [eos]
    assert llm.generate("the", params, min_tokens=5).token_ids[5:] == [eos]
    for settings_ in ({"ignore_eos": True}, {"min_tokens": 20}, {"max_tokens": 8, "min_tokens": 8}):
        done = llm.generate("the", params, **settings_)
        assert (len(done.text), len(done.token_ids), done.finish_reason) == (8, 8, "stop")


def test_stops_and_the_length_cut_the_text(llm):
    params = SamplingParams(regex="[A-Z]{2}-[A-Z]{2,9}")
    whole = llm.generate("the", params).text
    assert llm.generate("the", params, stop="-").text == whole[:2]
    assert llm.generate("the", params, stop_token_ids=llm.tokenize("-")).text == whole[:2]
    assert llm.generate("the", params, stop_token_ids=[4], logit_bias={4: 99}).text == whole[:5]
    assert llm.generate("the", params, max_tokens=3).finish_reason == "length"


def test_nothing_overrides_the_mask(llm):
    size = llm.logits("a").shape[1]
    textless = [0, 1, 2, 3, 4, *range(size - PADDING, size)]

    def insist(ids, logits):
        logits[textless] = math.inf

    for settings_ in ({"logit_bias": dict.fromkeys(textless, 1e9)}, {"logits_processor": insist}):
        done = llm.generate("the", regex="(?s).{20}", **settings_)
        assert len(done.text) == 20
        assert not {*done.token_ids} & {*textless}


def test_a_failure_is_only_its_own(llm_of):
    llm = llm_of("incomplete")
    good = SamplingParams(regex="[a-z]{9}")
    banned = replace(good, logit_bias=dict.fromkeys(range(llm.logits("a").shape[1]), -math.inf))
    unspellable = SamplingParams(regex="[12]{2}[%&]")
    done = llm.generate_batch(["the"] * 3, [banned, good, unspellable])
    assert isinstance(done[0].error, NumericsError)
    assert outcomes(done[1:2]) == outcomes([llm.generate("the", good)])
    assert isinstance(done[2].error, RequestError)
    assert "no token of this model" in str(done[2].error)
    with pytest.raises(RequestError):
        llm.generate("the", choices=["12%"])
