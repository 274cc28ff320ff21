import os
import sys
from contextlib import nullcontext

import pytest
import tokenizers
import transformers
from batch_runs import SEEDED
from checkpoints import VOCAB_SIZE, tiny_llama
from typer.testing import CliRunner

from kvdecode import LLM
from kvdecode.cli import _app
from kvdecode.errors import RequestError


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


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(talker, tmp_path, in_a_folder):
    """Run the command in this process, and return the bytes of OUT. So many rows must fail."""

    def run(data, *options, name="in.jsonl", out="out", model=talker, failed=0):
        (tmp_path / name).write_bytes(data)
        arguments = ["batch", str(model), name, out, *SEEDED, *options]
        with pytest.raises(RequestError, match=f"^{failed} of") if failed else nullcontext():
            result = CliRunner().invoke(_app, arguments, catch_exceptions=False)
            assert result.exit_code == 0
            run.stderr = result.stderr
        return (tmp_path / out).read_bytes()

    return run
