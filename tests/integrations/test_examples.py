"""The examples, run as a user runs them."""

import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_driving_the_engine(writer, llm):
    command = [sys.executable, EXAMPLES / "drive_engine.py", writer]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()

    expected = [f"cancelled: 'To bake bread, first' {text_of(llm, 'To bake bread, first', 4)!r}"]
    for prompt in ("Once upon a time", "The capital of France is"):
        done = llm.generate(prompt, max_tokens=24, min_tokens=8)
        expected.append(f"{done.finish_reason}: {prompt!r} {done.text!r}")
    assert sorted(lines) == sorted(expected)


def text_of(llm, prompt, count):
    return llm.generate(prompt, max_tokens=count, min_tokens=count).text


def test_a_server_of_ones_own(writer, llm):
    prompts = ["Once upon a time", "The capital of France is", "~" * 600]
    command = [sys.executable, EXAMPLES / "own_server.py", writer, "0"]
    with ExitStack() as stack:
        # A background job ignores SIGINT, and its children would too unless it has a handler.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, before)
        server = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(server.kill)
        address = "127.0.0.1", int(server.stdout.readline().split()[-1])
        with socket.create_connection(address) as leaver:
            leaver.sendall(b"Goodbye\n")
        clients = [stack.enter_context(socket.create_connection(address, 120)) for _ in prompts]
        for client, prompt in zip(clients, prompts, strict=True):
            client.sendall(f"{prompt}\n".encode())
        *answers, refusal = [client.makefile().read() for client in clients]
        server.send_signal(signal.SIGINT)
        assert server.communicate(timeout=120) == ("", "")
        assert server.returncode == 0

    assert answers == [llm.generate(prompt, max_tokens=64).text for prompt in prompts[:2]]
    assert refusal.startswith("Error: The prompt has 602 tokens")
