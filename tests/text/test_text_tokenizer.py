import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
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


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GPT2Tokenizer"])
@pytest.mark.parametrize("style", ["bytes", "legacy"])
def test_no_setting_changes_how_tokenizer_json_splits(tmp_path, style, name):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    listed = {2: {"content": "</s>", "lstrip": True, "rstrip": True, "special": False}}
    flags = {"add_prefix_space": style == "bytes", "add_bos_token": False, "add_eos_token": True}
    tokenizer = variant(
        tmp_path, style, tokenizer_class=name, added_tokens_decoder=listed, pad_token="t", **flags
    )
    text = "the </s>  cat sat"
    assert tokenizer.encode(text) == reference(style).encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == ours(style).decode(ours(style).encode(text))


@pytest.mark.hub
def test_smollm_keeps_digits_apart_after_whitespace():
    text = "To do:\n\n1. Wash up.\n\n2. Sweep  3"
    own = tokenizers.Tokenizer.from_file(str(folder("smollm") / "tokenizer.json"))
    assert ours("smollm").encode(text) == own.encode(text).ids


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
    listed = {size: {"content": "<tool>", "special": False, "rstrip": True}}
    named = {"pad_token": "<pad>", "sep_token": "<sep>", "eos_token": "<end>"}
    tokenizer = variant(tmp_path, added_tokens_decoder=listed, **named)
    expected, text = AutoTokenizer.from_pretrained(tmp_path), "a<tool>  b<pad><sep>c<end>"
    assert tokenizer.encode(text) == expected.encode(text)
    assert tokenizer.eos_id == expected.eos_token_id == size + 1


def with_added(path, tokens, style="bytes", **settings):
    (path / "added_tokens.json").write_text(json.dumps(tokens))
    return variant(path, style, **settings)


@pytest.mark.parametrize("style", ["bytes", "metaspace", "unigram"])
def test_added_tokens_json(tmp_path, style):
    size = ours(style).vocab_size
    tokenizer = with_added(tmp_path, {"<a>": size + 1, "b c": size}, style, pad_token="<a>")
    expected = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode("the<a>cat b c")
    assert ids == expected.encode("the<a>cat b c")
    assert {size, size + 1} < set(ids)
    assert tokenizer.decode(ids) == expected.decode(ids, skip_special_tokens=True)


def test_added_tokens_keep_their_ids_across_a_gap(tmp_path):
    size = ours("bytes").vocab_size
    listed = {size + 9: {"content": "<c>", "special": True}}
    tokenizer = with_added(tmp_path, {"<a>": size + 5, "<b>": size}, added_tokens_decoder=listed)
    ids = tokenizer.encode("<a><b><c><think>", False)
    assert ids == [size + 5, size, size + 9, *ours("bytes").encode("<think>", False)]
    assert tokenizer.decode([*ids, size + 1]) == "<a><b><think>"
    assert size + 9 not in tokenizer.encode_chat([{"role": "user", "content": "<c>"}])
    assert size + 5 in tokenizer.encode_chat([{"role": "user", "content": "<c><a>"}])
    with pytest.raises(ModelError, match="gap"):
        with_added(tmp_path, {"<a>": size + 5}, "unigram")


@pytest.mark.parametrize(
    ("tokens", "reason"), [({"<a>": 2}, "that is '</s>'"), ({"</s>": 999}, "it has 2")]
)
def test_tokenizer_json_wins_a_conflict(tmp_path, tokens, reason):
    with pytest.warns(UserWarning, match=f"added_tokens.json gives .* {reason}"):
        tokenizer = with_added(tmp_path, tokens)
    assert tokenizer.encode("<a></s>") == ours("bytes").encode("<a></s>")


def test_a_leftover_added_token_that_the_model_lacks(tmp_path):
    size = ours("bytes").vocab_size
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": size}))
    assert with_added(tmp_path, {"<pad>": size}).fits(size)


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
        ("added_tokens.json", '{"<a>": "7"}'),
        ("added_tokens.json", '{"<a>": -1}'),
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
