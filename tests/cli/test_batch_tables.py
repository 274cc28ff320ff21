"""`kvdecode batch` on tables. pandas writes the inputs and reads the outputs."""

import io
import os
import sys
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from importlib import import_module
from itertools import count
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batch_runs import Stop, jsonl, records

from kvdecode.cli.batch import job
from kvdecode.cli.batch.records import RecordFile
from kvdecode.cli.batch.rows import InputRow
from kvdecode.cli.batch.template import Template
from kvdecode.errors import KVDecodeError, RequestError
from kvdecode.results import ToolCall

LABEL = ["--prompt", "Label: {review}"]
FORMATS = ["csv", "tsv", "parquet", "jsonl"]
FRAME = pd.DataFrame(
    {
        "id": ["007", "12345678901234567890123", "-1.50"],
        "review": ['good, "très" {id}', "two\nlines;\ttabbed", "好"],
        "temperature": ["hot", "", "NA"],
    }
)


def saved(frame, format):
    if format == "parquet":
        return frame.to_parquet()
    if format == "jsonl":
        return frame.to_json(orient="records", lines=True).encode()
    return frame.to_csv(index=False, sep="," if format == "csv" else "\t").encode()


def opened(data, format="csv"):
    if format == "parquet":
        return pd.read_parquet(io.BytesIO(data))
    if format == "jsonl":
        return pd.DataFrame(records(data))
    sep = "," if format == "csv" else "\t"
    return pd.read_csv(io.BytesIO(data), sep=sep, dtype=str, na_filter=False, engine="python")


def parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def label(batch):
    def run(text, *options, name="in.csv", out="out.csv", **named):
        data = text.encode() if isinstance(text, str) else text
        return batch(data, *LABEL, *options, name=name, out=out, **named)

    return run


@pytest.fixture
def asked(monkeypatch):
    """The prompts that have been run."""
    prompts, request = [], InputRow.request
    monkeypatch.setattr(
        InputRow, "request", lambda r, d: prompts.append(r.cells.get("prompt")) or request(r, d)
    )
    return prompts


@pytest.mark.parametrize("given", FORMATS)
def test_any_format_goes_to_any_other(label, llm, given):
    options = ["--temperature", "0", "--regex", "[a-zé]{5}", "--chat", "--system", "be"]
    system = {"role": "system", "content": "be"}
    chats = [[system, {"role": "user", "content": f"Label: {r}"}] for r in FRAME.review]
    wanted = [llm.generate(chat, max_tokens=6, regex="[a-zé]{5}").text for chat in chats]
    for format in FORMATS:
        names = {"name": f"in.{given.upper()}", "out": f"out.{format.title()}"}
        found = opened(label(saved(FRAME, given), *options, **names), format)
        assert list(found) == [*FRAME, "text", "finish_reason", "error"]
        assert found[list(FRAME)].to_dict() == FRAME.to_dict()
        assert list(found.text) == wanted


CLEAN = 'id,review\n01,"a, b; é"\n02,"c\nd"\n'
SAVED = {
    "semicolons": 'id;review\n01;"a, b; é"\n02;"c\nd"\n',
    "tabs in UTF-16": 'id\treview\n01\ta, b; é\n02\t"c\nd"'.encode("utf-16"),
    "declared": 'sep=:\nid:review\n01:a, b; é\n02:"c\nd"\n',
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": '\n,\nid,review\n\n01,"a, b; é"\n , \n02,"c\nd"\n,\n',
    "empty columns": ',id,review,,\n,01,"a, b; é",,\n,02,"c\nd",,\n',
    "trailing delimiters": 'id,review\n01,"a, b; é",\n02,"c\nd",\n',
    "title": "Our reviews,\n" + CLEAN,
    "title set apart": "Exported,today,by me\n\n" + CLEAN,
    "spaces": CLEAN.replace("id,review", " id , review\xa0"),
}


