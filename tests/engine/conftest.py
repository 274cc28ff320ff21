"""Tiny models' folders. A cousin mostly agrees with its model, and the talker has a template."""

import pytest
import torch
from checkpoints import add_tokenizer, tiny, tiny_llama

LONG_UNTIED = {"max_position_embeddings": 8192, "tie_word_embeddings": False}


@pytest.fixture(scope="session")
def folder(llama):
    return llama[0]


def saved(tmp_path_factory, model_type, noise=0.0, **config):
    path = tmp_path_factory.mktemp(model_type)
    model = tiny(model_type, path, **config)
    head = model.lm_head.weight
    head += noise * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def cousin(tmp_path_factory):
    return saved(tmp_path_factory, "llama", 0.01)


@pytest.fixture(scope="session")
def recurrent(tmp_path_factory):
    return saved(tmp_path_factory, "qwen3_5_moe_text", max_position_embeddings=4096)


@pytest.fixture(scope="session")
def recurrent_cousin(tmp_path_factory):
    return saved(tmp_path_factory, "qwen3_5_moe_text", 0.01)


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    return saved(tmp_path_factory, "gemma4_unified_text", **LONG_UNTIED)


@pytest.fixture(scope="session")
def windowed_cousin(tmp_path_factory):
    return saved(tmp_path_factory, "gemma4_unified_text", 0.01, **LONG_UNTIED)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    path = tmp_path_factory.mktemp("talker")
    tiny_llama(path, seed=1)
    add_tokenizer(path)
    return path
