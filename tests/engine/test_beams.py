"""Beam search against transformers, and what it costs."""

import shutil
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_engines import assert_idle, cold, cramped, ids, small
from transformers import AutoModelForCausalLM

from kvdecode import LLM, RequestError

MANY_ENDS = list(range(2, 60))


@cache
def pair(folder):
    llm = LLM(folder, precision="fp32", threads=1)
    return llm, AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def assert_as_transformers(found, model, prompt, width, ends=(2,), **settings):
    expected = model.generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        eos_token_id=list(ends),
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    lengths = (expected.beam_indices >= 0).sum(1)
    new = [
        row[:n].tolist()
        for row, n in zip(expected.sequences[:, len(prompt) :], lengths, strict=True)
    ]
    assert [each.token_ids for each in found] == new
    assert [each.score for each in found] == pytest.approx(
        expected.sequences_scores.tolist(), rel=1e-4
    )
    assert [each.finish_reason for each in found] == [
        "stop" if it[-1] in ends else "length" for it in new
    ]


@settings(max_examples=40)
@given(
    prompt=st.builds(ids, st.integers(1, 70), st.integers(0, 99)),
    width=st.integers(2, 6),
    most=st.integers(1, 14),
    length_penalty=st.sampled_from([1.0, 0.0, 2.0, -1.0]),
    ends=st.sampled_from([[2], MANY_ENDS[:12], MANY_ENDS]),
    rules=st.fixed_dictionaries(
        {}, optional={"repetition_penalty": st.just(1.4), "no_repeat_ngram_size": st.integers(1, 2)}
    ),
    least=st.integers(0, 3),
)
def test_it_finds_what_transformers_finds(
    folder, prompt, width, most, length_penalty, ends, rules, least
):
    (llm, model), least = pair(folder), min(least, most)
    rules = rules | {"length_penalty": length_penalty}
    found = llm.beam_search(
        prompt, width, max_tokens=most, min_tokens=least, stop_token_ids=ends, **rules
    )
    assert_as_transformers(
        found, model, prompt, width, ends, max_new_tokens=most, min_new_tokens=least, **rules
    )
    assert_idle(llm)


def test_the_models_own_rules_hold(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(folder, tmp_path / "model"))
    banned = pair(folder)[0].beam_search(ids(9), 3, max_tokens=4)[0].token_ids
    own = {"suppress_tokens": banned[:1], "forced_eos_token_id": 2, "repetition_penalty": 1.2}
    model.generation_config.update(**own, max_new_tokens=6)
    model.generation_config.save_pretrained(tmp_path / "model")
    found = LLM(tmp_path / "model", precision="fp32").beam_search(ids(9), 3)
    expected = model.generate(torch.tensor([ids(9)]), num_beams=3, num_return_sequences=3)
    assert [each.token_ids for each in found] == expected[:, 9:].tolist()


@pytest.mark.parametrize("kind", ["folder", "recurrent", "windowed"])
def test_beams_fork_and_nothing_is_computed_twice(request, kind):
    (llm, model), prompt = pair(request.getfixturevalue(kind)), ids(90, 7)
    before = llm.stats()
    found = llm.beam_search(prompt, 4, max_tokens=12, min_tokens=12)
    assert_as_transformers(found, model, prompt, 4, max_new_tokens=12, min_new_tokens=12)
    assert llm.stats().computed_tokens - before.computed_tokens == 90 + 4 * 11
    assert llm.stats().steps - before.steps == 12
    assert_idle(llm)


@pytest.mark.parametrize("kind", ["folder", "recurrent"])
def test_a_pool_too_small_for_the_beams_only_costs_time(request, kind):
    folder = request.getfixturevalue(kind)
    tight = (small if kind == "folder" else cramped)(folder, 4, max_length=128, max_batch=3)
    roomy = cold(folder)
    found, expected = (it.beam_search(ids(70), 5, max_tokens=8) for it in (tight, roomy))
    assert [(it.token_ids, it.score) for it in found] == [
        (it.token_ids, it.score) for it in expected
    ]
    assert tight.stats().preemptions > 0
    assert_idle(tight)


def test_text_stops_and_messages(talker):
    llm, chat = LLM(talker), [{"role": "user", "content": "the cat"}]
    best = llm.beam_search(chat, 3, max_tokens=6, ignore_eos=True)[0]
    assert best.content == best.text != ""
    stop = llm.detokenize(best.token_ids[:1]).strip()
    found = llm.beam_search(chat, 3, max_tokens=6, ignore_eos=True, stop=stop, length_penalty=0)
    assert (found[0].finish_reason, stop in found[0].text) == ("stop", False)
    assert len(found[0].token_ids) == 1
    assert (
        llm.beam_search(chat, 1, max_tokens=6)[0].token_ids
        == llm.generate(chat, max_tokens=6).token_ids
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 0}, "width must"),
        ({"width": True}, "width must"),
        ({"length_penalty": float("nan")}, "length_penalty must"),
        ({"max_tokens": 0}, "at least 1"),
        ({"temperature": 0.7}, "does not take temperature"),
        ({"regex": "a"}, "does not take regex"),
    ],
)
def test_what_it_cannot_heed_is_refused(folder, arguments, message):
    with pytest.raises(RequestError, match=message):
        pair(folder)[0].beam_search([5], **{"width": 2} | arguments)
