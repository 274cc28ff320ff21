"""A header's tokens, and the parts that they play."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from gguf import TokenType

from kvdecode.errors import ModelError
from kvdecode.files import checked

T = TypeVar("T")

CURE = "Name the original model's tokenizer with tokenizer=."
_PADDING = re.compile(r"\[PAD\d+\]")
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>", "[EOS]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>"),
}
"""A file names one EOS where its model has several, so these stop a reply, as in llama.cpp."""


class GgufVocabulary:
    """`roles` has the ids of `bos`, `eos`, `eot`, `eom` and `unk`, where the file has them."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self._metadata, self.name = metadata, name
        self.model = self.get("tokenizer.ggml.model", str, "none")
        tokens = self.get("tokenizer.ggml.tokens", list[str], [])
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]
        while self.tokens and _PADDING.fullmatch(self.tokens[-1]):
            self.tokens.pop()
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.types = self.for_each_token("tokenizer.ggml.token_type", int, TokenType.NORMAL)
        defaults = _SENTENCEPIECE_IDS if self.model == "llama" else {}
        roles = {
            role: self.get(f"tokenizer.ggml.{key}_token_id", int, defaults.get(role, -1))
            for role, key in _ROLES.items()
        }
        self.roles = {role: i for role, i in roles.items() if 0 <= i < len(self.tokens)}

    def get(self, key: str, kind: type[T], default: T) -> T:
        if key not in self._metadata:
            return default
        return checked(self._metadata[key], kind, f"{key} in {self.name}", "Download it again.")

    def for_each_token(self, key: str, kind: type[T], default: T) -> list[T]:
        values = self.get(key, list[kind], [default] * len(self.tokens))  # type: ignore[valid-type]
        if len(values) < len(self.tokens):
            raise ModelError(
                f"{self.name} has {len(self.tokens)} tokens, but only {len(values)} in {key}. "
                "Download it again."
            )
        return values[: len(self.tokens)]

    def stop_ids(self) -> list[int]:
        names = _ENDS & self.ids.keys()
        if {"<|return|>", "<|call|>"} <= names:
            names.discard("<|end|>")  # In gpt-oss it ends the reasoning, and the answer follows.
        if "</s>" in self.ids and self.types[self.ids["</s>"]] == TokenType.CONTROL:
            names.add("</s>")  # In Qwen's and Gemma's vocabularies it is a tag of HTML.
        named = (self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles)
        return sorted({*named, *map(self.ids.__getitem__, names)})

    def special_ids(self) -> set[int]:
        kinds = TokenType.CONTROL, TokenType.UNKNOWN
        marked = (index for index, kind in enumerate(self.types) if kind in kinds)
        return {*marked, *self.stop_ids()}
