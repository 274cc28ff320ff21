"""Dropping, closing and exiting, and what needs a process of its own."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap
import weakref

import pytest
from small_engines import SAMPLED, cold, ids, small

from kvdecode import RequestError

START = """
import asyncio, sys, threading
from kvdecode import LLM, AsyncLLM
llm = LLM(sys.argv[1], threads=1)
endless = {"overflow": "shift", "ignore_eos": True}
"""


def run(code, *arguments, stderr=subprocess.PIPE):
    command = [sys.executable, "-c", START + textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm"}
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=stderr, env=environment, text=True, timeout=120
    )
    assert (result.returncode, result.stderr or "") == (0, "")
    return result.stdout.split()


def test_a_dropped_model_is_freed_without_the_collector(folder):
    gc.disable()
    try:
        llm = small(folder, 8)
        memory = weakref.ref(llm._loop.runner.native)
        failed = llm.generate_batch([[3]], logits_processor=lambda *_: 1 / 0)
        context = llm.context()
        with contextlib.suppress(ZeroDivisionError):
            llm.generate([3], logits_processor=lambda *_: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            context.generate(logits_processor=lambda *_: 1 / 0)
        context.generate(max_tokens=2)
        llm.engine.submit([3])
        stream = llm.stream([3], **SAMPLED)
        del llm, context
        assert next(stream).token_ids
        del stream
        assert memory() is None
        assert failed[0].error
    finally:
        gc.enable()


def test_closing_ends_streams_and_frees_the_memory(folder):
    llm = small(folder, 8)
    memory, context = weakref.ref(llm._loop.runner.native), llm.context()
    streams = [llm.stream([3], **SAMPLED), context.stream(**SAMPLED)]
    next(streams[0])
    llm.close()
    assert memory() is None
    assert [list(stream)[-1].finish_reason for stream in streams] == ["cancelled"] * 2
    for call in (llm.context, context.logits, lambda: llm.generate([3])):
        with pytest.raises(RequestError, match="closed"):
            call()
    llm.close()


@pytest.mark.parametrize("ending", ["del llm", "llm.close(); thread.join()", "sys.exit()"])
def test_exit_is_clean_amid_streams(folder, ending):
    code = f"""
    def owner(llm):
        with llm:
            yield from llm.stream([3], **endless)
    context = llm.context()
    streams = [owner(llm), context.stream(**endless), llm.stream([3], **endless)]
    for stream in streams:
        next(stream)
    thread = threading.Thread(target=list, args=[streams.pop()], daemon=True)
    thread.start()
    events, waiting = asyncio.new_event_loop(), AsyncLLM(llm).stream([3], **endless)
    events.run_until_complete(anext(waiting))
    {ending}
    """
    run(code, folder)


def test_a_context_is_restored_in_a_new_process(folder, tmp_path):
    with cold(folder).context() as context:
        context.append(ids(70))
        context.generate(max_tokens=5, **SAMPLED)
        context.save(tmp_path / "saved")
        expected = context.logits().tobytes().hex()
    code = "print(llm.restore(sys.argv[2]).logits().tobytes().hex(), llm.stats().computed_tokens)"
    assert run(code, folder, tmp_path / "saved") == [expected, "1"]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_a_batch_shows_progress_only_on_a_terminal(folder):
    code = "llm.generate_batch([[3], [4]], max_tokens=2)"
    assert run(code, folder) == []
    screen, terminal = os.openpty()
    assert run(code, folder, stderr=terminal) == []
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"Generating" in shown.read(1 << 16)
