import pytest
import tokenizers
import transformers
from checkpoints import VOCAB_SIZE, tiny_llama

from kvdecode import LLM


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny chat model with a token for each byte, so that any change to a text shows."""
    folder = tmp_path_factory.mktemp("talker")
    tiny_llama(folder)
    tokens = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"({i})" for i in range(len(tokens), VOCAB_SIZE)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(talker):
    with LLM(talker, max_batch=2) as llm:
        yield llm
