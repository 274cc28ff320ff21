"""A model's tokens as llguidance sees them: the bytes that each adds to a streamed text."""

from kvdecode.text import Tokenizer

_FORCED_BYTES = 1024
"""A forced text is tokenized anew at each step, for its first token. This much decides that."""


class Vocabulary:
    """What `llguidance.TokenizerWrapper` wraps.

    Its EOS is one past the model's last token, since which tokens end a text is up to a request.
    The model's own EOS, like any special token, matches no text.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._backend = backend = tokenizer.backend
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), b"<|end|>"]
        self.eos_token_id = vocab_size
        self.special_token_ids = [vocab_size]
        for token in backend.specials.keys() | eos_ids:
            if token < vocab_size:
                self.tokens[token] = (backend.id_to_token(token) or f"<[{token}]>").encode()
                self.special_token_ids.append(token)
        self._specials = frozenset(self.special_token_ids)
        # Of equal tokens the last is kept, because SentencePiece's fallback bytes come first.
        self._ids = {text: i for i, text in enumerate(self.tokens) if i not in self._specials}
        self._longest = max(map(len, self._ids), default=0)

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly the text that a grammar forces: the usual ones, if they do.

        A tokenizer may normalise a text, and SentencePiece puts a space first. An opening
        newline takes that space away from the rest.
        """
        text = text[:_FORCED_BYTES]
        for opening in ("", "\n"):
            ids = self._backend.encode(opening + text.decode(errors="ignore"), False)
            spelt = b""
            for start in reversed(range(len(ids))):
                if ids[start] > self.eos_token_id or ids[start] in self._specials:
                    break
                if (spelt := self.tokens[ids[start]] + spelt) == text:
                    return ids[start:]
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """It stops at a byte that no token starts with."""
        ids = []
        while text:
            sizes = range(min(self._longest, len(text)), 0, -1)
            if not (size := next((size for size in sizes if text[:size] in self._ids), 0)):
                break
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids
