import shutil

import pytest
import servers
import tokenizers
import transformers
from checkpoints import VOCAB_SIZE, tiny_llama

from kvdecode import LLM
from kvdecode.server import create_app

TEMPLATE = (
    "{{ title }}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}</s>{% endfor %}<|turn|>assistant\n"
)
# It shows all that it is given, and is as hard to please as the templates of Mistral and Qwen3.5.
STRICT = (
    "{% if reasoning_effort is defined %}[{{ reasoning_effort }}]{% endif %}"
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system is first') }}"
    "{% elif m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('an id') }}"
    "{% endif %}<|turn|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{% if call.id | length != 9 or call.function.arguments is not mapping %}"
    "{{ raise_exception('a call') }}{% endif %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TEMPLATES = {
    "llama": '<|start_header_id|>"parameters":',
    "toolless": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}",
    "strict": STRICT,
}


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


@pytest.fixture(scope="module")
def says(chatter, tmp_path_factory, request):
    """Gives a server whose model writes the given replies in turn, as far as a grammar lets it.

    The last is repeated. The server's `prompts` are those that the model has seen since.
    """
    if template := TEMPLATES.get(getattr(request, "param", None)):
        chatter = shutil.copytree(chatter, tmp_path_factory.mktemp("says") / "model")
        (chatter / "chat_template.jinja").write_text(template)
    with (
        LLM(chatter, threads=1, speculate=None) as llm,
        servers.threaded(create_app(llm)) as server,
    ):
        runner, add, run = llm._loop.runner, llm._loop.add, llm._loop.runner.step
        server.llm, script, tokens = llm, [], []

        def adding(tasks):
            server.prompts.append(llm.detokenize(tasks[0].sequence.tokens))
            tokens[:] = llm.tokenize(script.pop(0) if script[1:] else script[0])
            add(tasks)

        def step(rows):
            (row,) = rows
            (drawn,) = run([row._replace(sampler=None)])
            if (sampler := row.sampler) is None:
                return [drawn]
            logits = runner.logits[0].copy()
            logits[tokens.pop(0) if tokens else 2] += 100
            return [sampler.draw(logits)]

        def says(*replies):
            llm._loop.add, runner.step, script[:], server.prompts = adding, step, replies, []
            return server

        yield says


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
