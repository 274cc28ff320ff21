"""`kvdecode chat`, as a process. Whole conversations on an `LLM` say what it should reply."""

import os
import pty
import signal
import subprocess
import sys

from kvdecode import SamplingParams

LETTERS = dict.fromkeys(range(67, 93), 30)
"""Replies of a to z alone have no newline, and give the same tokens when they are read again."""


def command(talker, *options):
    biases = [f"--logit-bias={token}={bias}" for token, bias in LETTERS.items()]
    return [sys.executable, "-m", "kvdecode", "chat", talker, "--threads=1", *biases, *options]


def chat(talker, typed, *options):
    data = typed.encode(errors="surrogateescape")
    done = subprocess.run(command(talker, *options), input=data, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().splitlines(), done.stderr.decode()


def replies(llm, *texts, system=None):
    messages = [] if system is None else [{"role": "system", "content": system}]
    for text in texts:
        messages.append({"role": "user", "content": text})
        reply = llm.generate(messages, SamplingParams(max_tokens=8, logit_bias=LETTERS)).text
        messages.append({"role": "assistant", "content": reply})
        yield reply


def test_turns_reset_save_and_load(talker, llm, tmp_path):
    path = tmp_path / "my chat"
    typed = f"\ufeffhi\r\n\r\n/save {path}\r\nmore\n/save {path}\n/reset\n//x\n/exit\nunread\n"
    first, second, third = replies(llm, "hi", "more", "last", system="be")
    said, _ = chat(talker, typed, "--system=be", "--max-tokens=8")
    assert said == [first, second, *replies(llm, "/x", system="be")]
    assert chat(talker, f'/load "{path}"\nlast', "--max-tokens=8")[0] == [third]


def test_mistakes_are_messages_and_leave_the_chat_as_it_was(talker, llm, tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("mine")
    mistakes = {
        "/nothing": "not a command",
        "/save": "needs a path",
        f"/save {notes}": "not a saved chat",
        f"/save {notes}/below": "could not be saved",
        f"/load {notes}": "damaged",
        f"/load {tmp_path}/absent": "no saved context",
        f"/load {'a' * 300}": "too long",
        "caf\udce9": "column 4",
        "a" * 600: "does not fit",
    }
    said, errors = chat(talker, "\n".join(["hi", *mistakes, "/help", "more"]), "--max-tokens=8")
    assert said == [*replies(llm, "hi", "more")]
    for words, error in zip(mistakes.values(), errors.split("Error: ")[1:], strict=True):
        assert words in error
    assert notes.read_text() == "mine"


def test_a_full_context_says_so_and_reset_recovers(talker):
    said, errors = chat(talker, "hi\nmore\n/reset\nhi\n", "--max-length=40")
    assert said == [said[0]] * 2
    assert errors.count("The context is full") == 2
    assert errors.count("does not fit") == 1


def test_with_shifts_a_chat_outlives_its_context(talker, llm, tmp_path):
    typed = "".join(f"q{i}\n" for i in range(12)) + f"{'a' * 99}\n/save {tmp_path}/chat\n"
    options = "--max-length=96", "--max-tokens=4", "--overflow=shift", "--system=be"
    said, errors = chat(talker, typed, *options)
    assert len(said) == 12
    assert errors.count("Error") == errors.count("even without the earlier turns") == 1
    with llm.restore(tmp_path / "chat") as context:
        kept = llm.detokenize(context.token_ids)
    assert kept.startswith("system:be;user:q")
    assert "q11" in kept
    assert "q0" not in kept


def test_ctrl_c_on_a_terminal_stops_the_reply_and_keeps_the_chat(talker, llm, tmp_path):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        command(talker, "--overflow=shift"),
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            os.write(keyboard, b"hi\n")
            start = child.stdout.read(4).decode()
            child.send_signal(signal.SIGINT)
            os.write(keyboard, f"/save {tmp_path}/chat\n\x04".encode())
            _, errors = child.communicate(timeout=60)
        finally:
            child.kill()
            os.close(keyboard)
            os.close(terminal)
    assert child.returncode == 0, errors.decode()
    assert b"Stopped." in errors
    with llm.restore(tmp_path / "chat") as context:
        kept = llm.detokenize(context.token_ids)
    assert kept.startswith("user:hi;assistant:")
    assert len(kept) >= len(f"user:hi;assistant:{start}")
