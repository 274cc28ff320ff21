"""Tokenizer folders for the tests: small trained ones of each style, and real ones."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer, UnigramTrainer
from transformers import PreTrainedTokenizerFast

from kvdecode.text import Tokenizer

SPECIALS = ["<unk>", "<s>", "</s>", "<|user|>", "[INST]"]
CORPUS = [
    "the cat sat on the mat, and the dog ate a banana. user assistant system",
    "a café is naïve:  abab abc ab aab <b> </b> [x] | INST unk s 0123456789",
] * 4
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}{{ '<|' + m.role + '|>' }}{% else %}[INST] {{ m.role }}{% endif %}"
    "{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[INST] assistant{% endif %}"
)
STYLES = ["bytes", "legacy", "metaspace", "llama", "unigram"]
HUB = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
EVERY = STYLES + [pytest.param(name, marks=pytest.mark.hub) for name in HUB]

_ROOT = tempfile.TemporaryDirectory()


def _byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=330, special_tokens=SPECIALS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([*CORPUS, "日本語 😀😁 日本"] * 9, trainer)
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("é è"), AddedToken("éè")])
    return tokenizer


def _unigram():
    tokenizer = tokenizers.Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    trainer = UnigramTrainer(vocab_size=80, special_tokens=SPECIALS, unk_token="<unk>")
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def _byte_fallback(style):
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, BpeTrainer(vocab_size=90))
    learnt = json.loads(trained.to_str())["model"]
    tokens = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)] + [*learnt["vocab"], "▁▁"]
    model = models.BPE(
        {token: i for i, token in enumerate(tokens)},
        [*map(tuple, learnt["merges"]), ("▁", "▁")],
        unk_token="<unk>",
        byte_fallback=True,
        fuse_unk=True,
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(SPECIALS)
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@cache
def folder(style):
    if style in HUB:
        return Path(snapshot_download(HUB[style], allow_patterns=["*config.json", "*token*.json"]))
    makers = {"bytes": _byte_level, "unigram": _unigram}
    tokenizer = makers[style]() if style in makers else _byte_fallback(style)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=40, pad_token="<unk>")
    path = Path(_ROOT.name) / style
    path.mkdir()
    tokenizer.save(str(path / "tokenizer.json"))
    config = {
        "tokenizer_class": "LlamaTokenizer" if "llama" in style else "PreTrainedTokenizerFast",
        "legacy": False,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": TEMPLATE,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return path


@cache
def ours(style):
    return Tokenizer.load(folder(style))


@cache
def reference(style):
    """transformers, running `tokenizer.json` as it is. Its named classes rebuild the steps."""
    return PreTrainedTokenizerFast.from_pretrained(folder(style))


def variant(target, style="metaspace", definition=(), **settings):
    """Write a style's files into `target` with some entries replaced, and load them."""
    for name, changes in (("tokenizer.json", definition), ("tokenizer_config.json", settings)):
        entries = json.loads((folder(style) / name).read_bytes()) | dict(changes)
        (target / name).write_text(json.dumps(entries))
    return Tokenizer.load(target)
