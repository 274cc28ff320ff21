"""Drafts from the sequence itself: what followed its last tokens when they came before."""

_CHANCES = (0.0, 0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.8, 0.9)
"""By the length of a match, how often it goes on, until the sequence itself shows otherwise."""
_LONG = len(_CHANCES) - 1
_LEARNING = 0.15
_MOST_MISSED = 16
"""After more new tokens than this, it starts again from the last."""


class Lookup:
    """Every guess is scored, so it learns without drafting.

    It searches a string with a character for each token. An index would take longer to build for a
    cached prompt than a short reply takes, and a search is far quicker than attention is.
    """

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the live sequence, and may only grow."""
        self._tokens = tokens
        self._text = ""
        self._source = 0
        self._matched = 0
        """How many tokens before `_source` are known to equal the last of `_text`."""
        self._chances = list(_CHANCES)

    def chances(self, most: int) -> list[float]:
        """For each token that it can draft, the chance that it is right if those before are."""
        self._read()
        if not self._matched:
            return []
        return (self._chances[self._matched :] + self._chances[-1:] * most)[:most]

    def draft(self, count: int) -> list[int]:
        """A match that runs into the sequence's end is a cycle, and goes round again."""
        period = len(self._text) - self._source
        return [self._tokens[self._source + i % period] for i in range(count)]

    def _read(self) -> None:
        tokens, chances, seen = self._tokens, self._chances, len(self._text)
        self._text = text = self._text + "".join([chr(token & 0xFFFFF) for token in tokens[seen:]])
        if not seen or len(text) - seen > _MOST_MISSED:
            seen, self._matched = len(text) - 1, 0
        for end in range(seen + 1, len(text) + 1):
            if self._matched:
                hit = tokens[self._source] == tokens[end - 1]
                length = min(self._matched, _LONG)
                # Long matches are many and each says little, so they weigh less.
                chances[length] += (hit - chances[length]) * _LEARNING / (1 + (length == _LONG))
                self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
            while self._matched < 3 and (size := max(self._matched + 1, 2)) < end:
                if (start := text.rfind(text[end - size : end], 0, end - 1)) < 0:
                    break
                self._source, self._matched = start + size, size
