"""Templates that transformers saves in a folder of their own reach the tokenizer by every road."""

import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download
from mock_hub import FIRST, REPO
from tokenizers import Tokenizer, models

from kvdecode import LLM, RequestError
from kvdecode.files import locate
from kvdecode.weights import build

TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(llama[0], tmp_path / "llama")
    words = models.WordLevel({"?": 0, "cat": 1, "dog": 2, "mouse": 3}, unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    tokenizer.chat_template = {"default": "cat", "tool_use": "dog"}
    tokenizer.save_pretrained(folder)
    return folder


def serve(server, folder):
    server.commits[FIRST] = {name: (folder / name).read_bytes() for name in locate(folder).files()}


def rendered(model, **options):
    chat = [{"role": "user", "content": ""}]
    with LLM(model, device="cpu", threads=1, **options) as llm:
        return [llm.detokenize(llm.tokenize(chat, tools=tools)) for tools in (None, [{}])]


def test_a_checkpoint_whose_template_then_changes(folder):
    assert rendered(folder) == ["cat", "dog"]
    (folder / TOOL_USE).write_text("mouse")
    (folder / TOOL_USE).with_name("._tool_use.jinja").write_bytes(b"\xff left by macOS")
    assert rendered(folder) == ["cat", "mouse"]


def test_a_checkpoint_on_the_hub(server, folder):
    serve(server, folder)
    assert rendered(REPO) == ["cat", "dog"]


def test_a_hub_cache_that_lacks_only_the_template_is_completed(server, folder):
    serve(server, folder)
    for name in server.commits[FIRST].keys() - {TOOL_USE}:
        hf_hub_download(REPO, name, endpoint=server.url)
    locate(REPO).fetch(["config.json"])
    assert (locate(REPO).text_folder() / TOOL_USE).read_text() == "dog"


def test_a_built_folder_here_and_on_the_hub(server, folder, tmp_path):
    for precision in ("int8", "auto"):
        build(locate(folder), out := tmp_path / "out", precision)
    serve(server, out)
    assert rendered(out) == rendered(REPO) == ["cat", "dog"]
    (out / TOOL_USE).with_name("mine.jinja").write_text("mat")
    with pytest.raises(RequestError, match=r"holds additional_chat_templates/mine\.jinja"):
        build(locate(folder), out, "auto")


@pytest.mark.parametrize("rewrite", [True, False])
def test_an_export_on_the_hub(server, folder, rewrite):
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
    shutil.copytree(Path(__file__).parents[1] / "exports/data/genai-phi3-int4", folder / "onnx")
    serve(server, folder)
    assert rendered(REPO, rewrite=rewrite) == ["cat", "dog"]
