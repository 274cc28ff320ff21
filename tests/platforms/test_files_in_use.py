"""On Windows, a file that is open or mapped can be neither removed nor replaced."""

import gc
import json
import shutil
import sys
import tempfile
from contextlib import nullcontext

import pytest
from pinned_files import rules_of_windows
from portable import CHECKPOINT, IS_WINDOWS, IS_WINE, STORED, TESTS
from typer.testing import CliRunner

from kvdecode import LLM, ModelError, RequestError
from kvdecode.cli import _app
from kvdecode.files import locate
from kvdecode.files.atomic import atomic_folder
from kvdecode.files.cache import entries
from kvdecode.weights import build

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="it has no such rules")
SOURCES = {
    "checkpoint": CHECKPOINT,
    "built": STORED / "int8",
    "export": STORED / "export",
    "refused-export": TESTS / "exports/data/optimum1-bloom",
}


@pytest.fixture(autouse=True)
def _as_on_windows():
    gc.disable()  # or a cycle's files would be closed only by luck
    with nullcontext() if IS_WINDOWS else rules_of_windows():
        yield
    gc.enable()


def command(*arguments):
    result = CliRunner().invoke(_app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in [*SOURCES, "gguf"]),
        ("checkpoint", {"precision": "int8"}),
        ("export", {"rewrite": False}),
    ],
    ids=str,
)
def test_closing_a_model_frees_its_files_and_the_cache(kind, options, folder):
    if kind == "gguf":
        (folder / "own").mkdir()
        source = shutil.copy(TESTS / "weights/converted/llama.gguf", folder / "own")
    else:
        source = shutil.copytree(SOURCES[kind], folder / "own")
    with LLM(source, **options) as llm:
        context = llm.context()
        context.append([3, 4, 5])
        for _ in range(2):
            context.save("chat")
            assert llm.restore("chat").token_ids == [3, 4, 5]
    command("cache", "clear")
    assert not [path for path in (folder / "the cache").iterdir() if path.suffix != ".lock"]
    shutil.rmtree(folder / "own")


def test_the_adapters_file_goes_with_the_model(model, folder, monkeypatch):
    (folder / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "temporary"))
    with LLM(model, adapters={"own": STORED / "adapter"}) as llm:
        first = llm.generate([3, 4], adapter="own", max_tokens=8, temperature=0).token_ids
        with LLM(model, adapters={"own": STORED / "adapter"}) as other:
            assert (
                other.generate([3, 4], adapter="own", max_tokens=8, temperature=0).token_ids
                == first
            )
        assert llm.generate([3, 4], adapter="own", max_tokens=8, temperature=0).token_ids == first
    assert not [*(folder / "temporary").iterdir()]


def test_a_new_version_loads_beside_the_old_and_later_replaces_it(folder):
    source = shutil.copytree(CHECKPOINT, folder / "own")

    def save(length):
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(
            json.dumps(config | {"max_position_embeddings": length})
        )
        shutil.copy(CHECKPOINT / "model.safetensors", source)

    with LLM(source) as old:
        before = old.logits([3, 4]).tobytes()
        save(256)
        with LLM(source) as new:
            assert new.stats().max_length == 256
        assert old.logits([3, 4]).tobytes() == before
    save(128)
    LLM(source).close()
    assert len(entries()) == len([*(folder / "the cache").glob("*/")]) == 1


def test_a_build_replaces_one_that_has_been_loaded(folder):
    build(locate(CHECKPOINT), folder / "built", "int8")
    with LLM(folder / "built") as llm:
        before = llm.logits([3, 4]).tobytes()
        build(locate(CHECKPOINT), folder / "built", "fp16")
        assert llm.logits([3, 4]).tobytes() == before
    with LLM(folder / "built") as llm:
        assert llm.stats().precision == "fp16"


def test_a_file_that_another_program_has_open_is_named_and_kept(model, folder):
    with LLM(model) as llm, llm.context() as context:
        context.append([3, 4])
        context.save("chat")
        context.append([5])
        with (folder / "chat").open("rb"), pytest.raises(RequestError, match="has it open"):
            context.save("chat")
        assert llm.restore("chat").token_ids == [3, 4]
    assert {path.name for path in folder.iterdir()} == {"chat", "mödel", "the cache"}


@pytest.mark.skipif(IS_WINE, reason="Wine lets a folder be renamed with a file open in it")
def test_a_folder_that_is_in_use_is_named_and_kept(model, folder):
    held = (model / "config.json").open()
    with held, pytest.raises(PermissionError, match="has it open"), atomic_folder(model):
        pass
    with LLM(model) as llm, LLM(CHECKPOINT) as other:
        other.close()
        with pytest.raises(ModelError, match="cannot be removed: A program or a loaded model"):
            command("cache", "clear")
        assert [entry.model for entry in entries()] == [str(model)]
        assert llm.generate([3], max_tokens=1).token_ids


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_a_batch_job_merges_new_rows_into_its_results(out, model, folder):
    def results(name, *prompts):
        (folder / "in.txt").write_text("\n".join(prompts))
        command("batch", model, "in.txt", name, "--max-tokens", 4, "--temperature", 0)
        return (folder / name).read_bytes()

    results(out, "the cat", "a dog")
    prompts = ["the mat", "the cat", "a banana", "a dog", "sat"]
    assert results(out, *prompts) == results(f"at once {out}", *prompts)
    assert not [*folder.glob("*.retried")]
