"""A folder without tokenizer.json, against transformers and against real models' own."""

import json
import random
import shutil

import pytest
import tokenizers
from checkpoints import tiny, tiny_llama
from family_tokenizers import folder
from text_models import folder as real_folder
from transformers import AutoTokenizer

from kvdecode import LLM, ModelError, RequestError
from kvdecode.text import Tokenizer

FRAGMENTS = [
    *("the", " cat", "THE", "'LL", "'ll", " ", "  ", "\n", "\n\n", ".", "#", "12345", "7"),
    *("e\u0301", "é", "日本", "😀", '{"a": ', "<|endoftext|>", "<|padding|>", "<new>"),
]


def texts():
    rng = random.Random(0)
    return ("".join(rng.choices(FRAGMENTS, k=rng.randint(0, 8))) for _ in range(200))


def write(path, source, config=(), **settings):
    model = json.loads((source / "tokenizer.json").read_bytes())["model"]
    merges = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
    (path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    if config:
        (path / "config.json").write_text(json.dumps(config))
    return len(model["vocab"])


@pytest.mark.parametrize(
    "settings",
    [{}, {"add_prefix_space": True}, {"add_bos_token": True, "bos_token": "<new>"}],
    ids=str,
)
@pytest.mark.parametrize(
    ("style", "name", "model_type"),
    [
        ("granite", "GPT2Tokenizer", "llama"),
        ("granite", "CodeGenTokenizerFast", "llama"),
        ("granite", None, "gpt2"),
        ("neox", None, "gpt_neox"),
        ("qwen2", "Qwen2Tokenizer", "llama"),
        ("qwen2", None, "qwen3"),
    ],
)
def test_ids_and_text_match_transformers(tmp_path, style, name, model_type, settings):
    size = write(
        tmp_path, folder(style), {"model_type": model_type}, tokenizer_class=name, **settings
    )
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": size}))
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in texts():
        ids = ours.encode(f"a{text}")
        assert ids == theirs.encode(f"a{text}"), text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_real_models_split_as_they_were_trained(tmp_path, name):
    """Both name GPT-2's class, but only one keeps digits apart."""
    write(tmp_path, real_folder(name), tokenizer_class="GPT2Tokenizer")
    ours = Tokenizer.load(tmp_path)
    own = tokenizers.Tokenizer.from_file(str(real_folder(name) / "tokenizer.json"))
    for text in texts():
        assert ours.encode(text) == own.encode(text).ids, text


@pytest.mark.parametrize(
    ("style", "name", "reason"),
    [
        ("granite", "RobertaTokenizer", "how a RobertaTokenizer splits"),
        ("granite", None, "model type 'llama'"),
        ("phi4", "GPT2Tokenizer", "no word of a GPT2Tokenizer"),
        ("granite", "Qwen2Tokenizer", "no word of a Qwen2Tokenizer"),
    ],
)
def test_an_unknown_way_of_splitting_is_refused(tmp_path, style, name, reason):
    write(tmp_path, folder(style), {"model_type": "llama"}, tokenizer_class=name)
    with pytest.raises(ModelError, match=reason):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("vocab.json", '{"a": "b"}'),
        ("merges.txt", "a b c"),
        ("merges.txt", "no such"),
        ("added_tokens.json", '{"<new>": 5}'),
        ("added_tokens.json", '{"<a>": 900, "<b>": 900}'),
    ],
)
def test_broken_files(tmp_path, name, content):
    write(tmp_path, folder("granite"), tokenizer_class="GPT2Tokenizer")
    (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=name):
        Tokenizer.load(tmp_path)


def test_a_farther_tokenizer_json_comes_first(tmp_path):
    write(tmp_path, folder("granite"), tokenizer_class="GPT2Tokenizer")
    assert Tokenizer.load([tmp_path, folder("llama2")]).named["bos_token"] == "<s>"


def test_a_model_takes_text_or_says_why_not(tmp_path):
    tiny_llama(tmp_path / "bpe", vocab_size=400)
    shutil.copytree(tmp_path / "bpe", tmp_path / "spm")
    write(tmp_path / "bpe", folder("granite"), tokenizer_class="GPT2Tokenizer")
    with LLM(tmp_path / "bpe", threads=1) as llm:
        assert llm.detokenize(llm.tokenize("The cat")) == "The cat"
    (tmp_path / "spm" / "tokenizer.model").write_bytes(b"\n")
    with LLM(tmp_path / "spm", threads=1) as llm:
        assert len(llm.generate([1], max_tokens=2, ignore_eos=True).token_ids) == 2
        with pytest.raises(RequestError, match=r"SentencePiece tokenizer\.model"):
            llm.generate("The cat")


def test_two_files_from_elsewhere_take_their_class_from_the_model(tmp_path):
    tiny("gpt2", tmp_path / "model", vocab_size=400)
    write(tmp_path, folder("granite"))
    with LLM(tmp_path / "model", tokenizer=tmp_path, threads=1) as llm:
        assert llm.detokenize(llm.tokenize("The cat")) == "The cat"
