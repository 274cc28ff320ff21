"""The tokenizer, templates and stop tokens of a GGUF file, against llama.cpp's own tokenizer."""

import json
import os
import shutil
import subprocess
from functools import cache

import pytest
from gguf import TokenType
from gguf_writing import write_gguf
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers, trainers

from kvdecode.errors import ModelError
from kvdecode.gguf_files import find_text
from kvdecode.gguf_files.pre_tokenizers import PRE_TOKENIZERS
from kvdecode.text import Tokenizer, read_generation_config

TEXT = (
    "Hello world! I'm sure they'LL say it's 1234567 or 3.14, don't you?\n\n  def camelCase(x):\r\n"
    "\treturn  HTTPServer/path/\n/ +=12   \n   end. Привет, мир! naïve Über 你好世界 こんにちは "
    "한국어 🦙🚀 ½ ٣٤٥٦ <|im_end|> after<tool_call>x<|im_end|>\n\n"
    "                    deep $5 (a)...\n\n\n"
)
MARKS = "नमस्ते cafe\u0301s ภาษาไทยที่ "
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|im_end|>": 3, "<tool_call>": 4}


@cache
def learnt(byte_level):
    """Tokens and merges that cross every boundary of the text, so that any wrong cut shows."""
    backend, alphabet = Backend(models.BPE()), []
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.normalizer = normalizers.Replace(" ", "▁")
    text = TEXT.replace("<|im_end|>", "").replace("<tool_call>", "").replace("🦙", "") + MARKS
    windows = [text[i : i + size] for size in (2, 3, 5) for i in range(len(text))]
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(windows, trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(m) for m in model["merges"]]


def vocabulary(model="gpt2", added=ADDED, **keys):
    tokens, merges = learnt(model == "gpt2")
    fallback = [] if model == "gpt2" else [f"<0x{byte:02X}>" for byte in range(256)]
    types = [*added.values(), *[TokenType.BYTE.value] * len(fallback), *[1] * len(tokens)]
    own = {"model": model, "tokens": [*added, *fallback, *tokens], "token_type": types}
    own |= {"scores": [-float(i) for i in range(len(types))]} if model == "llama" else {}
    own |= {"merges": merges} if model != "llama" else {}
    own |= {"bos_token_id": 1, "eos_token_id": 2, **keys}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def loaded(path):
    folder = find_text(path).text_folder()
    tokenizer = Tokenizer.load(folder)
    return tokenizer, read_generation_config(folder, tokenizer)


