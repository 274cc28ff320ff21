"""What each token adds to the text, worked out from the tokenizer's decoder on first use."""

import re
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.text.tokenizer_json import TokenizerJson

# Bytes to append; or one fallback byte, which is judged with its neighbours; or a skipped token.
Piece = bytes | int | None

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE = re.compile(r"(Replace |Metaspace )*(ByteFallback )?(Fuse (Strip )?)?")

# Byte-level vocabularies write a visible byte as itself, and the others as U+0100 onwards.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _INVISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_INVISIBLE)
}


class Spelling:
    """A decoder, restated a token at a time.

    `table` remembers the pieces of tokens that do not start the text, for all streams.
    Up to `strip_count` of `strip_byte` are dropped from the start of the text.
    """

    def __init__(self, backend: TokenizerJson, shown: frozenset[int] = frozenset()) -> None:
        self._backend, self._shown = backend, shown
        self._steps = _flatten(backend.decoder)
        self.table: dict[int, Piece] = {}
        self.strip_byte = self.strip_count = 0
        kinds = "".join(step["type"] + " " for step in self._steps)
        if kinds == "ByteLevel ":
            self._spell = self._byte_level
        elif kinds in ("", "WordPiece "):
            self._spell = self._joined
        elif _SENTENCEPIECE.fullmatch(kinds) and all(map(_streams, self._steps)):
            self._spell = self._sentencepiece
            if (last := self._steps[-1])["type"] == "Strip":
                self.strip_byte, self.strip_count = ord(last["content"]), last["start"]
        else:
            raise ModelError(
                f"The decoder in tokenizer.json ({kinds.strip()}) cannot be run a token at a time. "
                "Byte-level, SentencePiece and WordPiece decoders can: name one with tokenizer=."
            )

    def piece(self, token_id: int, first: bool) -> Piece:
        """The piece of a token. `first` says that no token with text comes before it."""
        if token_id in self._shown:
            return self._backend.specials[token_id].encode()
        if not 0 <= token_id < self._backend.vocab_size or token_id in self._backend.specials:
            return None
        token = self._backend.id_to_token(token_id)
        return None if token is None else self._spell(token_id, token, first)

    def _byte_level(self, token_id: int, token: str, first: bool) -> Piece:
        try:
            return bytes(_BYTE_OF[character] for character in token)
        except KeyError:  # Not in the byte alphabet, so it stands for itself.
            return token.encode()

    def _joined(self, token_id: int, token: str, first: bool) -> Piece:
        alone = self._backend.decode([token_id], True)
        text = alone if first else self._backend.decode([token_id] * 2, True)[len(alone) :]
        return text.encode()

    def _sentencepiece(self, token_id: int, token: str, first: bool) -> Piece:
        for step in self._steps:
            if step["type"] == "Replace":
                token = token.replace(step["pattern"]["String"], step["content"])
            elif step["type"] == "Metaspace":
                dropped = first and step["prepend_scheme"] != "never"
                token = token.replace(step["replacement"], "" if dropped else " ")
            elif step["type"] == "ByteFallback" and (byte := _FALLBACK_BYTE.fullmatch(token)):
                return int(byte[1], 16)
        return token.encode()


def _flatten(decoder: dict[str, Any] | None) -> list[dict[str, Any]]:
    if decoder is None:
        return []
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _flatten(inner)]
    return [decoder]


def _streams(step: dict[str, Any]) -> bool:
    """Whether a SentencePiece step has only the options that `Spelling` restates."""
    if step["type"] == "Strip":
        return not step["stop"] and step["content"].isascii()
    return step["type"] != "Replace" or "String" in step["pattern"]