def test_however_a_table_is_saved_the_output_is_the_same(label, asked):
    clean = label(CLEAN)
    assert asked == ["Label: a, b; é", "Label: c\nd"]
    assert clean.startswith("\ufeffid,review,text".encode())
    for name, text in SAVED.items():
        assert label(text, out=f"{name}.csv") == clean, name
    assert label(CLEAN.replace("review", "REVIEW")) == clean.replace(b"review", b"REVIEW")


def test_a_lone_column_keeps_its_commas_and_an_unnamed_one_its_cells(label):
    found = opened(label("review\ngood, but slow\nreview\n", out="a.jsonl"), "jsonl")
    assert list(found.review) == ["good, but slow", "review"]
    assert records(label(",review\n7,a\n", out="b.jsonl"))[0]["column_1"] == "7"


REFUSED = {
    "id,review,id\n1,a,2\n": "duplicate columns called 'id'",
    "Review,REVIEW\na,b\n": "ambiguous.*'Review', 'REVIEW'",
    "id,review\n1,a\n2,b, c\n": "ragged rows: line 3 has 3 cells",
    "id,review\n1,a\nb\n": "ragged rows: line 3 has 1 cell",
    "id,review,note\n1,a,\n2,b, c,\n": "ragged rows: line 3 has 4 cells",
    'id,review\n1,"a\n2,b\n': "line 2 has a quote that is not closed",
    'id,review\n1,"a\n2,"b"\n': "line 2 has a quote that is not closed",
    "Title\nid;body\n1;a, b, c\n": "no column 'review'. It has: 'id', 'body'",
    "id,kind\n1,review\n2,essay\n": "line 1 or line 2 could be the header",
    "Review\nid;review\n1;a\n": "line 1 or line 2 could be the header",
    "\n": "is empty",
    "review\ncafé\n".encode("cp1252"): "Save it as UTF-8",
}


@pytest.mark.parametrize(("text", "words"), REFUSED.items())
def test_a_faulty_table_is_refused_before_any_work(label, text, words):
    with pytest.raises(RequestError, match=words):
        label(text, model="no model")
    assert os.listdir() == ["in.csv"]  # noqa: PTH208


