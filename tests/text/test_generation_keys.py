"""Which file the defaults for generation come from, and what is said of those not followed."""

import json

import pytest
import transformers
from text_models import ours

from kvdecode import ModelError
from kvdecode.text import GenerationConfig, generation_keys, read_generation_config


def read(path, name="generation_config.json", tokenizer=None, **entries):
    (path / name).write_text(json.dumps(entries))
    return read_generation_config(path, tokenizer)


def test_every_eos_counts(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 9, "bos_token_id": 0, "min_p": 0.1}')
    entries = {"eos_token_id": [7, 8], "do_sample": True, "top_k": 20, "top_p": None}
    expected = GenerationConfig(0, frozenset({2, 7, 8, 9}), True, {"top_k": 20})
    assert read(tmp_path, tokenizer=ours("bytes"), **entries) == expected


def test_every_key_of_transformers_is_known():
    known = {*generation_keys._FOLLOWED, *generation_keys._NEUTRAL, *generation_keys._HARMLESS}
    known |= {*generation_keys._NEUTRAL_FOR_BEAMS, "cache_implementation"}
    assert {key for key in vars(transformers.GenerationConfig()) if key[0] != "_"} <= known


def test_the_defaults_of_transformers_change_nothing(tmp_path):
    defaults = transformers.GenerationConfig._get_default_generation_params()
    config = read(tmp_path, "config.json", hidden_size=8, **defaults)
    assert config.unfollowed == (
        "max_length=20 in config.json (an old default, which cuts any reply)",
    )
    assert config.max_length is None
    assert not read(tmp_path, **defaults | {"max_length": None, "length_penalty": 2}).unfollowed


@pytest.mark.parametrize(
    ("entries", "top_k"),
    [
        ({"do_sample": True}, 50),
        ({"do_sample": True, "top_k": None}, 50),
        ({"do_sample": True, "top_k": 0}, 0),
        ({"do_sample": True, "top_k": -1}, 0),
        ({"temperature": 0.5}, None),
    ],
)
def test_top_k(tmp_path, entries, top_k):
    assert read(tmp_path, **entries).sampling.get("top_k") == top_k


@pytest.mark.parametrize(
    "entries",
    [
        {"typical_p": 0.9, "guidance_scale": 0, "max_time": 0, "token_healing": True},
        {"num_beams": 4, "length_penalty": 2.0, "cache_implementation": "quantized"},
        {"presence_penalty": 1.5, "something_new": [1]},
        {"temperature": -1, "top_p": 1.5, "min_p": 2, "repetition_penalty": 0, "min_length": -1},
        {"max_new_tokens": 0, "no_repeat_ngram_size": -2, "stop_strings": [""]},
        {"stop_strings": ["\ud800"]},
    ],
    ids=lambda entries: next(iter(entries)),
)
def test_what_is_not_followed_is_named(tmp_path, entries):
    config = read(tmp_path, tokenizer=ours("bytes"), use_cache=False, other=0, **entries)
    assert [note.partition("=")[0] for note in config.unfollowed] == list(entries)
    assert config == GenerationConfig(1, frozenset({2}), unfollowed=config.unfollowed)


def test_stop_strings_need_a_tokenizer(tmp_path):
    config = read(tmp_path, stop_strings="a")
    assert not config.stop_strings
    assert "no tokenizer" in config.unfollowed[0]


def test_ids_that_the_model_lacks(tmp_path):
    entries = {"suppress_tokens": [-1, 3, 9], "bad_words_ids": [[9, 1], [2]]}
    config = read(tmp_path, sequence_bias=[[[1], 50], [[9], 1.0]], **entries).within(9)
    assert (config.suppress_tokens, config.bad_words_ids) == ((3,), ((2,),))
    assert config.sequence_bias == (((1,), 50.0),)
    assert len(config.unfollowed) == 3


@pytest.mark.parametrize(("length", "followed"), [(4096, None), (0, None), (100, 100)])
def test_genai_writes_its_context_as_max_length(tmp_path, length, followed):
    search = {"max_length": length, "top_p": 0, "random_seed": -1, "early_stopping": True}
    config = read(tmp_path, "genai_config.json", model={"context_length": 4096}, search=search)
    assert config == GenerationConfig(None, frozenset(), max_length=followed)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("eos_token_id", "2"), ("top_k", 1.5), ("temperature", "hot"), ("do_sample", "false")],
        *[("temperature", 10**400), ("top_p", float("nan")), ("max_new_tokens", True)],
        *[("suppress_tokens", [[1]]), ("bad_words_ids", [1]), ("bad_words_ids", [[]])],
        *[("stop_strings", [1]), ("sequence_bias", {"1": 2}), ("sequence_bias", [[[1], "a"]])],
    ],
    ids=lambda value: f"{value!r:.20}",
)
def test_a_value_of_the_wrong_kind_is_refused(tmp_path, key, value):
    with pytest.raises(ModelError, match=rf"{key} in .*generation_config\.json"):
        read(tmp_path, **{key: value})
