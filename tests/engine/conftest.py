"""The tiny Llama's folder, one that mostly agrees with it, and one with a chat template."""

import json

import pytest
import torch
from checkpoints import tiny_llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer

TEMPLATE = (
    "{{ bos_token }}{{ title }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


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
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(
        vocab_size=311,
        special_tokens=["<|turn|>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    corpus = "the cat sat on the mat and the dog ate a banana while user assistant system watched"
    tokenizer.train_from_iterator([corpus], trainer)
    tiny_llama(path, seed=1)
    tokenizer.save(str(path / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path
