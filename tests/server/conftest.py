import pytest
import servers
import tokenizers
import transformers
from checkpoints import VOCAB_SIZE, tiny_llama

from kvdecode import LLM

TEMPLATE = (
    "{{ title }}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}</s>{% endfor %}<|turn|>assistant\n"
)


@pytest.fixture(scope="session")
def chatter(tmp_path_factory):
    """A tiny chat model that has a token for each byte, and writes calls as Hermes does."""
    folder = tmp_path_factory.mktemp("chatter")
    tiny_llama(folder, max_position_embeddings=2048)
    tokens = ["<|turn|>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"({i})" for i in range(len(tokens), VOCAB_SIZE)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(tokens[:3])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def alone(chatter):
    """The library, which runs each request alone and reuses nothing."""
    with LLM(chatter, max_batch=1, prefix_cache=False, threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def server(chatter, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with servers.process(chatter, log, "--name", "tiny", "--max-batch", 16) as server:
        yield server
    assert "ERROR" not in log.read_text()


@pytest.fixture(scope="session")
def client(server):
    with server.client() as client:
        yield client
