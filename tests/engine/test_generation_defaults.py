"""A model's generation config against transformers' generate, and a caller's say over it."""

import itertools
import json
import shutil
import warnings

import pytest
import torch
from small_engines import REPETITIVE, assert_idle, cold, finish, ids, small
from test_interrupts import interrupted
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvdecode import LLM, NumericsError, RequestError
from kvdecode.calibration_samples import calibration_for

PROMPT = ids(9)
TURN, EOS = 0, 2


@pytest.fixture
def configured(talker, tmp_path):
    """Makes the talker's folder with other settings."""
    numbers = itertools.count()

    def make(name="generation_config.json", **entries):
        path = shutil.copytree(talker, tmp_path / str(next(numbers)))
        given = json.loads((path / name).read_text())
        (path / "generation_config.json").unlink()
        (path / name).write_text(json.dumps(given | entries))
        return path

    return make


@pytest.fixture(scope="module")
def usual(talker):
    return cold(talker).generate(PROMPT, max_tokens=24).token_ids


def theirs(path, prompt=PROMPT, **settings):
    model, tokenizer = (c.from_pretrained(path) for c in (AutoModelForCausalLM, AutoTokenizer))
    given = torch.tensor([prompt])
    whole = model.generate(given, attention_mask=given * 0 + 1, tokenizer=tokenizer, **settings)
    return whole[0, len(prompt) :].tolist()


def reciting(llm, *script):
    """Settings under which it says these texts and ids, and then EOS."""
    tokens = [
        t for part in script for t in ([part] if isinstance(part, int) else llm.tokenize(part))
    ]

    def recite(so_far, logits):
        logits[[*tokens, EOS][min(len(so_far) - len(PROMPT), len(tokens))]] += 100

    return {"logits_processor": recite}


EAGER = {"sequence_bias": [[[EOS], 50.0]]}
CASES = {
    "max_new_tokens": lambda _: {"max_new_tokens": 5, "max_length": 11},
    "max_length": lambda _: {"max_new_tokens": None, "max_length": 14},
    "min_new_tokens": lambda _: EAGER | {"min_new_tokens": 4, "min_length": 19},
    "min_length": lambda _: EAGER | {"min_length": 15},
    "suppress_tokens": lambda u: {"suppress_tokens": [u[0], u[3]]},
    "begin_suppress_tokens": lambda u: {"begin_suppress_tokens": u[:9]},
    "bad_words_ids": lambda u: {"bad_words_ids": [u[2:5], [u[9]], [u[1], u[0]]]},
    "a bad word begun by the prompt": lambda u: {"bad_words_ids": [[*PROMPT[-2:], u[0]]]},
    "EOS as a bad word": lambda u: EAGER | {"bad_words_ids": [[EOS], [7]]},
    "no_repeat_ngram_size": lambda _: {
        "no_repeat_ngram_size": 2,
        "sequence_bias": [[[7], 50.0], [[8], 40.0]],
    },
    "sequence_bias": lambda u: {
        "sequence_bias": [[[u[2], 7], 30.0], [[7], 2.0]],
        "repetition_penalty": 1.4,
    },
    "forced_eos_token_id": lambda _: {"forced_eos_token_id": EOS},
}


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("case", CASES)
def test_a_key_is_followed_as_transformers_follows_it(configured, usual, case, name):
    path = configured(name, **{"max_new_tokens": 24} | CASES[case](usual))
    with warnings.catch_warnings(action="error"):
        tokens = LLM(path, threads=1).generate(PROMPT).token_ids
    assert tokens == theirs(path) != usual


def test_config_json_counts_only_without_a_generation_config(configured, usual):
    path = configured("config.json", suppress_tokens=usual[:1])
    (path / "generation_config.json").write_text('{"max_new_tokens": 24}')
    assert LLM(path, threads=1).generate(PROMPT).token_ids == theirs(path) == usual


def test_a_forced_first_token(configured):
    path = configured(forced_bos_token_id=9, begin_suppress_tokens=[*range(3, 300)], max_length=6)
    llm = LLM(path, threads=1)
    for prompt in ([1], [1, 5]):
        assert llm.generate(prompt).token_ids == theirs(path, prompt)
    assert llm.generate([1]).token_ids[0] == 9


