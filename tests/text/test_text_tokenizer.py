import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_models import EVERY, folder, ours, reference, variant
from transformers import AutoTokenizer

from kvdecode.errors import ModelError, RequestError
from kvdecode.text import GenerationConfig, Tokenizer, read_generation_config

FRAGMENTS = ["the", " cat", " ", "  ", "\n", "é", "日本", "😀", "</s>", "<|im_end|>", "12", "\0"]


@pytest.mark.parametrize("style", EVERY)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(text=st.lists(st.sampled_from(FRAGMENTS)).map("".join), special=st.booleans())
def test_ids_and_text_match_transformers(style, text, special):
    ids = ours(style).encode(text, special)
    assert ids == reference(style).encode(text, add_special_tokens=special)
    assert ours(style).decode(ids, special) == reference(style).decode(ids, special)
    assert ours(style).vocab_size == len(reference(style))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize("prefix", [None, False])
def test_llama_class_beside_each_model_type(tmp_path, model_type, prefix):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = variant(tmp_path, "llama", add_prefix_space=prefix)
    expected = AutoTokenizer.from_pretrained(tmp_path)
    for text in (" the</s>cat", "the"):
        assert tokenizer.encode(text) == expected.encode(text)


def test_long_texts_from_several_threads():
    texts = [f"{i} the cat sat " * 500 for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ours("bytes").encode, texts)) == reference("bytes")(texts).input_ids


@pytest.mark.parametrize("style", ["bytes", "legacy", "metaspace"])
def test_a_written_bos_is_not_doubled(style):
    assert reference(style).encode("<s>the")[:2] == [1, 1]
    assert ours(style).encode("<s>the") == reference(style).encode("<s>the")[1:]


def test_lone_surrogate():
    with pytest.raises(RequestError, match="surrogate"):
        ours("bytes").encode("a\ud83d")


def test_tokens_that_only_the_settings_have(tmp_path):
    size = ours("metaspace").vocab_size
    listed = {size: {"content": "<tool>", "special": False}, 2: {"content": "</s>", "rstrip": True}}
    listed[2]["special"] = True
    tokenizer = variant(tmp_path, added_tokens_decoder=listed, eos_token="<end>")
    expected = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode("a<tool>b</s>  c<end>") == expected.encode("a<tool>b</s>  c<end>")
    assert tokenizer.eos_id == expected.eos_token_id == size + 1


def test_special_tokens_map_in_utf16(tmp_path):
    source = (folder("bytes") / "tokenizer.json").read_text("utf-8")
    (tmp_path / "tokenizer.json").write_text(source, "utf-8-sig")
    names = json.dumps({"eos_token": {"content": "</s>"}})
    (tmp_path / "special_tokens_map.json").write_text(names, "utf-16")
    tokenizer = Tokenizer.load(tmp_path)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (None, 2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", ""),
        ("tokenizer.json", '{"model": 3}'),
        ("tokenizer_config.json", "{"),
        ("tokenizer_config.json", '{"chat_template": 3}'),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}'),
    ],
)
def test_broken_files(tmp_path, name, content):
    variant(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=name):
        Tokenizer.load(tmp_path)


def test_a_file_that_makes_the_library_panic(tmp_path):
    processor = json.loads((folder("bytes") / "tokenizer.json").read_bytes())["post_processor"]
    with pytest.raises(ModelError, match="not a usable tokenizer"):
        variant(tmp_path, definition={"post_processor": processor | {"special_tokens": {}}})


def test_empty_folder(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    assert read_generation_config(tmp_path, None) == GenerationConfig(None, frozenset(), False, {})


def test_generation_config_gathers_every_eos(tmp_path):
    generation = {"eos_token_id": [7, 8], "do_sample": True, "top_k": 20, "top_p": None, "x": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "config.json").write_text('{"eos_token_id": 9, "bos_token_id": 0, "min_p": 0.1}')
    expected = GenerationConfig(0, frozenset({2, 7, 8, 9}), True, {"top_k": 20})
    assert read_generation_config(tmp_path, ours("bytes")) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [("eos_token_id", "2"), ("top_k", 1.5), ("temperature", "hot"), ("do_sample", "false")],
)
def test_bad_generation_config(tmp_path, key, value):
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ModelError, match=key):
        read_generation_config(tmp_path, None)
