"""Keeps special-token text that a user wrote from becoming a special token.

Before rendering, one character of each such text is swapped for a secret code, so the special
tokens left in the result are the template's own. If the user did write one, the template's are
renamed to secret aliases, and the text goes to a twin tokenizer that knows only those. It is
still encoded in one piece, so spaces and merges around the tokens come out as they always do.

A template that cuts a word out of the text, or changes its case, can spell a token that was not
there. So it also runs on text with every bracket hidden, and must write the same special tokens.
"""

import json
import re
import secrets
from collections.abc import Callable
from unicodedata import category

from kvdecode.text.tokenizer_json import TokenizerJson

_BRACKETS = ("Ps", "Pe", "Sm")  # Unicode counts < and > among the mathematical signs.


class Escaper:
    def __init__(self, backend: TokenizerJson) -> None:
        self._backend = backend
        self._twin: TokenizerJson | None = None
        texts = sorted(backend.specials.values(), key=len, reverse=True)
        self._longest = len(texts[0]) if texts else 0
        self._special = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._beginnings = {text[:cut] for text in texts for cut in range(1, len(text))}
        self._endings = {text[cut:] for text in texts for cut in range(1, len(text))}
        # Digits pass unchanged through a template's JSON, case and whitespace filters.
        self._secret = f"{secrets.randbelow(10**24):024}"
        self._code = re.compile(self._secret + "([0-9]{7})")
        self._aliases = {text: f"<{self._secret}:{i}>" for i, text in backend.specials.items()}
        ends = {end for text in texts for end in text[:1] + text[-1:]}
        self._brackets = {ord(c): self._coded(c) for c in ends if category(c) in _BRACKETS}

    def encode(
        self, render: Callable[[Callable[[str], str]], str], capacity: int | None
    ) -> list[int]:
        """The ids of what `render` gives, once it has put each user's text through its argument."""
        rendered = render(self._hide)
        # Templates look for tags such as </think>, so this one serves only where the two disagree.
        safe = render(lambda text: self._hide(text).translate(self._brackets))
        is_forged = self._special.findall(rendered) != self._special.findall(safe)
        return self._ids(safe if is_forged else rendered, capacity)

    def reveal(self, text: str) -> str:
        return self._code.sub(lambda code: chr(int(code[1])), text)

    def _coded(self, character: str) -> str:
        return f"{self._secret}{ord(character):07}"

    def _hide(self, text: str) -> str:
        """Break up special tokens in `text`, and halves at its ends that other text may finish."""
        places, position = set(), 0
        while found := self._special.search(text, position):
            places.add(found.start())
            position = found.start() + 1
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())  # Templates often trim.
        for size in range(1, min(self._longest, end - start + 1)):
            if text[end - size : end] in self._beginnings:
                places.add(end - size)
            if text[start : start + size] in self._endings:
                places.add(start + size - 1)
        pieces, position = [], 0
        for place in sorted(places):
            pieces += [text[position:place], self._coded(text[place])]
            position = place + 1
        return "".join([*pieces, text[position:]])

    def _ids(self, rendered: str, capacity: int | None) -> list[int]:
        """The ids of what a template made of hidden text."""
        text = self.reveal(rendered)
        ids = self._backend.encode(text, add_special_tokens=False, capacity=capacity)
        intended = self._special.findall(rendered)
        # The ids are counted as well, because a normalizer can make a token of look-alike text.
        found = sum(map(self._backend.specials.__contains__, ids))
        if self._special.findall(text) == intended and found <= len(intended):
            return ids
        aliased = self._special.sub(lambda special: self._aliases[special[0]], rendered)
        self._twin = self._twin or self._make_twin()
        return self._twin.encode(self.reveal(aliased), add_special_tokens=False, capacity=capacity)

    def _make_twin(self) -> TokenizerJson:
        """The same tokenizer with the same ids, where each special token has only its alias."""
        aliases, definition = self._aliases, self._backend.definition()
        definition["post_processor"] = None
        for token in definition["added_tokens"]:
            if alias := aliases.get(token["content"]):
                token.update(content=alias, normalized=False, single_word=False)
        # The model's own vocabulary often has them too, and could reach them from plain text.
        model = definition["model"]
        if isinstance(vocab := model["vocab"], dict):
            model["vocab"] = {aliases.get(token, token): i for token, i in vocab.items()}
        else:
            model["vocab"] = [[aliases.get(token, token), score] for token, score in vocab]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        if "merges" in model:
            pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
            model["merges"] = [p for p in pairs if aliases.keys().isdisjoint((*p, "".join(p)))]
        return TokenizerJson(json.dumps(definition))