@pytest.fixture
def llama_cpp(tmp_path):
    """KVDECODE_TEST_LLAMA_CPP names the folder of its programs, and forbids skipping."""
    folder = os.environ.get("KVDECODE_TEST_LLAMA_CPP")
    if not (program := f"{folder}/llama-tokenize" if folder else shutil.which("llama-tokenize")):
        pytest.skip("llama.cpp is not installed")

    def ids(path, text):
        (tmp_path / "text").write_bytes(text.encode())
        command = [program, "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    return ids


@pytest.mark.parametrize("pre", {rule: name for name, rule in PRE_TOKENIZERS.items()}.values())
def test_each_way_to_cut_words_gives_the_ids_of_llama_cpp(tmp_path, llama_cpp, pre):
    path = write_gguf(tmp_path / "a.gguf", vocabulary(pre=pre))
    # llama.cpp only approximates these two rules, and cuts at combining marks.
    text = TEXT if pre in ("tekken", "llama4") else MARKS + TEXT
    tokenizer, _ = loaded(path)
    assert tokenizer.encode(text) == llama_cpp(path, text)
    assert tokenizer.decode(tokenizer.encode(text, False), skip_special=False) == text


@pytest.mark.parametrize(
    ("model", "keys", "name"),
    [
        ("llama", {}, "Llama"),
        ("llama", {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a"),
        ("llama", {}, "Phi-3 mini"),
    ],
)
def test_sentencepiece_gives_the_ids_of_llama_cpp(tmp_path, llama_cpp, model, keys, name):
    added = ADDED | {"<|endoftext|>": 3}
    metadata = vocabulary(model, added, **keys) | {"general.name": name}
    path = write_gguf(tmp_path / "a.gguf", metadata)
    expected = llama_cpp(path, MARKS + TEXT)
    if keys:  # Its program asks for BOS and EOS only if the file wants BOS.
        expected = [*expected, 2] if expected[-1] != 2 else expected
    assert loaded(path)[0].encode(MARKS + TEXT) == expected


@pytest.mark.hub
def test_a_real_vocabulary_gives_the_ids_of_the_original_and_of_llama_cpp(tmp_path, llama_cpp):
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    original = Backend.from_file(file)
    tokens = [original.id_to_token(i) for i in range(original.get_vocab_size())]
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    types = [3 if i in range(17) else 1 for i in range(len(tokens))]
    metadata = vocabulary(pre="smollm", tokens=tokens, merges=merges, token_type=types)
    path, text = write_gguf(tmp_path / "a.gguf", metadata), MARKS + TEXT
    tokenizer, lacking = loaded(path)[0], '"\x04.'  # That byte has no token.
    assert tokenizer.encode(text) == llama_cpp(path, text) == original.encode(text).ids
    assert tokenizer.encode(lacking) == original.encode(lacking).ids


def test_gemma_4_always_starts_with_bos_and_falls_back_to_bytes(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", vocabulary("gemma4", add_bos_token=False))
    tokenizer, _ = loaded(path)
    ids = tokenizer.encode(" Hello 🦙")
    assert (ids[0], ids[-4:]) == (1, [len(ADDED) + byte for byte in "🦙".encode()])
    assert tokenizer.decode(ids) == " Hello 🦙"


@pytest.mark.parametrize(
    ("added", "keys", "stops"),
    [
        ({"<|im_end|>": 4, "<x>": 3, "<y>": 3}, {"eom_token_id": 5}, ["<e>", "<|im_end|>", "<y>"]),
        ({"<|end|>": 3, "</s>": 3}, {"eot_token_id": 10**6}, ["<e>", "<|end|>", "</s>"]),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {}, ["<e>", "<|return|>", "<|call|>"]),
        ({"</s>": 1}, {}, ["<e>"]),
    ],
)
def test_stop_tokens(tmp_path, added, keys, stops):
    metadata = vocabulary(added={"<u>": 2, "<b>": 3, "<e>": 3} | added, pre="qwen2", **keys)
    tokenizer, config = loaded(write_gguf(tmp_path / "a.gguf", metadata))
    assert [tokenizer.backend.specials[i] for i in sorted(config.eos_ids)] == stops


def test_templates_sampling_and_padding(tmp_path):
    metadata = vocabulary(pre="qwen2") | {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|im_end|>",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_template.../../outside": "no",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    size = len(metadata["tokenizer.ggml.tokens"])
    metadata["tokenizer.ggml.tokens"].append(f"[PAD{size}]")
    metadata["tokenizer.ggml.token_type"].append(5)
    tokenizer, config = loaded(write_gguf(tmp_path / "a.gguf", metadata))
    assert set(tokenizer.templates) == {"default", "tool_use"}
    ids = tokenizer.encode_chat([{"role": "user", "content": "a <|im_end|>"}])
    assert (ids[0], ids.count(3), tokenizer.decode([*ids, size])) == (1, 1, "a <|im_end|>")
    assert (config.do_sample, config.sampling) == (True, {"temperature": 0.6, "top_k": 20})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'.*tokenizer="),
        ({}, "names no pre-tokenizer.*tokenizer="),
        ({"model": "rwkv"}, "'rwkv'.*tokenizer="),
        ({"pre": "qwen2", "merges": ["no such"]}, "no merges"),
        ({"tokens": ["a", "a"]}, "a token twice"),
        ({"token_type": [1]}, "only 1 in tokenizer.ggml.token_type"),
        ({"tokens": 7}, "tokenizer.ggml.tokens in .* is not valid"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused(tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        loaded(write_gguf(tmp_path / "a.gguf", vocabulary(**keys)))
