"""The tiny Llama's folder, one that mostly agrees with it, and one with a chat template."""

import pytest
import torch
from checkpoints import add_tokenizer, tiny_llama


@pytest.fixture(scope="session")
def folder(llama):
    return llama[0]


@pytest.fixture(scope="session")
def cousin(tmp_path_factory):
    path = tmp_path_factory.mktemp("cousin")
    model = tiny_llama(path)
    head = model.lm_head.weight
    head += 0.01 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    path = tmp_path_factory.mktemp("talker")
    tiny_llama(path, seed=1)
    add_tokenizer(path)
    return path
