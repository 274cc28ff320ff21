"""`kvdecode batch`. Single calls on an `LLM` say what each record should hold."""

import dataclasses
import errno
import fcntl
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from batch_runs import SEEDED, Stop, jsonl, records
from checkpoints import VOCAB_SIZE, tiny_llama
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvdecode import SamplingParams
from kvdecode.cli import lines
from kvdecode.cli.batch.identity import digest, row_digest
from kvdecode.cli.batch.records import RecordFile
from kvdecode.cli.batch.rows import Defaults, InputRow, RowFormat, read_rows
from kvdecode.cli.batch.window import WINDOW_BATCHES, complete
from kvdecode.errors import RequestError

PROMPTS = ["one", " café 😀 ", "a\u2028b\u2029c\x85d\x0be\x0cf\x1cg", "{not json"]
DEFAULTS = Defaults(SamplingParams(max_tokens=2), chat=False, system=None)

pytestmark = pytest.mark.usefixtures("in_a_folder")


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
        {"id": "slow", "prompt": "one", "max_tokens": 40, "ignore_eos": True, "seed": 5},
        {"id": 0, "prompt": [5, 6], "seed": 9, "logprobs": 2},
        {"messages": [{"role": "user", "content": "hi"}], "temperature": 0},
        {"prompt": "two", "logit_bias": {"70": 100}, "seed": 5},
    ]
    for row, record in zip(rows, records(batch(jsonl(*rows))), strict=True):
        assert record.get("id") == row.pop("id", None)
        prompt = row.pop("prompt", None) or row.pop("messages")
        row |= {"logit_bias": {70: 100}} if "logit_bias" in row else {}
        wanted = llm.generate(prompt, SamplingParams(max_tokens=6, temperature=1, seed=5), **row)
        assert (record["text"], record["token_ids"]) == (wanted.text, wanted.token_ids)
        logprobs = [entry["logprob"] for entry in record.get("logprobs", [])]
        assert logprobs == [entry.logprob for entry in wanted.logprobs or []]


def test_a_seed_gives_equal_rows_their_own_samples_wherever_they_are(batch):
    def samples(data, *options, out):
        return [tuple(r["token_ids"]) for r in records(batch(data, *options, out=out))]

    three = samples(jsonl({"prompt": "a"}) * 3, out="three")
    assert len(set(three)) == 3
    assert samples(jsonl({"prompt": "b"}, {"prompt": "a"}) * 3, out="mixed")[1::2] == three
    assert not {*samples(jsonl({"prompt": "a"}) * 3, "--seed", "6", out="other")} & {*three}


def test_equal_rows_keep_their_own_records(batch, tmp_path):
    whole = batch(data := jsonl({"prompt": "a"}) * 3)
    (tmp_path / "out").write_bytes(b"".join(whole.splitlines(True)[1:]))
    assert batch(data) == whole


def test_it_resumes_a_file_in_which_equal_rows_shared_a_seed(batch, tmp_path):
    first = batch(jsonl({"prompt": "a"}))
    (tmp_path / "out").write_bytes(old := first + first.replace(b"0", b"1", 1))
    resumed = batch(jsonl({"prompt": "a"}) * 3)
    assert resumed.startswith(old)
    assert len(records(resumed)) == 3


def test_a_log_gets_the_time_left_and_the_counts_include_earlier_runs(batch, monkeypatch):
    monkeypatch.setattr("kvdecode.progress.LOG_SECONDS", 0)
    cut, ended = {"prompt": "a", "ignore_eos": True}, {"prompt": "b", "logit_bias": {"2": 100}}
    batch(jsonl(cut, ended))
    batch(jsonl(cut, ended, cut, ended, cut))
    assert re.search(r"Generating: 1 of 3 rows, 0:\d\d:\d\d left", batch.stderr)
    assert "5 rows: 3 new. 5 done, 0 failed, 3 cut short by max_tokens" in batch.stderr