def test_other_files_are_refused_by_name(label, monkeypatch):
    for names in ({"name": "in.XLSX"}, {"out": "out.xlsx"}):
        with pytest.raises(RequestError, match="workbook"):
            label(CLEAN, **names)
    with pytest.raises(RequestError, match="cannot be read as Parquet"):
        label(CLEAN, name="in.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "kvdecode.cli.batch.parquet")
    with pytest.raises(KVDecodeError, match=r"kvdecode\[parquet\]"):
        label(CLEAN, out="out.parquet", model="no model")


def test_a_table_that_is_named_as_text_is_told_its_format(label):
    data = SAVED["tabs in UTF-16"]
    with pytest.raises(RequestError, match=r"no column 'review'.*--format csv or tsv"):
        label(data, name="in.txt")
    assert label(data, "--format", "tsv", name="in.txt") == label(CLEAN, out="clean.csv")


def test_rows_that_end_at_once_for_want_of_chat_are_explained_once(label, batch):
    ends = ["--logit-bias", "2=100"]
    label(CLEAN, *ends)
    assert batch.stderr.count("Add --chat") == 1
    assert "Line 2 has an empty reply" in batch.stderr
    label(CLEAN, *ends, "--chat", out="chat.csv")
    assert "Add --chat" not in batch.stderr


def test_a_template_only_names_columns():
    cells = {"a.b": "{c d}", "c d": 1.5, "評価": None, "e:>3": [True], "x": "\\1"}
    template = Template("{{{a.b}}} {C_D}{評価} {e:>3} {x} {{x}}")
    template.bind(list(cells), "in")
    assert template.fill(InputRow(0, 1, cells)).content == {"prompt": "{{c d}} 1.5 [true] \\1 {x}"}
    for text in ("{x.__class__}", "{x!r}", "{x:>3}", "{x[0]}", "{x} {}", "{x", "x}", "x"):
        with pytest.raises(RequestError, match="no column"):
            Template(text).bind(["x"], "in")


def test_without_a_template_the_prompt_is_a_column(batch, llm):
    def text(data, name):
        return records(batch(data, "--temperature", "0", name=name, out=f"{name}.out"))[0]["text"]

    assert text(b"max_tokens,Prompt\n1,a\n", "a.csv") == llm.generate("a", max_tokens=6).text
    chat = [{"role": "user", "content": "a"}]
    wanted = llm.generate(chat, max_tokens=6).text
    assert text(parquet(pa.table({"prompt": [chat]})), "a.parquet") == wanted
    with pytest.raises(RequestError, match=r"It has: 'review'.*--prompt"):
        text(b"review\na\n", "b.csv")


def test_a_column_that_would_be_overwritten_is_kept(batch):
    data = b"text,input_text,Finish_reason\na,b,c\n"
    found = opened(batch(data, "--prompt", "{text}", name="in.csv", out="out.csv"))
    assert found.iloc[0, :3].to_dict() == {
        "input_input_text": "a",
        "input_text": "b",
        "input_Finish_reason": "c",
    }
    assert list(found)[3:] == ["text", "finish_reason", "error"]


def test_text_stays_text_in_a_spreadsheet(label):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", " =1", "\tx", "-cmd|a"]
    numbers = ["-5", "-1.234,50", "+3e-7", "-12 %", "-", "a=b"]
    data = jsonl(*({"review": cell, "=name": -1} for cell in formulas + numbers))
    found = opened(label(data, "--choices", "=A1", name="in.jsonl"))
    assert list(found.review) == [f"'{cell}" for cell in formulas] + numbers
    assert (set(found.text), set(found["'=name"])) == ({"'=A1"}, {"-1"})


def test_parquet_keeps_its_types(label, monkeypatch):
    monkeypatch.setattr(import_module("kvdecode.cli.batch.parquet"), "_BATCH", 1)
    table = pa.table(
        {
            "review": pa.array([0.1, None], pa.float32()),
            "price": [Decimal("0.10"), None],
            "at": pa.array([datetime(2020, 1, 2, tzinfo=UTC), None], pa.timestamp("ms", "UTC")),
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "scores": [[1.0, float("inf")], []],
            "raw": [b"\xff", b""],
        }
    )
    found = pq.read_table(io.BytesIO(label(parquet(table), name="a.parquet", out="b.parquet")))
    assert found.select(range(6)).schema == table.schema
    assert found.select(range(6)).to_pylist() == table.to_pylist()
    first = records(label(parquet(table), name="a.parquet", out="b.jsonl"))[0]
    plain = [0.1, "0.10", "2020-01-02T00:00:00+00:00", "a", [1.0, "Infinity"], "/w=="]
    assert list(first.values())[:6] == plain
    assert first["text"] == found["text"][0].as_py()


def test_json_values_survive_and_a_bad_line_keeps_its_place(label):
    data = b'{"review": "a", "n": 9007199254740993, "x": 1, "long": 0.12345678901234567890123}\n'
    data += b'{"n": 1, "x": 0.5, "on": true}\n{broken\n'
    found = pq.read_table(io.BytesIO(label(data, name="a.jsonl", out="b.parquet", failed=2)))
    assert found.select(range(1, 5)).to_pydict() == {
        "n": [9007199254740993, 1, None],
        "x": [1.0, 0.5, None],
        "long": ["0.12345678901234567890123", None, None],
        "on": [None, True, None],
    }
    _, missing, broken = found["error"].to_pylist()
    assert "no 'review'" in missing
    assert broken.startswith("Line 3: This is not JSON")


def test_requests_keep_their_settings_on_the_way_to_a_table(batch):
    data = jsonl({"id": 1, "prompt": "a", "choices": ["yes"], "logprobs": 0})
    [row] = opened(batch(data, out="out.csv")).to_dict("records")
    assert (row["id"], row["choices"], row["text"]) == ("1", '["yes"]', "yes")
    assert row["logprobs"].startswith('[{"token_id"')


def test_a_cell_holds_the_answer_without_the_reasoning(label, monkeypatch):
    complete = job.complete
    parts = {"content": "yes", "reasoning": "Hm.", "tool_calls": [ToolCall("id", "f", {"a": 1})]}
    monkeypatch.setattr(
        job, "complete", lambda *args: ((r, replace(c, **parts)) for r, c in complete(*args))
    )
    row = opened(label(CLEAN)).iloc[0]
    assert (row.text, row.reasoning) == ("yes", "Hm.")
    assert row.tool_calls == '[{"name": "f", "arguments": {"a": 1}}]'


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_run_can_be_stopped_at_any_write(label, asked, monkeypatch, out):
    text = "review\na\na\nb\n"
    whole, append, rename = label(text, out=f"whole-{out}"), RecordFile.append, Path.replace

    def failing(file, data):
        if next(calls) == stop:
            append(file, data[:-9])
            raise Stop
        return append(file, data)

    def failing_rename(path, target):
        if stop == 4:
            rename(path, target)
        raise Stop

    for stop in range(5):  # three rows, then before and after the table takes its name
        calls, name = count(), f"{stop}-{out}"
        with monkeypatch.context() as patch, pytest.raises(Stop):
            patch.setattr(RecordFile, "append", failing)
            patch.setattr(Path, "replace", failing_rename)
            label(text, out=name)
        assert Path(name).exists() == (stop == 4)
        asked.clear()
        assert label(text, out=name) == whole
        assert len(asked) == max(3 - stop, 0)


def test_a_rerun_runs_only_mended_rows_and_copies_the_columns_again(label, asked, tmp_path):
    failed = opened(label(f"id,review\n1,{'a' * 600}\n2,b\n", failed=1))
    assert [bool(error) for error in failed.error] == [True, False]
    (tmp_path / "out.csv").chmod(0o600)
    asked.clear()
    mended = label(text := "id,review\n1,a\n9,b\n")
    assert (label(text), asked) == (mended, ["Label: a"])
    assert mended == label(text, out="fresh.csv")
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "options", "again"),
    [("review\nc\nb\nd\n", [], 2), ("review\nb\n", [], 0), ("review\na\nb\n", ["--seed", "6"], 2)],
    ids=["changed", "removed", "other settings"],
)
def test_results_give_way_only_once_they_are_moved(label, asked, tmp_path, text, options, again):
    first = label("review\na\nb\n")
    with pytest.raises(RequestError, match="has other results"):
        label(text, *options)
    assert (tmp_path / "out.csv").rename("moved.csv").read_bytes() == first
    asked.clear()
    second = label(text, *options)
    assert len(asked) == again
    assert second == label(text, *options, out="fresh.csv")


