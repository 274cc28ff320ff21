"""Log-probabilities in the two shapes that the protocol has."""

import codecs
from collections.abc import Iterable
from typing import Any

from kvdecode.results import TokenLogprob
from kvdecode.text import Tokenizer

_LEAST = -9999.0
"""What the protocol writes for an impossible token, since JSON has no infinity."""


def for_chat(tokenizer: Tokenizer, entries: Iterable[TokenLogprob]) -> dict[str, Any]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        name, raw = _spell(tokenizer, token)
        return {"token": name, "logprob": _finite(logprob), "bytes": list(raw)}

    content = (
        describe(entry.token_id, entry.logprob)
        | {"top_logprobs": [describe(*other) for other in entry.top.items()]}
        for entry in entries
    )
    return {"content": content, "refusal": None}


class Columns:
    """The shape of /v1/completions: a list for each property, with offsets into the text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, TokenLogprob | None, int]] = []

    def add_prompt(self, text: str, first: int, rest: Iterable[TokenLogprob]) -> None:
        for token, entry in [(first, None), *((entry.token_id, entry) for entry in rest)]:
            name, raw = self._add(token, entry, min(self._offset, len(text)))
            if not raw:  # A special token is in the text only if the caller wrote it.
                self._offset += len(name) * text.startswith(name, self._offset)
            else:
                piece = self._decoder.decode(raw)
                made_up = piece.startswith(" ") and not text.startswith(piece, self._offset)
                self._offset += len(piece) - made_up  # SentencePiece puts a space in front.
        self._decoder.reset()
        self._offset = len(text)

    def take(self, entries: Iterable[TokenLogprob]) -> dict[str, Any]:
        """The columns for these new tokens, after those of a prompt that was just added."""
        for entry in entries:
            _, raw = self._add(entry.token_id, entry, self._offset)
            self._offset += len(self._decoder.decode(raw))
        rows, self._rows = self._rows, []
        return {
            "tokens": (name for name, _, _ in rows),
            "token_logprobs": (entry and _finite(entry.logprob) for _, entry, _ in rows),
            "top_logprobs": (entry and self._top(entry) for _, entry, _ in rows),
            "text_offset": (offset for _, _, offset in rows),
        }

    def _add(self, token: int, entry: TokenLogprob | None, offset: int) -> tuple[str, bytes]:
        name, raw = _spell(self._tokenizer, token)
        self._rows.append((name, entry, offset))
        return name, raw

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top.items(), (entry.token_id, entry.logprob)):
            top.setdefault(_spell(self._tokenizer, token)[0], _finite(logprob))
        return top


def _spell(tokenizer: Tokenizer, token: int) -> tuple[str, bytes]:
    """A token's name, and the bytes that it adds to the text."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode() or tokenizer.decode([token], skip_special=False), raw
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST else _LEAST
