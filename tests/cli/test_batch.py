"""`kvdecode batch`. Single calls on an `LLM` say what each record should hold."""

import dataclasses
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from checkpoints import VOCAB_SIZE, tiny_llama
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from kvdecode import SamplingParams
from kvdecode.cli import _app, lines
from kvdecode.cli.batch.rows import Defaults, Format, Row, read_rows
from kvdecode.cli.batch.window import WINDOW_BATCHES, complete
from kvdecode.errors import RequestError

SEEDED = ["--max-tokens", "6", "--temperature", "1", "--seed", "5", "--threads", "1"]
PROMPTS = ["one", " café 😀 ", "a\u2028b\u2029c\x85d\x0be\x0cf\x1cg", "{not json"]
DEFAULTS = Defaults(SamplingParams(max_tokens=2), chat=False, system=None)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(talker, tmp_path):
    """Run the command in this process, and return the bytes of OUT."""

    def run(data, *options, name="in.jsonl", out="out", model=talker):
        (tmp_path / name).write_bytes(data)
        arguments = ["batch", str(model), name, out, *SEEDED, *options]
        assert CliRunner().invoke(_app, arguments, catch_exceptions=False).exit_code == 0
        return (tmp_path / out).read_bytes()

    return run


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def records(data):
    return [json.loads(line) for line in data.decode().splitlines()]


def command(talker, source="in.jsonl"):
    return [sys.executable, "-m", "kvdecode", "batch", source, "out", "--model", talker, *SEEDED]


@contextmanager
def running(talker, out, data):
    """A run that has written more to `out`, and cannot end because its input stays open."""
    size = out.stat().st_size if out.exists() else 0
    with subprocess.Popen(
        [*command(talker, "-"), "--max-batch", "2"],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            child.stdin.write(data)
            child.stdin.flush()
            while not out.exists() or out.stat().st_size <= size:
                assert child.poll() is None
                time.sleep(0.002)
            yield child
        finally:
            child.kill()


def test_records_match_single_calls_in_order(batch, llm):
    rows = [
        {"id": "slow", "prompt": "one", "max_tokens": 40, "ignore_eos": True},
        {"id": 0, "prompt": [5, 6], "seed": 9, "logprobs": 2},
        {"messages": [{"role": "user", "content": "hi"}], "temperature": 0},
        {"prompt": "two", "logit_bias": {"70": 100}},
    ]
    for row, record in zip(rows, records(batch(jsonl(*rows))), strict=True):
        assert record.get("id") == row.pop("id", None)
        prompt = row.pop("prompt", None) or row.pop("messages")
        row |= {"logit_bias": {70: 100}} if "logit_bias" in row else {}
        wanted = llm.generate(prompt, SamplingParams(max_tokens=6, temperature=1, seed=5), **row)
        assert (record["text"], record["token_ids"]) == (wanted.text, wanted.token_ids)
        logprobs = [entry["logprob"] for entry in record.get("logprobs", [])]
        assert logprobs == [entry.logprob for entry in wanted.logprobs or []]


def test_rows_from_a_data_frame_are_understood(batch):
    [record] = records(batch(b'{"prompt": [5.0], "messages": null, "max_tokens": 2.0}'))
    assert len(record["token_ids"]) == 2


def test_a_json_array_is_refused_by_name(batch):
    with pytest.raises(RequestError, match="JSON array"):
        batch(json.dumps([{"prompt": "a"}], indent=1).encode())


def test_chat_wraps_text_prompts(batch):
    [record] = records(batch(b"hi\n", "--chat", "--system", "be", name="in.txt"))
    assert record["prompt_tokens"] == len("system:be;user:hi;assistant:")


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl"])
def test_however_a_file_is_saved_the_output_is_the_same(batch, name):
    rows = jsonl(*({"prompt": prompt} for prompt in PROMPTS))
    clean = batch(rows, out="clean")
    assert [r["prompt_tokens"] for r in records(clean)] == [len(p.encode()) for p in PROMPTS]
    text = rows.decode() if name == "in.jsonl" else "\n".join(PROMPTS)
    windows = text.replace("\n", "\r\n")
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    saved = [windows.encode(encoding) for encoding in encodings]
    saved += [text.replace("\n", end).encode() for end in ("\r", "\n\n \t\n", "\n\ufeff")]
    for number, data in enumerate(saved):
        assert batch(data, name=name, out=f"out{number}") == clean


def test_each_bad_row_gets_its_line_and_the_rest_go_on(batch):
    banned = dict.fromkeys(range(VOCAB_SIZE), float("-inf"))
    bad = {
        b'{"prompt": "a"': "not JSON",
        b'["a"]': "JSON object",
        b'{"prompt": "caf\xe9"}': "column 16",
        b'{"prompt": "a", "prompt": "b"}': "more than once",
        b'{"prompt": "a", "id": NaN}': "NaN",
        b'{"prompt": "\\ud800", "id": "\\ud800"}': "surrogate",
        b'{"prompt": "a", "max_token": 1}': "max_token",
        b'{"prompt": "a", "top_p": 2}': "top_p",
        b'{"prompt": [9999]}': "9999",
        b'{"messages": "a"}': "messages",
        b"{}": "exactly one",
        b"[" * 5000: "cannot be used",
        b"x" * (lines.LONGEST + 9): "characters",
        jsonl({"prompt": "a" * 600}).strip(): "600 tokens",
        jsonl({"prompt": "a", "logit_bias": banned}).strip(): "No token can be drawn",
    }
    data = b"".join(b"\n" + line + b'\n{"prompt": "a"}\n' for line in bad)
    found = records(output := batch(data))
    for number, (words, record) in enumerate(zip(bad.values(), found[::2], strict=True)):
        assert record["line"] == 3 * number + 2
        assert words in record["error"]
    assert [r["token_ids"] for r in found[1::2]] == [found[1]["token_ids"]] * len(bad)
    assert batch(data) == output


def test_broken_utf16_spoils_only_its_row(batch):
    data = "a\nb\ud800c\nd\n".encode("utf-16", "surrogatepass")
    assert [r.get("line") for r in records(batch(data, name="in.txt"))] == [None, 2, None]


def test_a_run_with_no_good_row_fails(batch):
    with pytest.raises(RequestError, match=r"1 of 1 rows failed.*line 1"):
        batch(b"plain text\n")


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "7"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "messages", "7"]), inner)
    ),
    max_leaves=4,
)
_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