def test_rows_from_a_data_frame_are_understood(batch):
    [record] = records(
        batch(b'{"prompt": [5.0], "messages": null, "max_tokens": 2.0}', "--ignore-eos")
    )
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
    data = b"".join(b"\n" + line + b'\n{"prompt": "a", "seed": 1}\n' for line in bad)
    found = records(output := batch(data, failed=len(bad)))
    for number, (words, record) in enumerate(zip(bad.values(), found[::2], strict=True)):
        assert record["line"] == 3 * number + 2
        assert words in record["error"]
    assert [r["token_ids"] for r in found[1::2]] == [found[1]["token_ids"]] * len(bad)
    assert batch(data, failed=len(bad)) == output


def test_broken_utf16_spoils_only_its_row(batch):
    data = "a\nb\ud800c\nd\n".encode("utf-16", "surrogatepass")
    assert [r.get("line") for r in records(batch(data, name="in.txt", failed=1))] == [None, 2, None]


def test_one_failed_row_fails_the_run(talker):
    data = jsonl({"prompt": "a"}, {"promt": "b"}, {"prompt": "c"})
    done = subprocess.run(command(talker, "-"), input=data, capture_output=True)
    assert done.returncode == 1
    assert re.search(rb"Error: 1 of 3 rows failed.*line 2", done.stderr)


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
    rows = [InputRow(0, 1, row | {name: value}), InputRow(1, 2, {"prompt": "a"})]
    [_, (_, last)] = complete(llm, iter(rows), DEFAULTS)
    assert last.token_ids


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", '{"prompt": "a"}'), ("a", 'title\n{"prompt": "a"}'), ("a.json", "[\n]")],
)
def test_an_ambiguous_format_needs_the_flag(name, text):
    given = [lines.Line(1, line) for line in text.split("\n")]
    with pytest.raises(RequestError, match="--format"):
        read_rows(iter(given), name, RowFormat.AUTO)
    assert [*read_rows(iter(given), name, RowFormat.TEXT)][-1].content == {"prompt": given[-1].raw}


def test_a_slow_row_does_not_let_the_window_grow(llm):
    slow = {"prompt": "a", "max_tokens": 400, "ignore_eos": True}
    rows = (InputRow(i, i + 1, {"prompt": "b"} if i else slow) for i in range(1000))
    results = complete(llm, rows, DEFAULTS)
    assert next(results)[0].index == 0
    assert next(rows).index == WINDOW_BATCHES * llm.stats().max_batch


def test_it_resumes_from_any_cut_and_keeps_what_is_there(batch, tmp_path):
    data = jsonl({"prompt": "a"}, {}, {"prompt": "b", "id": "é"})
    whole = batch(data, failed=1)
    first = whole.index(b"\n")
    for cut in (0, 1, 11, 15, 30, first, first + 1, first + 5, whole.index("é".encode()) + 1, -1):
        (tmp_path / "out").write_bytes(whole[:cut])
        assert batch(data, "--max-batch", "1", failed=1) == whole
    marked = whole.replace(b'"text": "', b'"text": "kept', 1)
    (tmp_path / "out").write_bytes(marked)
    longer = batch(data + jsonl({"prompt": "c"}), failed=1)
    assert longer.startswith(marked)
    assert len(records(longer)) == 4


def marked(path):
    """Change each finished text, so that one which is computed again can be told from it."""
    path.write_bytes(path.read_bytes().replace(b'"text": "', b'"text": "kept'))


def unmarked(data):
    return data.replace(b'"text": "kept', b'"text": "')


def test_a_rerun_retries_a_row_that_failed_by_chance(batch, tmp_path, monkeypatch):
    data = jsonl(*({"prompt": prompt} for prompt in "abc"))
    request = InputRow.request

    def unlucky(row, defaults):
        if row.index == 1:
            raise RequestError("By chance.")
        return request(row, defaults)

    with monkeypatch.context() as patch:
        patch.setattr(InputRow, "request", unlucky)
        batch(data, failed=1)
    marked(tmp_path / "out")
    assert [r["text"].startswith("kept") for r in records(batch(data))] == [True, False, True]


_ROWS = st.lists(
    st.sampled_from([{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"}, {}]), max_size=5
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_ROWS, _ROWS, st.data())
def test_rows_may_be_mended_added_and_moved(batch, tmp_path, before, added, data):
    for name in ("out", "fresh"):
        (tmp_path / name).unlink(missing_ok=True)
    batch(jsonl(*before), failed=before.count({}))
    marked(tmp_path / "out")
    finished = list(filter(None, before))
    after = data.draw(st.permutations(finished + added))
    output, fresh = (batch(jsonl(*after), out=o, failed=added.count({})) for o in ("out", "fresh"))
    assert (unmarked(output), output.count(b"kept")) == (fresh, len(finished))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("row", "options"),
    [(jsonl({"prompt": "c"}), []), (b"", []), (jsonl({"prompt": "b"}), ["--format", "text"])],
    ids=["changed", "removed", "read otherwise"],
)
def test_a_finished_row_is_given_up_only_by_deleting_its_record(batch, tmp_path, row, options):
    first = batch(jsonl({"prompt": "b"}, {"prompt": "a"}, {}), failed=1)
    data = row + jsonl({"prompt": "a"})
    with pytest.raises(RequestError, match=r"answer no row.*its line 1\b"):
        batch(data, *options)
    assert (tmp_path / "out").read_bytes() == first
    (tmp_path / "out").write_bytes(b"".join(first.splitlines(True)[1 + len(options) // 2 :]))
    assert batch(data, *options) == batch(data, *options, out="fresh")


def change(path, **fields):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


CHANGES = {
    "weights": lambda model: tiny_llama(model, seed=1),
    "template": lambda model: (model / "chat_template.jinja").write_text("{{ messages }}"),
    "tokenizer": lambda model: change(model / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "special tokens": lambda model: change(model / "tokenizer_config.json", pad_token="a"),
    "defaults": lambda model: change(model / "generation_config.json", suppress_tokens=[70]),
    "seed": ["--seed", "6"],
    "precision": ["--precision", "int8"],
    "cache type": ["--kv-dtype", "int8"],
    "chat": ["--chat"],
    "bad words": ["--bad-words", "x"],
    "a limit that cuts": ["--max-length", "4"],
}


@pytest.mark.parametrize("how", CHANGES.values(), ids=CHANGES)
def test_it_refuses_the_output_of_another_job(batch, talker, tmp_path, how):
    data, model = jsonl({"prompt": "a"}, {"prompt": "b"}), shutil.copytree(talker, tmp_path / "m")
    torn = batch(data, "--ignore-eos", model=model)[:-5]
    (tmp_path / "out").write_bytes(torn)
    if callable(how):
        how(model)
    with pytest.raises(RequestError, match=r"another model.*other settings"):
        batch(data, "--ignore-eos", *[] if callable(how) else how, model=model)
    assert (tmp_path / "out").read_bytes() == torn


def test_what_cannot_change_a_result_may_change(batch, talker, tmp_path):
    batch(jsonl({"prompt": "a", "seed": 1, "cache_salt": "x"}))
    marked(tmp_path / "out")
    model = str(shutil.copytree(talker, tmp_path / "moved"))
    options = ["--threads", "2", "--max-batch", "3", "--no-prefix-cache", "--tokenizer", model]
    assert b"kept" in batch(
        jsonl({"seed": 1.0, "top_k": None, "prompt": "a"}), *options, model=model
    )


def test_a_field_that_is_unset_changes_no_digest():
    later = dataclasses.make_dataclass(
        "Later", [("new", int, 0)], bases=(SamplingParams,), frozen=True, kw_only=True
    )
    assert digest(later(seed=1, cache_salt="x"), 16) == digest(SamplingParams(seed=1), 16)
    assert digest(later(seed=1, new=1), 16) != digest(SamplingParams(seed=1), 16)


def test_the_order_of_a_schemas_properties_counts():
    rows = [InputRow(0, 1, {"json_schema": {"properties": dict.fromkeys(x)}}) for x in ("ab", "ba")]
    assert row_digest(rows[0]) != row_digest(rows[1])


def test_the_limit_may_be_raised_for_a_row_unless_it_cut_another(batch):
    data = jsonl({"prompt": "a" * 40}, {"prompt": "b"})
    batch(data, "--max-length", "32", failed=1)
    assert batch(data) == batch(data, out="fresh")
    batch(data, "--max-length", "42", "--ignore-eos", out="cut")
    with pytest.raises(RequestError, match="other settings"):
        batch(data, "--ignore-eos", out="cut")


def test_failures_alone_do_not_hold_a_file_to_its_settings(batch):
    batch(b"plain text\n", "--seed", "6", failed=1)
    assert "text" in records(batch(b"plain text\n", "--format", "text"))[0]


def test_it_refuses_what_release_0_1_left_half_done(batch, tmp_path):
    old = b'{"index": 0, "key": "5b3e1c0d9a77-0f3c2a9d41be", "text": "b", "token_ids": [70], '
    old += b'"finish_reason": "length", "prompt_tokens": 1}\n{"index": 1, "k'
    (tmp_path / "out").write_bytes(old)
    with pytest.raises(RequestError, match="a release of kvdecode"):
        batch(jsonl({"prompt": "a"}, {"prompt": "b"}))
    assert (tmp_path / "out").read_bytes() == old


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
    for fed, how in [(60, signal.SIGKILL), (120, signal.SIGINT), (180, signal.SIGKILL)]:
        with running(talker, out, b"".join(rows[:fed])) as child:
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


@pytest.mark.parametrize(
    "fault", [Stop(), OSError(errno.ENOSPC, "Full")], ids=["kill", "full disk"]
)
def test_a_retry_can_be_stopped_at_any_write(batch, tmp_path, monkeypatch, fault):
    rows = [{"prompt": prompt} for prompt in "abcde"]
    whole, out = batch(jsonl(*rows), out="whole"), tmp_path / "out"
    before = batch(jsonl({}, rows[1], {}, rows[3]), failed=2)
    append, unlink, request = RecordFile.append, Path.unlink, InputRow.request

    def failing(file, data):
        if next(calls) == stop:
            append(file, data[:-9])
            raise fault
        written.add(json.loads(data)["index"])
        return append(file, data)

    def failing_unlink(path, **options):
        if path.suffix == ".retried" and next(calls) == stop:
            raise fault
        unlink(path, **options)

    for stop in range(8):  # two retried rows, four that are merged, the clean-up, and a new row
        out.write_bytes(before)
        calls, written, asked = count(), {1, 3}, []
        with monkeypatch.context() as patch, pytest.raises((Stop, RequestError)):
            patch.setattr(RecordFile, "append", failing)
            patch.setattr(Path, "unlink", failing_unlink)
            batch(jsonl(*rows))
        assert out.read_bytes() == before or whole.startswith(out.read_bytes())
        with monkeypatch.context() as patch:
            patch.setattr(
                InputRow, "request", lambda r, d, a=asked: a.append(r.index) or request(r, d)
            )
            assert batch(jsonl(*rows)) == whole
        assert sorted([*written, *asked]) == [0, 1, 2, 3, 4], stop
        assert not list(tmp_path.glob(".*"))


def test_the_file_that_replaces_the_results_is_locked_and_as_private(batch, talker, tmp_path):
    rows, out = [{"prompt": f"row {i}"} for i in range(40)], tmp_path / "out"
    out.symlink_to("real")
    batch(jsonl({}, rows[1]), failed=1)
    out.chmod(0o600)
    old = out.stat()
    with running(talker, out, jsonl(*rows)):
        while out.read_bytes().count(b"\n") < 3:
            time.sleep(0.002)
        assert out.is_symlink() and out.stat().st_ino != old.st_ino
        assert out.stat().st_mode == old.st_mode
        with pytest.raises(RequestError, match="Another run"):
            batch(jsonl(*rows))
    assert batch(jsonl(*rows)) == batch(jsonl(*rows), out="whole")


def test_a_lock_on_a_file_that_was_replaced_does_not_count(batch, tmp_path, monkeypatch):
    flock = fcntl.flock
    with (tmp_path / "merged").open("wb") as merged:
        flock(merged, fcntl.LOCK_EX)

        def overtaken(*arguments):
            with suppress(FileNotFoundError):
                (tmp_path / "merged").rename("out")
            flock(*arguments)

        monkeypatch.setattr(fcntl, "flock", overtaken)
        with pytest.raises(RequestError, match="Another run"):
            batch(jsonl({"prompt": "a"}))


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
