"""Small trained tokenizers, chat templates and schemas."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer

STYLES = ["bytes", "legacy", "metaspace"]
PADDING = 13
SPECIALS = ["<unk>", "<s>", "</s>", "<|eot|>", "<|user|>"]
CORPUS = ['{"name": "the cat", "age": 12, "tags": ["yes", "no"], "ok": true} null café'] * 4

_TURNS = "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}</s>{% endfor %}"
_NAMES = "{% for tool in tools or [] %}{{ (tool.function or tool).name }}{% endfor %}"
TEMPLATES = {
    "hermes": _NAMES + _TURNS + "<tool_call>",
    "llama": _NAMES + _TURNS + '<|start_header_id|>"parameters":',
    "none": _TURNS,
    "foreign": "[TOOL]" + _NAMES + _TURNS,
}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def text(**limits):
    return {"type": "string", "maxLength": 6} | limits


SCHEMAS = [
    record(name=text(), age={"type": "integer", "minimum": 0, "maximum": 130}),
    record(
        tags={"type": "array", "items": {"enum": ["é", "日本", 'a"b', 1.5, None]}, "maxItems": 4}
    ),
    record(
        id={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}, on=text(format="date", maxLength=10)
    ),
    {"type": "number", "exclusiveMinimum": -2.5, "maximum": 7, "multipleOf": 0.5},
    {"anyOf": [{"type": "null"}, record(ok={"type": "boolean"}), text(minLength=2)]},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False},
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
        "description": "A linked list",
    },
    {"type": "object"},
]


def new_tokenizer(style):
    tokenizer = Tokenizer(models.BPE())
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = BpeTrainer(vocab_size=300, special_tokens=SPECIALS, initial_alphabet=alphabet)
        tokenizer.train_from_iterator(CORPUS, trainer)
        return tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(CORPUS, BpeTrainer(vocab_size=70))
    learnt = json.loads(tokenizer.to_str())["model"]
    fallback = [] if style == "incomplete" else [f"<0x{byte:02X}>" for byte in range(256)]
    ids = {token: i for i, token in enumerate([*SPECIALS, *fallback, *learnt["vocab"]])}
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    if style == "legacy":
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer
