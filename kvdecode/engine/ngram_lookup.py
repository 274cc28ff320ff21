"""Drafts from the sequence itself: what followed its last tokens when they came before."""

_SIZES = (3, 2)
"""The n-grams that are indexed, the most telling first."""
_CHANCES = (0.0, 0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.8, 0.9)
"""By the length of a match, how often it goes on, until the sequence itself shows otherwise."""
_LONG = len(_CHANCES) - 1
_LEARNING = 0.15


class Lookup:
    """Constant work for each token. Every guess is scored, so it learns without drafting."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the live sequence, and may only grow."""
        self._tokens = tokens
        self._after: dict[tuple[int, ...], int] = {}
        """The position after the latest occurrence of each n-gram."""
        self._seen = 0
        self._source = 0
        self._matched = 0
        """How many tokens before `_source` are known to equal those before `_seen`."""
        self._chances = list(_CHANCES)
        self._read(learning=0)

    def chances(self, most: int) -> list[float]:
        """For each token that it can draft, the chance that it is right if those before are."""
        self._read(_LEARNING)
        if not self._matched:
            return []
        return [self._chances[min(self._matched + i, _LONG)] for i in range(most)]

    def draft(self, count: int) -> list[int]:
        """A match that runs into the sequence's end is a cycle, and goes round again."""
        period = self._seen - self._source
        return [self._tokens[self._source + i % period] for i in range(count)]

    def _read(self, learning: float) -> None:
        tokens, chances = self._tokens, self._chances
        for end in range(self._seen + 1, len(tokens) + 1):
            if self._matched:
                hit = tokens[self._source] == tokens[end - 1]
                length = min(self._matched, _LONG)
                # Long matches are many and each says little, so they weigh less.
                chances[length] += (hit - chances[length]) * learning / (1 + (length == _LONG))
                self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
            for size in _SIZES:
                if size <= end:
                    gram = tuple(tokens[end - size : end])
                    if self._matched < size and gram in self._after:
                        self._source, self._matched = self._after[gram], size
                    self._after[gram] = end
        self._seen = len(tokens)
