"""Tiny models with each style of tokenizer."""

import json
from functools import cache

import pytest
import tokenizers
from checkpoints import tiny_llama
from guided_models import PADDING, TEMPLATES, new_tokenizer

from kvdecode import LLM


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Ids 2 and 3 are both EOS, and the model has more tokens than its tokenizer."""

    @cache
    def make(style="bytes", format="hermes", tags="added", seed=0):
        path = tmp_path_factory.mktemp(style)
        tokenizer = new_tokenizer(style)
        markers = ["<tool_call>", "</tool_call>", "<|python_tag|>"]
        if tags != "plain":
            tokenizer.add_tokens(
                [
                    tokenizers.AddedToken(text, special=tags == "special", normalized=False)
                    for text in markers
                ]
            )
        size = tokenizer.get_vocab_size() + PADDING
        tiny_llama(path, seed=seed, vocab_size=size, eos_token_id=[2, 3])
        tokenizer.save(str(path / "tokenizer.json"))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": TEMPLATES[format],
        }
        (path / "tokenizer_config.json").write_text(json.dumps(settings))
        return path

    return make


@pytest.fixture(scope="session")
def llm_of(folder_of):
    return cache(lambda *kind: LLM(folder_of(*kind), threads=1, device="cpu"))


@pytest.fixture(scope="session")
def llm(llm_of):
    return llm_of()
