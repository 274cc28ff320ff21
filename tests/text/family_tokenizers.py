"""A small tokenizer in each family's style: its pipeline, its class and its kinds of added token.

The templates are written for these tests. Each uses the Jinja features that its family's does.
"""

import json
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CORPUS = [
    "The cat's on the mat, and THE dog'll eat 12345 bananas.\n\nuser assistant system model tool",
    'a café is naïve:  {"name": "add", "arguments": {"a": 1}} <b> [x] | 日本語 😀',
] * 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ROOT = tempfile.TemporaryDirectory()


def _byte_level(digits=None, nfc=False, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=digits is None)]
    if digits:
        steps.insert(0, pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizers.NFC() if nfc else None
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet)
    )
    return tokenizer


def _sentencepiece(prefix, controls):
    """`prefix` is the step that puts a space before the text, if any does."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=120))
    learnt = json.loads(trained.to_str())["model"]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab, merges = {t: i for i, t in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    spaces = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    elif prefix == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = spaces
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * bool(prefix))
    return tokenizer


@dataclass
class Style:
    model_type: str
    tokenizer_class: str
    pipeline: dict
    specials: list[str]
    """The first two are BOS and EOS."""
    adds_bos: bool = False
    ordinary: list[str] = field(default_factory=list)
    """Added tokens that are not special."""
    strips: dict = field(default_factory=dict)
    """Flags of every special token but BOS."""
    settings: dict = field(default_factory=dict)


_CHATML = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
_TAGS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
]
_PHI = ["<|endoftext|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_GEMMA = ["<bos>", "<eos>", "<unk>", "<pad>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
_RUNS = ["\n\n", "▁▁", "▁▁▁", "<b>"]
_LLAMA3 = {"digits": r"\p{N}{1,3}", "ignore_merges": True}
_QWEN = {"digits": r"\p{N}", "nfc": True}
_HEADERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"]
_CONTROLS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
STYLES = {
    "llama2": Style(
        "llama",
        "LlamaTokenizer",
        {"prefix": "normalizer"},
        ["<s>", "</s>", "<unk>"],
        adds_bos=True,
        settings={"legacy": False},
    ),
    "llama3": Style(
        "llama",
        "PreTrainedTokenizerFast",
        _LLAMA3,
        ["<|begin_of_text|>", "<|eot_id|>", *_HEADERS],
        adds_bos=True,
        settings={"clean_up_tokenization_spaces": True},
    ),
    "mistral": Style(
        "mistral",
        "LlamaTokenizer",
        {"prefix": "metaspace"},
        ["<s>", "</s>", "<unk>", *_CONTROLS],
        adds_bos=True,
        settings={"legacy": False, "add_prefix_space": True},
    ),
    "smollm3": Style("smollm3", "PreTrainedTokenizerFast", _LLAMA3, _CHATML, ordinary=_TAGS),
    "qwen2": Style("qwen2", "Qwen2Tokenizer", _QWEN, _CHATML, ordinary=_TAGS[2:4]),
    "qwen3": Style("qwen3", "Qwen2Tokenizer", _QWEN, _CHATML, ordinary=_TAGS),
    "phi3": Style(
        "phi3",
        "LlamaTokenizer",
        {"prefix": "normalizer"},
        ["<s>", *_PHI, "<unk>", "</s>"],
        strips={"rstrip": True},
        settings={"legacy": False},
    ),
    "phi4": Style("phi3", "GPT2Tokenizer", _LLAMA3, _PHI, strips={"lstrip": True, "rstrip": True}),
    "gemma2": Style("gemma2", "GemmaTokenizer", {"prefix": None}, _GEMMA, True, _RUNS),
    "gemma3": Style(
        "gemma3_text",
        "GemmaTokenizer",
        {"prefix": None},
        [*_GEMMA, "<image_soft_token>"],
        adds_bos=True,
        ordinary=_RUNS,
        settings={"extra_special_tokens": {"image_token": "<image_soft_token>"}},
    ),
    "granite": Style(
        "granite",
        "GPT2Tokenizer",
        {},
        ["<|pad|>", "<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"],
    ),
    "neox": Style(
        "gpt_neox",
        "GPTNeoXTokenizer",
        {"nfc": True},
        ["<|padding|>", "<|endoftext|>"],
        ordinary=["    ", "   ", "  "],
    ),
}
_SHARED_TEMPLATES = {"qwen2": "qwen3", "phi4": "phi3", "gemma2": "gemma3"}


@cache
def folder(name):
    style = STYLES[name]
    if "prefix" in style.pipeline:
        inside = [text for text in style.specials if "|" not in text and "image" not in text]
        tokenizer = _sentencepiece(style.pipeline["prefix"], inside + style.ordinary)
    else:
        tokenizer = _byte_level(**style.pipeline)
    bos, eos, *_ = style.specials
    tokenizer.add_tokens([AddedToken(text, normalized=name == "neox") for text in style.ordinary])
    tokenizer.add_special_tokens(
        [
            AddedToken(text, special=True, **style.strips if text != bos else {})
            for text in style.specials
        ]
    )
    if style.adds_bos:
        start = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=start)

    path = Path(_ROOT.name) / name
    path.mkdir()
    tokenizer.save(str(path / "tokenizer.json"))
    added = json.loads((path / "tokenizer.json").read_bytes())["added_tokens"]
    settings = {
        "tokenizer_class": style.tokenizer_class,
        "bos_token": bos,
        "eos_token": eos,
        "add_bos_token": style.adds_bos,
        "added_tokens_decoder": {token.pop("id"): token for token in added},
    }
    (path / "tokenizer_config.json").write_text(json.dumps(settings | style.settings))
    (path / "config.json").write_text(json.dumps({"model_type": style.model_type}))
    template = Path(__file__).with_name("templates") / f"{_SHARED_TEMPLATES.get(name, name)}.jinja"
    (path / "chat_template.jinja").write_bytes(template.read_bytes())
    return path
