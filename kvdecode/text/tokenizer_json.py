"""A `tokenizer.json`, run by the `tokenizers` library, with guards on what it is given."""

import json
from collections.abc import Callable
from typing import Any

import tokenizers

from kvdecode.errors import PromptTooLongError, RequestError

ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Only the batch call releases the GIL, and it starts a thread pool to do so.
_LONG_TEXT = 4096


class TokenizerJson:
    """It never changes, so threads can share it."""

    def __init__(self, source: str) -> None:
        self._source = source.encode()
        inner: Any = tokenizers.Tokenizer.from_str(source)
        self.decoder: dict[str, Any] | None = inner.decoder and json.loads(
            inner.decoder.__getstate__()
        )
        inner.no_padding()
        inner.no_truncation()
        added = inner.get_added_tokens_decoder()
        self._inner = inner
        self.added: dict[str, dict[str, bool]] = {
            token.content: {flag: getattr(token, flag) for flag in ADDED_TOKEN_FLAGS}
            for token in added.values()
        }
        self.specials: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self.vocab_size: int = max(inner.get_vocab_size(), max(added, default=-1) + 1)
        self.token_to_id: Callable[[str], int | None] = inner.token_to_id
        self.id_to_token: Callable[[int], str | None] = inner.id_to_token
        self.automatic_start = self.encode("", add_special_tokens=True)[:1]

    def definition(self) -> dict[str, Any]:
        """A fresh copy of the JSON, from which to derive another tokenizer."""
        definition: dict[str, Any] = json.loads(self._source)
        return definition

    def encode(self, text: str, add_special_tokens: bool, capacity: int | None = None) -> list[int]:
        """With a `capacity`, a text that is far longer is refused from its beginning alone."""
        if capacity is not None:
            self._check_beginnings(text, capacity)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt holds a lone surrogate, {text[error.start]!a}, after "
                f"{text[max(0, error.start - 20) : error.start]!r}. That is not valid Unicode: "
                "check how the text was decoded or cut."
            ) from None
        if len(text) < _LONG_TEXT:
            found = self._inner.encode(text, add_special_tokens=add_special_tokens)
        else:
            (found,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = found.ids
        return ids

    def decode(self, ids: list[int], skip_special: bool) -> str:
        if len(ids) < _LONG_TEXT:
            text = self._inner.decode(ids, skip_special_tokens=skip_special)
        else:
            (text,) = self._inner.decode_batch([ids], skip_special_tokens=skip_special)
        return str(text)

    def _check_beginnings(self, text: str, capacity: int) -> None:
        """Encoding takes over 100 bytes a character. A cut changes only the tokens next to it."""
        plenty = 2 * capacity + 1024
        count, step = 0, min(8 * plenty, 1 << 16)
        for size in range(step, len(text), step):
            if (count := count + len(self.encode(text[size - step : size], False))) > plenty:
                raise PromptTooLongError(
                    f"The prompt has {count} tokens in its first {size} of {len(text)} characters, "
                    f"which exceeds the capacity of {capacity}. Shorten it.",
                    count,
                    capacity,
                )