def test_stop_strings(configured, talker):
    script = cold(talker).tokenize("the cat sat on the mat")
    chain = [
        [pair, 50.0 + i] for i in range(len(script)) if (pair := [PROMPT[-1], *script][: i + 2])
    ]
    path = configured(
        stop_strings=["t o", "never"], sequence_bias=chain, max_new_tokens=len(script)
    )
    llm = LLM(path, threads=1)
    done = llm.generate(PROMPT)
    assert (done.token_ids, done.text, done.finish_reason) == (theirs(path), "the cat sa", "stop")
    assert llm.generate(PROMPT, stop=[]).text == "the cat sat on the mat"
    assert llm.generate(PROMPT, stop="mat").text == "the cat sat on the "


def test_sampling_keeps_to_the_best_50(configured):
    llm = LLM(configured(do_sample=True, temperature=9.0), threads=1)
    ranks = (-llm.logits(PROMPT)[-1]).argsort().argsort()

    def worst(**settings):
        draws = (llm.generate(PROMPT, max_tokens=1, seed=i, **settings) for i in range(300))
        return max(ranks[done.token_ids[0]] for done in draws)

    assert worst() == worst(temperature=20) == 49
    assert worst(top_k=0) > 200


def test_a_callers_own_values_win(configured, usual):
    entries = {"bad_words_ids": [usual[:1]], "no_repeat_ngram_size": 1, "min_new_tokens": 3}
    llm = LLM(configured(max_new_tokens=5, **entries, **EAGER), threads=1)
    free = {"bad_words": [], "no_repeat_ngram_size": 0, "logit_bias": {}}
    assert llm.generate(PROMPT, max_tokens=24, **free).token_ids == usual
    assert llm.generate(PROMPT, min_tokens=9, **free).token_ids == usual[:9]
    assert llm.generate(PROMPT, min_tokens=0).token_ids == [EOS]
    assert llm.generate(PROMPT, stop_token_ids=usual[:1], **free).token_ids == usual[:1]
    assert len(llm.generate(PROMPT, max_tokens=2).token_ids) == 2


def test_a_forced_eos_is_still_a_cut(configured, usual):
    llm = LLM(configured(forced_eos_token_id=EOS), threads=1)
    done = llm.generate(PROMPT, max_tokens=3)
    assert (done.token_ids, done.finish_reason) == ([*usual[:2], EOS], "length")
    for settings in ({"min_tokens": 3}, {"ignore_eos": True}):
        assert llm.generate(PROMPT, max_tokens=3, **settings).token_ids == usual[:3]


def test_max_length_binds_neither_a_longer_prompt_nor_a_shift(configured):
    llm = LLM(configured(max_length=12), threads=1, max_length=16)
    assert len(llm.generate(ids(12), ignore_eos=True).token_ids) == 4
    stream = llm.stream(PROMPT, overflow="shift", ignore_eos=True)
    assert len(list(itertools.islice(stream, 40))) == 40


def test_one_warning_names_all_that_is_not_followed(configured):
    path = configured(typical_p=0.5, num_beams=3, suppress_tokens=[999])
    with pytest.warns(UserWarning, match="typical_p=0.5 .* num_beams=3 .* suppress_tokens") as said:
        LLM(path, threads=1, speculate=path).close()
    assert len(said) == 1


def test_calibration_samples_inherit_nothing(configured, talker):
    entries = {"suppress_tokens": [*range(99)], "stop_strings": ["a"], "no_repeat_ngram_size": 1}
    path = configured(do_sample=True, forced_bos_token_id=5, bad_words_ids=[[200]], **entries)
    plain, limited = (calibration_for(folder, "self", 1).sequences() for folder in (talker, path))
    assert limited == plain


def test_the_models_bans_give_way_to_a_grammar(configured):
    entries = {"no_repeat_ngram_size": 1, "stop_strings": ["z"], "forced_eos_token_id": EOS}
    llm = LLM(configured(**entries), threads=1)
    assert llm.generate(PROMPT, regex="zzzz", max_tokens=4).text == "zzzz"
    assert sorted(llm.generate(PROMPT, regex="[xyz]{3}").text) == ["x", "y", "z"]
    assert llm.generate(PROMPT, choices=["x", "y"], bad_words="x").text == "y"
    with pytest.raises(NumericsError, match="bad_words"):
        llm.generate(PROMPT, choices=["x"], bad_words="x")


