"""The server tokenizes a long text in parts, with every kind of tokenizer."""

import random
from functools import partial

import pytest
from text_models import EVERY, ours

from kvdecode.server.api.tokenize import in_parts
from kvdecode.server.errors import ApiError

FRAGMENTS = ["a", "ab", " ", "  ", " the", "\n", "1", "234", ".", "é", "日本", "😀", "<s>", "</s>"]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("style", EVERY)
def test_the_parts_add_up_to_the_whole(style, special):
    rng, encode = random.Random(0), partial(ours(style).encode, add_special_tokens=special)
    texts = ["".join(rng.choices(FRAGMENTS, k=8000)) for _ in range(3)]
    for text in ["", *texts, *(f"x{run * 12_001}x" for run in ("a", "1", " ", "\n", "😀"))]:
        assert in_parts(encode, text, 5003).tolist() == encode(text)


def test_a_tokenizer_that_looks_far_ahead_or_behind_is_not_guessed_at():
    for encode in (lambda text: [len(text)] * len(text), lambda text: [*range(len(text))]):
        with pytest.raises(ApiError, match="cannot be cut at character 5000"):
            in_parts(encode, "a" * 6000, 5000)