def test_a_file_that_is_not_ours_is_never_overwritten(label, tmp_path, monkeypatch):
    ours = label(CLEAN)
    for name, mine in [("out.csv", ours + b"edited"), ("new.csv", ours), ("new.csv.journal", b"x")]:
        (tmp_path / name).write_bytes(mine)
        with pytest.raises(RequestError, match="is unchanged"):
            label(CLEAN, out=name.removesuffix(".journal"))
        assert (tmp_path / name).read_bytes() == mine
        (tmp_path / name).unlink()
    with pytest.raises(RequestError, match="also the input"):
        label(CLEAN, out="in.csv")

    complete = job.complete
    for name, words in [("late.csv", "is unchanged"), ("in.csv", "changed during the run")]:

        def meddling(*arguments, name=name):
            yield from complete(*arguments)
            (tmp_path / name).write_text("id,review\n1,mine\n")

        monkeypatch.setattr(job, "complete", meddling)
        with pytest.raises(RequestError, match=words):
            label(CLEAN, out="late.csv" if name == "late.csv" else "other.csv")
        assert (tmp_path / name).read_text() == "id,review\n1,mine\n"


def test_a_table_may_come_through_a_pipe(label, monkeypatch):
    whole, (reader, writer) = label(CLEAN), os.pipe()
    os.write(writer, CLEAN.encode())
    os.close(writer)
    monkeypatch.setattr("kvdecode.cli.lines.stdin", lambda: reader)
    assert label("", "--format", "csv", name="-", out="piped.csv") == whole
    os.close(reader)