@settings(max_examples=400)
@given(st.sampled_from([*_FIELDS, "prompt", "messages", "tools", "template_args"]), _JSON)
def test_no_value_in_a_row_stops_the_run(llm, name, value):
    row = {} if name == "prompt" else {"messages": [{"role": "user", "content": "a"}]}
    rows = [Row(0, 1, row | {name: value}), Row(1, 2, {"prompt": "a"})]
    [_, (_, last)] = complete(llm, iter(rows), DEFAULTS)
    assert last.token_ids


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", '{"prompt": "a"}'), ("a", 'title\n{"prompt": "a"}'), ("a.json", "[\n]")],
)
def test_an_ambiguous_format_needs_the_flag(name, text):
    given = [lines.Line(1, line) for line in text.split("\n")]
    with pytest.raises(RequestError, match="--format"):
        read_rows(iter(given), name, Format.AUTO)
    assert [*read_rows(iter(given), name, Format.TEXT)][-1].content == {"prompt": given[-1].raw}


def test_a_slow_row_does_not_let_the_window_grow(llm):
    slow = {"prompt": "a", "max_tokens": 400, "ignore_eos": True}
    rows = (Row(i, i + 1, {"prompt": "b"} if i else slow) for i in range(1000))
    results = complete(llm, rows, DEFAULTS)
    assert next(results)[0].index == 0
    assert next(rows).index == WINDOW_BATCHES * llm.stats().max_batch


def test_it_resumes_from_any_cut_and_keeps_what_is_there(batch, tmp_path):
    data = jsonl({"prompt": "a"}, {}, {"prompt": "b", "id": "é"})
    whole = batch(data)
    first = whole.index(b"\n")
    for cut in (0, 1, 30, first, first + 1, first + 5, whole.index("é".encode()) + 1, -1):
        (tmp_path / "out").write_bytes(whole[:cut])
        assert batch(data, "--max-batch", "1") == whole
    marked = whole.replace(b'"text": "', b'"text": "kept', 1)
    (tmp_path / "out").write_bytes(marked)
    longer = batch(data + jsonl({"prompt": "c"}))
    assert longer.startswith(marked)
    assert len(records(longer)) == 4


def test_it_refuses_the_output_of_another_job(batch, talker, tmp_path):
    a, b = jsonl({"prompt": "a"}), jsonl({"prompt": "b"})
    torn = batch(a + b)[:-5]
    (tmp_path / "out").write_bytes(torn)
    other = shutil.copytree(talker, tmp_path / "other")
    tiny_llama(other, seed=1)
    for data, options, model, words in [
        (a + a, [], talker, "line 2 of this input"),
        (a, [], talker, "more records"),
        (a + b, ["--seed", "6"], talker, "other settings"),
        (a + b, ["--precision", "int8"], talker, "other settings"),
        (a + b, [], other, "another model"),
    ]:
        with pytest.raises(RequestError, match=words):
            batch(data, *options, model=model)
        assert (tmp_path / "out").read_bytes() == torn


@pytest.mark.parametrize("mine", [b"notes", b"\n", b'{"index": 0}\n', b"\0\xff" * 99])
def test_it_refuses_some_other_file(batch, tmp_path, mine):
    (tmp_path / "out").write_bytes(mine)
    with pytest.raises(RequestError, match="not a record"):
        batch(jsonl({"prompt": "a"}))
    assert (tmp_path / "out").read_bytes() == mine


def test_it_refuses_its_input_under_another_name(batch, tmp_path):
    (tmp_path / "out").symlink_to("in.jsonl")
    with pytest.raises(RequestError, match="also the input"):
        batch(b"{")
    assert (tmp_path / "in.jsonl").read_bytes() == b"{"


def test_kills_and_a_full_disk_change_nothing(batch, talker, tmp_path):
    rows = [jsonl({"prompt": f"row {i}", "max_tokens": 1 + i * 7 % 30}) for i in range(300)]
    whole, out = batch(b"".join(rows), out="whole"), tmp_path / "out"
    for count, how in [(60, signal.SIGKILL), (120, signal.SIGINT), (180, signal.SIGKILL)]:
        with running(talker, out, b"".join(rows[:count])) as child:
            with pytest.raises(RequestError, match="Another run"):
                batch(b"".join(rows))
            child.send_signal(how)
            assert child.wait(60) == (130 if how == signal.SIGINT else -how)
        assert whole.startswith(out.read_bytes())

    room = len(whole) - 1000
    full = subprocess.run(
        command(talker),
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (full.returncode, out.read_bytes()) == (1, whole[:room])
    assert full.stderr.splitlines()[-1].startswith(b"Error: out cannot be written")
    assert batch(b"".join(rows)) == whole


def test_a_terminal_gets_a_progress_bar(talker, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl({"prompt": "a"}, {"prompt": "b"}))
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(command(talker), stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"100%" in shown
    assert len(records((tmp_path / "out").read_bytes())) == 2
