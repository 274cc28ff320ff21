import random

import pytest
from text_models import EVERY, ours, reference, variant

from kvdecode.errors import ModelError, RequestError

FRAGMENTS = ["a", "b", "ab", " ", " the", "\n", "é", "日本", "😀", "\ufffd"]


def random_text(rng, most):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, most)))


def random_ids(rng, tokenizer, noise):
    """Real text, with a share of arbitrary tokens: bare bytes, special and unknown ones."""
    ids = tokenizer.encode(random_text(rng, 12), False)
    for _ in range(int(noise * len(ids))):
        size = tokenizer.vocab_size
        stray = rng.choice([rng.randrange(8), rng.randrange(270), rng.randrange(size), size + 3])
        ids.insert(rng.randint(0, len(ids)), stray)
    return ids[rng.randrange(2) :] if noise else ids


def streamed(stream, ids):
    return "".join(map(stream.push, ids)) + stream.flush()


@pytest.mark.parametrize("style", EVERY)
def test_pieces_add_up_to_the_decoded_text(style):
    rng, tokenizer = random.Random(0), ours(style)
    for _ in range(1000):
        ids = random_ids(rng, tokenizer, rng.choice([0, 0.2, 2]))
        expected = reference(style).decode(ids, skip_special_tokens=True)
        assert streamed(tokenizer.stream([], []), ids) == tokenizer.decode(ids) == expected


@pytest.mark.parametrize("style", ["bytes", "legacy"])
def test_utf8_boundaries(style):
    rng, tokenizer = random.Random(1), ours(style)
    edges = b"\x20\x80\x8f\x90\x9f\xbf\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5"
    names = [f"<0x{byte:02X}>" for byte in edges] if style == "legacy" else "ĠĢıĲŁ¿ÁÂàíïðôõ"
    choices = reference(style).convert_tokens_to_ids(list(names))
    for _ in range(5000):
        ids = rng.choices(choices, k=rng.randint(1, 5))
        assert streamed(tokenizer.stream([], []), ids) == reference(style).decode(ids)


@pytest.mark.parametrize("style", EVERY)
def test_text_continues_the_context(style):
    rng, tokenizer = random.Random(2), ours(style)
    for _ in range(200):
        ids = random_ids(rng, tokenizer, rng.choice([0, 0.3]))
        whole = tokenizer.decode(ids)
        for cut in range(len(ids) + 1):
            before = tokenizer.decode(ids[:cut])
            after = streamed(tokenizer.stream(ids[:cut], []), ids[cut:])
            assert whole.endswith(after)
            if "\ufffd" not in before and whole.startswith(before):
                assert before + after == whole


@pytest.mark.parametrize("style", ["bytes", "legacy"])
def test_a_character_cut_by_the_context(style):
    ids = ours(style).encode("a𝄞", False)
    assert streamed(ours(style).stream(ids[:-1], []), ids[-1:]) == "𝄞"
    assert streamed(ours(style).stream(ids[:-1], []), []) == ""


@pytest.mark.parametrize("style", EVERY)
def test_stop_strings_match_a_search_of_the_decoded_text(style):
    rng, tokenizer, stopped = random.Random(3), ours(style), 0
    for _ in range(1000):
        ids = random_ids(rng, tokenizer, rng.choice([0, 0.3]))
        stops = [random_text(rng, 2).replace("\ufffd", "b") for _ in range(3)]
        stream, shown, starts = tokenizer.stream([], stops), "", []
        for count, token in enumerate(ids, 1):
            shown += stream.push(token)
            text = tokenizer.decode(ids[:count])
            starts = [text.index(stop) for stop in stops if stop in text]
            assert stream.stopped == bool(starts)
            if starts:
                break
        stopped += stream.stopped
        expected = text[: min(starts, default=None)] if ids else ""
        assert shown + stream.flush() == expected
    assert 100 < stopped < 900


@pytest.mark.parametrize("style", ["bytes", "legacy"])
def test_a_special_token_counts_only_for_the_stops_that_spell_it(style):
    rng, tokenizer, stopped = random.Random(5), ours(style), 0
    words = ["a", "s", "<", "\n", "</s>", "[INST]"]
    ids = {word: tokenizer.encode(f"\n{word}", False)[-1] for word in words[:4]}
    ids |= {word: tokenizer.backend.token_to_id(word) for word in words[4:]}
    for _ in range(3000):
        stops = ["".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(2)]
        stream, shown, said, starts = tokenizer.stream([ids["a"]], stops), "", [], []
        for word in rng.choices(words, k=8):
            shown += stream.push(ids[word])
            said.append(word)
            for stop in stops:
                # Each character that this stop sees, with how much text comes before it.
                seen = [
                    (character, sum(len(before) == 1 for before in said[:i]))
                    for i, word in enumerate(said)
                    for character in word * (len(word) == 1 or word in stop)
                ]
                if (found := "".join(character for character, _ in seen).find(stop)) >= 0:
                    starts.append(seen[found][1])
            assert stream.stopped == bool(starts)
            if starts:
                break
        stopped += stream.stopped
        text = "".join(word for word in said if len(word) == 1)
        assert shown + stream.flush() == text[: min(starts, default=None)]
    assert 500 < stopped < 2500


@pytest.mark.parametrize("style", ["bytes", "legacy", "metaspace"])
def test_special_tokens_can_be_shown(style):
    rng, tokenizer = random.Random(6), ours(style)
    for _ in range(200):
        ids = tokenizer.encode("".join(rng.choices(["the", " cat", "é", "</s>", "[INST]"], k=5)))
        stream = tokenizer.stream([], [], tokenizer.special_ids)
        assert streamed(stream, ids) == tokenizer.decode(ids, skip_special=False)


def test_only_a_possible_stop_is_held_back():
    tokenizer = ours("bytes")
    stream = tokenizer.stream([], ["aab"])
    pieces = [stream.push(*tokenizer.encode(letter, False)) for letter in "xaaaya"]
    assert [*pieces, stream.flush()] == ["x", "", "", "a", "aay", "", "a"]


@pytest.mark.parametrize("style", ["bytes", "legacy"])
def test_a_match_that_may_not_stop_can_overlap_one_that_may(style):
    newline = ours(style).encode("\n", False)[-1]
    stream = ours(style).stream([], ["\n\n"])
    shown = stream.push(newline, may_stop=False) + stream.push(newline, may_stop=False)
    assert not stream.stopped
    assert shown + stream.push(newline) == "\n"
    assert stream.stopped
    assert stream.push(newline) + stream.flush() == ""


@pytest.mark.parametrize("decoder", [None, {"type": "WordPiece", "prefix": "a", "cleanup": True}])
def test_decoders_that_join_words(tmp_path, decoder):
    rng, tokenizer = random.Random(4), variant(tmp_path, definition={"decoder": decoder})
    for _ in range(200):
        ids = random_ids(rng, tokenizer, 1)
        assert streamed(tokenizer.stream([], []), ids) == tokenizer.decode(ids)


def test_other_decoders_are_refused(tmp_path):
    tokenizer = variant(tmp_path, definition={"decoder": {"type": "BPEDecoder", "suffix": "</w>"}})
    with pytest.raises(ModelError, match="BPEDecoder"):
        tokenizer.stream([], [])


@pytest.mark.parametrize("stop", ["end", [""], [3], ["\ud800"]])
def test_bad_stop_strings(stop):
    with pytest.raises(RequestError, match="stop"):
        ours("bytes").stream([], stop)
