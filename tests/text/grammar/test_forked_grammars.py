"""A child forked while another thread builds something on first use does not wait for it."""

import multiprocessing
import threading

import pytest
from checkpoints import add_tokenizer, tiny_llama

from kvdecode import LLM
from kvdecode.engine import prompts
from kvdecode.text.chat import encoder, escaping


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("owner", "name"),
    [(prompts, "open_compiler"), (encoder, "Escaper"), (escaping, "TokenizerJson")],
)
def test_a_fork_during_first_use(tmp_path, monkeypatch, owner, name):
    tiny_llama(tmp_path)
    add_tokenizer(tmp_path)
    llm, build = LLM(tmp_path, threads=1), getattr(owner, name)
    inside, forked = threading.Event(), threading.Event()

    def use():
        llm.engine.submit([{"role": "user", "content": "</s>"}], regex="a+")

    def stall(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return build(*arguments)

    monkeypatch.setattr(owner, name, stall)
    thread = threading.Thread(target=use)
    child = multiprocessing.get_context("fork").Process(target=use)
    thread.start()
    try:
        assert inside.wait(60)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        forked.set()
        thread.join()
        child.kill()
