"""Constraints on the command line, and in the rows of a batch."""

import json

import pytest
from typer.testing import CliRunner

from kvdecode import RequestError
from kvdecode.cli import _app


@pytest.fixture
def run(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(command, *arguments):
        arguments = [command, str(folder_of()), *arguments, "--threads", "1"]
        return CliRunner().invoke(_app, arguments, catch_exceptions=False).stdout

    return invoke


def test_generate(run, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": ["é"]}', "utf-8-sig")
    assert run("generate", "a", "--json-schema", "@schema.json") == '["é"]\n'
    assert run("generate", "a", "--json-schema", '{"type": "null"}') == "null\n"
    assert run("generate", "a", "--regex", "@a{3}") == "@aaa\n"
    assert run("generate", "a", "--grammar", 'start: "a" "b"') == "ab\n"
    assert run("generate", "a", "--choices", "x,y", "--choices", "z") in ("x,y\n", "z\n")


@pytest.mark.parametrize(
    ("value", "message"), [("@absent.json", "cannot be read"), ("schema.json", "write @schema")]
)
def test_a_file_that_is_not_read(run, value, message):
    with pytest.raises(RequestError, match=message):
        run("generate", "a", "--json-schema", value)


def test_a_rows_constraint_replaces_the_commands(run, tmp_path):
    asking = {"messages": [{"role": "user", "content": "a"}], "tools": [{"name": "f"}]}
    rows = [
        {"prompt": "a"},
        {"prompt": "a", "choices": ["yes"]},
        {"prompt": "a", "json_schema": {"type": "strin"}},
        {"prompt": "a", "json_schema": {"const": 7}},
        asking | {"tool_choice": {"name": "f"}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(RequestError, match="2 of 5 rows failed"):
        run("batch", "in.jsonl", "out", "--regex", "b{3}")
    records = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [record.get("text") for record in records] == ["bbb", "yes", None, "7", None]
    assert "strin" in records[2]["error"]
    assert "regex cannot hold" in records[4]["error"]
