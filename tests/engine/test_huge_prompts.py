"""Refusing a text costs what the model's capacity does, however long the text is."""

import copy
import json
import shutil

import pytest
from small_engines import small

from kvdecode import LLM, ContextOverflowError, PromptTooLongError
from kvdecode.text.tokenizer_json import TokenizerJson

HUGE = "the cat sat on the mat " * 450_000


@pytest.mark.parametrize("call", ["generate", "score", "append"])
@pytest.mark.parametrize("chat", [False, True])
def test_only_the_beginning_of_ten_megabytes_is_tokenized(talker, monkeypatch, call, chat):
    encoded, encode = [], TokenizerJson.encode

    def counting(self, text, *arguments, **keywords):
        ids = encode(self, text, *arguments, **keywords)
        encoded.append(len(text))
        return ids

    llm = LLM(talker)
    monkeypatch.setattr(TokenizerJson, "encode", counting)
    with pytest.raises(ContextOverflowError, match="exceeds the capacity of 512"):
        getattr(llm.context() if call == "append" else llm, call)(
            [{"role": "user", "content": HUGE}] if chat else HUGE
        )
    assert 0 < sum(encoded) < len(HUGE) // 100


def test_tokenize_has_no_limit(talker):
    llm, text = LLM(talker), HUGE[:200_000]
    assert llm.detokenize(llm.tokenize(text)) == text


def test_a_long_text_that_makes_few_tokens_is_taken(talker, tmp_path):
    path = shutil.copytree(talker, tmp_path / "model") / "tokenizer.json"
    drop = {"type": "Replace", "pattern": {"String": "_"}, "content": ""}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": drop}))
    llm = LLM(path.parent)
    done = llm.generate("the" + "_" * 300_000 + " cat", max_tokens=0)
    assert done.prompt_tokens == len(llm.tokenize("the cat"))


def test_a_prompt_that_does_not_fit_says_by_how_much(talker):
    llm = small(talker, 8, max_length=64)
    for call, prompt, limit in (
        (llm.generate, [5] * 64, 63),
        (llm.generate_batch, [[5] * 70], 63),
        (llm.context().append, [5] * 70, 64),
        (llm.score, [5] * 70, 64),
        (llm.generate, "the cat " * 10**5, 64),
        (llm.generate, [{"role": "user", "content": "the cat " * 10**5}], 64),
    ):
        with pytest.raises(PromptTooLongError) as caught:
            call(prompt)
        error = copy.copy(caught.value)
        assert error.tokens > error.limit == limit
        assert f"has {error.tokens} tokens" in str(error)
