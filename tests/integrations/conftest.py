from pathlib import Path

import pytest
import tokenizers
import transformers
from checkpoints import VOCAB_SIZE, tiny_llama

from kvdecode import LLM

PROSE = Path(__file__).parents[1] / "llm" / "prose.txt"
TEMPLATE = (
    "{{ bos_token }}{{ title }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{{ m.content | trim }}{% if 'name' in m %} by {{ m.name }}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def writer(tmp_path_factory):
    """A tiny chat model whose tokenizer adds BOS, and drops the space before a first word."""
    folder = tmp_path_factory.mktemp("writer")
    tiny_llama(folder)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<unk>", "<s>", "</s>", "<|turn|>"],
        initial_alphabet=["\n", *map(chr, range(33, 127))],
        show_progress=False,
    )
    backend.train([str(PROSE)], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def prose():
    return " ".join(PROSE.read_text().split())


@pytest.fixture(scope="module")
def llm(writer):
    with LLM(writer, device="cpu", threads=1) as llm:
        yield llm
