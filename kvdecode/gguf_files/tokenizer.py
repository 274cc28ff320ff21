"""From a header's vocabulary to a `tokenizer.json` that gives llama.cpp's ids."""

import re
from typing import Any

from gguf import TokenType

from kvdecode.errors import ModelError
from kvdecode.gguf_files.pre_tokenizers import PRE_TOKENIZERS
from kvdecode.gguf_files.vocabulary import CURE, GgufVocabulary

Json = dict[str, Any]

_SPACE = "▁"
_LONGEST_PIECE = 512
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def tokenizer_json(vocabulary: GgufVocabulary) -> Json:
    if not vocabulary.tokens or len(vocabulary.ids) < len(vocabulary.tokens):
        problem = "lists a token twice" if vocabulary.tokens else "lists no tokens"
        raise ModelError(f"{vocabulary.name} {problem}. {CURE}")
    match vocabulary.model:
        case "gpt2":
            definition, adds_bos = _byte_level(vocabulary)
        case "llama":
            prefix = vocabulary.get("tokenizer.ggml.add_space_prefix", bool, True)
            definition, adds_bos = _pieces(vocabulary, _merges_by_score(vocabulary), prefix), True
        case "gemma4":
            definition, adds_bos = _pieces(vocabulary, _listed_merges(vocabulary), False), True
        case other:
            raise ModelError(
                f"{vocabulary.name} has a tokenizer of the kind {other!r:.80}, which kvdecode does "
                f"not know. {CURE}"
            )
    if vocabulary.model != "gemma4":  # Its first files say no, though it needs one.
        adds_bos = vocabulary.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    return definition | {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary),
        "post_processor": _post_processor(vocabulary, adds_bos),
    }


def _byte_level(vocabulary: GgufVocabulary) -> tuple[Json, bool]:
    name = vocabulary.get("tokenizer.ggml.pre", str, "default")
    if (rule := PRE_TOKENIZERS.get(name)) is None:
        problem = f"has the pre-tokenizer {name!r:.80}, which kvdecode does not know"
        if name == "default":
            problem = "names no pre-tokenizer, so it does not say how to cut text into words"
        raise ModelError(f"{vocabulary.name} {problem}. {CURE}")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    model = {"type": "BPE", "vocab": vocabulary.ids, "merges": _listed_merges(vocabulary)}
    return {
        "normalizer": {"type": "NFC"}
        if vocabulary.get("tokenizer.ggml.normalizer.nfc", bool, False)
        else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
        "model": model | {"ignore_merges": rule.whole_words},
        "decoder": _BYTES,
    }, rule.adds_bos


def _pieces(vocabulary: GgufVocabulary, merges: list[tuple[str, str]], prefix: bool) -> Json:
    """SentencePiece's kind. With a `prefix`, each stretch between added tokens gains a space."""
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model: Json = {"type": "BPE", "vocab": vocabulary.ids, "merges": merges, "byte_fallback": True}
    if "unk" in vocabulary.roles:
        model["unk_token"] = vocabulary.tokens[vocabulary.roles["unk"]]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _listed_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    ids, merges = vocabulary.ids, []
    for line in dict.fromkeys(vocabulary.get("tokenizer.ggml.merges", list[str], [])):
        rest, _, right = line[1:].partition(" ")  # The first token may itself be a space.
        if (left := line[:1] + rest) in ids and right in ids and left + right in ids:
            merges.append((left, right))
    if not merges:
        raise ModelError(f"{vocabulary.name} has no merges for its tokens. {CURE}")
    return merges


def _merges_by_score(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score.

    Among equals, such as runs of spaces, it takes the leftmost. So does putting the longest first.
    """
    ids, scores = vocabulary.ids, vocabulary.for_each_token("tokenizer.ggml.scores", float, 0.0)
    pieces = [
        (-score, -len(token), token)
        for token, kind, score in zip(vocabulary.tokens, vocabulary.types, scores, strict=True)
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED) and len(token) <= _LONGEST_PIECE
    ]
    return [
        (token[:cut], token[cut:])
        for _, _, token in sorted(pieces)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _added_tokens(vocabulary: GgufVocabulary) -> list[Json]:
    """Phi-3's take the spaces after them. The format cannot say so, but the model's name does."""
    specials = vocabulary.special_ids()
    is_phi3 = bool(re.search("phi-?3", vocabulary.get("general.name", str, ""), re.IGNORECASE))
    flags = {"single_word": False, "lstrip": False, "normalized": False}
    return [
        {
            "id": index,
            "content": token,
            "special": index in specials,
            "rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            **flags,
        }
        for index, token in enumerate(vocabulary.tokens)
        if index in specials or vocabulary.types[index] == TokenType.USER_DEFINED
    ]


def _post_processor(vocabulary: GgufVocabulary, adds_bos: bool) -> Json:
    adds = {"bos": adds_bos, "eos": vocabulary.get("tokenizer.ggml.add_eos_token", bool, False)}
    ids = {role: i for role, i in vocabulary.roles.items() if adds.get(role)}
    start, end = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in ids) for role in adds)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*start, first, *end],
        "pair": [*start, first, second, *end],
        "special_tokens": {
            role: {"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]}
            for role, i in ids.items()
        },
    }