@pytest.mark.parametrize("word", ["cat", " cat", "cat sat"])
@pytest.mark.parametrize("text", ["cat sat", "the cat sat"])
def test_bad_words_with_and_without_a_space(talker, text, word):
    llm = cold(talker)
    settings = reciting(llm, text) | {"max_tokens": 12}
    assert llm.generate(PROMPT, bad_words=["dog"], **settings).text == text
    assert word.strip() not in llm.generate(PROMPT, bad_words=["dog", word], **settings).text


def test_bad_words_that_cannot_be_spelt(talker, folder):
    with pytest.raises(RequestError, match="needs a tokenizer"):
        cold(folder).generate(PROMPT, bad_words="a")
    with pytest.raises(RequestError, match=r"bad word .* surrogate"):
        cold(talker).generate(PROMPT, bad_words="\ud800")


BANNING = REPETITIVE | {"no_repeat_ngram_size": 4, "bad_words": ["the"], "max_tokens": 40}
MODELS_BANS = {"suppress_tokens": [9], "begin_suppress_tokens": [7], "sequence_bias": [[[9], 99.0]]}


@pytest.mark.parametrize("speculate", [None, "ngram", "model"])
def test_bans_under_batching_drafts_preemption_and_shifts(configured, speculate):
    path = configured(**MODELS_BANS)
    llm = small(path, 4, max_length=48, speculate=path if speculate == "model" else speculate)
    requests = [(ids(20, i), BANNING | {"seed": i, "overflow": "shift"}) for i in range(4)]
    requests.append((ids(20), REPETITIVE | {"max_tokens": 20}))
    numbers = [llm.engine.submit(prompt, **settings) for prompt, settings in requests]
    done = finish(llm.engine)
    for number, (prompt, settings) in zip(numbers, requests, strict=True):
        tokens = done[number].token_ids
        assert tokens == cold(path, 48).generate(prompt, **settings).token_ids
        grams = [tuple(tokens[i : i + 4]) for i in range(len(tokens) - 3)]
        assert (len(set(grams)) == len(grams)) == ("bad_words" in settings)
        assert tokens[0] == 8
    assert llm.stats().preemptions
    assert bool(llm.stats().drafted_tokens) == bool(speculate)
    assert_idle(llm)


def test_bans_in_a_context_and_across_an_interrupt(configured):
    path = configured(forced_eos_token_id=EOS, **MODELS_BANS)
    llm, settings = small(path, 4), BANNING | {"max_tokens": 9, "ignore_eos": False}
    expected = cold(path).generate(PROMPT, **settings).token_ids
    with llm.context() as context:
        context.append(PROMPT)
        assert context.generate(**settings).token_ids == expected
    for point in range(0, 600, 13):
        number = llm.engine.submit(PROMPT, **settings)
        assert interrupted(lambda: llm.generate(ids(3), max_tokens=9, ignore_eos=True), point)
        assert finish(llm.engine)[number].token_ids == expected


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "abc"),
        ({"stop": "<|turn|>"}, "ab"),
        ({"stop": "b<|turn|>c"}, "a"),
        ({"stop": "<|turn|>x"}, "abc"),
        ({"stop": ["<|turn|>x", "bc"]}, "a"),
        ({"stop": "c</s>"}, "ab"),
        ({"stop": "turn"}, "abc"),
        ({"stop": "<|turn|>", "min_tokens": 5}, "abc"),
        ({"skip_special_tokens": False}, "a<s>b<|turn|>c"),
        ({"skip_special_tokens": False, "stop": "turn"}, "a<s>b<|"),
    ],
    ids=str,
)
def test_special_tokens_and_stop_strings(talker, settings, text):
    llm = cold(talker)
    settings = settings | reciting(llm, "a", 1, "b", TURN, "c")
    done = llm.generate(PROMPT, **settings)
    assert (done.text, done.finish_reason) == (text, "stop")
    assert "".join(delta.text for delta in llm.stream(PROMPT, **settings)) == text
