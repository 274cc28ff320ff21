"""Files and paths as Windows and other locales make them give the results of clean ones."""

import codecs
import json
import os
import shutil
from pathlib import Path

import pytest

from kvdecode import LLM, ModelError, RequestError
from kvdecode.calibration_samples import read_passages
from kvdecode.cli import lines
from kvdecode.cli.options import SamplingOptions
from kvdecode.files import locate
from kvdecode.weights import build

HELLO = [{"role": "user", "content": "Héllo"}]
EXPORT = Path(__file__).parents[1] / "exports/data/genai-phi3-int4"
every_form = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])


def from_windows(text, encoding):
    return text.replace("\n", "\r\n").encode(encoding)


def answer(model, prompt=HELLO, **loading):
    with LLM(model, device="cpu", threads=1, **loading) as llm:
        done = llm.generate(prompt, max_tokens=6)
        return llm.tokenize(prompt), done.token_ids, done.text


@every_form
def test_every_text_file_of_a_model(chatter, tmp_path, encoding):
    """The fingerprint is the same too, so saved contexts pass between the two."""
    copy = shutil.copytree(chatter, tmp_path / "model")
    for path in (*copy.glob("*.json"), copy / "chat_template.jinja"):
        path.write_bytes(from_windows(path.read_text("utf-8") + "\n", encoding))
    build(locate(copy), tmp_path / "built", "fp32")
    assert answer(copy) == answer(tmp_path / "built") == answer(chatter)
    with LLM(chatter, threads=1) as clean, LLM(copy, threads=1) as other:
        context = clean.context()
        context.append(HELLO)
        context.save(tmp_path / "saved")
        assert other.restore(tmp_path / "saved").token_ids == context.token_ids


@every_form
def test_a_grammar_a_schema_and_a_calibration_text(tmp_path, encoding):
    text = json.dumps({"const": "café"}, indent=1, ensure_ascii=False) + "\n"
    (path := tmp_path / "mon café.txt").write_bytes(from_windows(text, encoding))
    assert read_passages(path) == text
    assert SamplingOptions(grammar=f"@{path}").params().grammar == text
    assert SamplingOptions(json_schema=f"@{path}").params().json_schema == {"const": "café"}


@every_form
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_piped_line_comes_before_the_next_is_written(encoding, ending):
    source, sink = os.pipe()
    encode = codecs.getincrementalencoder(encoding)().encode
    with os.fdopen(source, "rb"), os.fdopen(sink, "wb", buffering=0) as pipe:
        os.set_blocking(source, False)  # A read that would wait ends the text instead.
        read = lines.read_lines(source, "stdin")
        for text in ("one", "café"):
            pipe.write(encode(text + ending))
            assert next(read).text() == text


def test_every_kind_of_line_end_counts_in_any_mixture(tmp_path):
    (path := tmp_path / "mixed").write_bytes(b"a\rb\r\nc\nd")
    assert read_passages(path) == "a\nb\nc\nd"
    with path.open("rb") as file:
        found = [(line.number, line.text()) for line in lines.read_lines(file.fileno(), "mixed")]
    assert found == [*enumerate("abcd", 1)]


def test_bytes_that_are_not_text_are_shown_with_what_precedes_them(tmp_path):
    (path := tmp_path / "old").write_bytes(("a" * 50_000 + " le café noir").encode("cp1252"))
    with pytest.raises(RequestError, match=r"old is not valid UTF-8 .* le caf\\xe9'. Save it as"):
        read_passages(path)


def test_an_empty_template_does_not_drop_the_messages(chatter, tmp_path):
    copy = shutil.copytree(chatter, tmp_path / "model")
    (copy / "chat_template.jinja").write_bytes(b"\r\n")
    with pytest.raises(ModelError, match="template is empty"):
        answer(copy)
    assert answer(copy, "Hi") == answer(chatter, "Hi")


@pytest.mark.parametrize(
    "name",
    ["mes modèles [1] 100% #2 日本", "cafe\u0301 ", os.fsdecode(b"Latin-1 caf\xe9")],
    ids=["signs", "decomposed", "not UTF-8"],
)
def test_any_path_for_a_model_the_cache_a_build_and_a_save(chatter, tmp_path, monkeypatch, name):
    expected, root = (answer(chatter), answer(EXPORT, [3, 4])), tmp_path / name
    monkeypatch.setenv("KVDECODE_CACHE", str(root / "cache"))
    model, export = shutil.copytree(chatter, root / name), shutil.copytree(EXPORT, root / "export")
    build(locate(model), root / "built", "fp32")
    for _ in ("cold", "cached"):
        assert (answer(model), answer(export, [3, 4])) == expected
    assert answer(root / "built") == expected[0]
    with LLM(model, threads=1) as llm, llm.context() as context:
        context.append(HELLO)
        context.save(root / f"{name}.saved")
        assert llm.restore(root / f"{name}.saved").token_ids == context.token_ids
