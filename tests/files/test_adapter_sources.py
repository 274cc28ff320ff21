"""Where an adapter's base and text files come from, and what is cached and saved for the pair."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from checkpoints import add_tokenizer, tiny_llama
from mock_hub import FIRST, REPO, SECOND
from peft_adapters import IDS, edit_settings, logits_of, tune
from typer.testing import CliRunner

from kvdecode import LLM, ModelError, RequestError
from kvdecode.cli.build import build
from kvdecode.cli.cache import cache

CHAT = [{"role": "user", "content": "the cat"}]
EXPORT = Path(__file__).parents[1] / "exports/data/genai-phi3-int4"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a base and two adapters, and peft's logits by name."""
    folder = tmp_path_factory.mktemp("saved")
    model = tiny_llama(folder / "base")
    add_tokenizer(folder / "base")
    names = "adapter", "other"
    return folder, {n: logits_of(tune(model, folder / n, seed=i)) for i, n in enumerate(names)}


@pytest.fixture
def base(saved, tmp_path):
    return shutil.copytree(saved[0] / "base", tmp_path / "base")


@pytest.fixture
def adapter(saved, base, tmp_path):
    folder = shutil.copytree(saved[0] / "adapter", tmp_path / "adapter")
    edit_settings(folder, base_model_name_or_path=str(base))
    return folder


def load(model, **options):
    return LLM(model, device="cpu", threads=1, max_length=128, **options)


def runs_as(expected, model, **options):
    with load(model, **options) as llm:
        return np.allclose(llm.logits(IDS), expected, atol=1e-3)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_base_is_the_given_one_then_that_beside_it_then_the_named(saved, base, adapter):
    expected = saved[1]["adapter"]
    assert runs_as(expected, adapter)
    tiny_llama(adapter, seed=1)
    assert not runs_as(expected, adapter)
    assert runs_as(expected, adapter, base=base)
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    shutil.rmtree(base)
    assert runs_as(expected, adapter)


def test_both_may_be_on_the_hub(saved, server, base, adapter, disconnect):
    edit_settings(adapter, base_model_name_or_path=REPO, revision=FIRST)
    server.commits = {FIRST: files_of(base), SECOND: files_of(adapter)}
    server.main = SECOND
    assert runs_as(saved[1]["adapter"], REPO)
    disconnect()
    assert runs_as(saved[1]["adapter"], REPO)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 144}, "has shape"),
        ({"num_hidden_layers": 1}, "no place for .*layers.1"),
        ({"num_hidden_layers": 3}, "nothing for model.layers.2"),
        ({"model_type": "phi3", "architectures": None}, "no place for"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_wrong_base_is_not_downloaded(server, base, adapter, tmp_path, change, cause):
    config = json.loads((base / "config.json").read_text()) | change
    files = {"config.json": json.dumps(config).encode(), "onnx/model.onnx": b""}
    server.commits[FIRST] = files_of(base) | files
    edit_settings(adapter, base_model_name_or_path=REPO, target_modules=["up_proj"])
    with pytest.raises(ModelError, match=rf"{cause}.*base= or --base\.$"):
        load(adapter)
    assert not [*(tmp_path / "HF_HUB_CACHE").rglob("model.safetensors")]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (None, "names no base"),
        ("base", "relative path 'base'"),
        ("../gone", "relative path"),
        ("/gone/base", "does not exist"),
        ("models/gone", "names the base 'models/gone'"),
        ("unsloth/Qwen3-4B-unsloth-bnb-4bit", "bitsandbytes.*'unsloth/Qwen3-4B'"),
        (str(EXPORT), "cannot be an adapter's base"),
    ],
)
def test_the_cure_for_a_base_that_is_not_found(saved, server, adapter, monkeypatch, name, cause):
    monkeypatch.chdir(adapter.parent)
    edit_settings(adapter, base_model_name_or_path=name)
    with pytest.raises(ModelError, match=cause) as refusal:
        load(adapter)
    assert "base=" in str(refusal.value)
    assert runs_as(saved[1]["adapter"], adapter, base="base")


def test_what_cannot_have_or_be_a_base(saved, base, adapter):
    with pytest.raises(RequestError, match="base is for an adapter"):
        load(base, base=base)
    with pytest.raises(ModelError, match="is an adapter too"):
        load(adapter, base=saved[0] / "other")
    with pytest.raises(RequestError, match="no GGUF file"):
        load(adapter, variant="Q8_0")


@pytest.mark.parametrize("own", ["nothing", "template", "tokenizer", "settings", "all"])
def test_its_own_text_files_win(base, adapter, tmp_path, own):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if own == "settings":  # The base's template file would hide the adapter's older form.
        (base / "chat_template.jinja").write_text(tokenizer.chat_template)
    if own in ("template", "settings", "all"):
        tokenizer.chat_template = "{{ messages[0].content }} sat{{ eos_token }}"
    if own in ("tokenizer", "all"):
        tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    if own != "nothing":
        tokenizer.save_pretrained(tmp_path / "text", save_jinja_files=own != "settings")
        names = {"template": "*.jinja", "tokenizer": "tokenizer*", "settings": "*_config.json"}
        for path in (tmp_path / "text").glob(names.get(own, "*")):
            shutil.copy(path, adapter)
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    build(str(adapter), tmp_path / "built")
    for model in (adapter, tmp_path / "built"):
        with load(model) as llm:
            assert llm.tokenize(CHAT) == expected
            assert tokenizer.eos_token_id in llm.engine.prompts.config.eos_ids


def test_its_own_generation_config_wins(base, adapter):
    for folder, count in ((base, 5), (adapter, 3)):
        (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": count}))
        with load(adapter) as llm:
            assert len(llm.generate(IDS, ignore_eos=True).token_ids) == count
    (adapter / "generation_config.json").write_text("{")
    with pytest.raises(ModelError, match=r"adapter/generation_config\.json is not valid"):
        load(adapter)


def test_the_cache_follows_both_and_lists_both(saved, base, adapter):
    def listed():
        return CliRunner().invoke(cache, ["list"]).stdout.splitlines()

    assert runs_as(saved[1]["adapter"], adapter)
    shutil.copy(saved[0] / "other/adapter_model.safetensors", adapter)
    assert runs_as(saved[1]["other"], adapter)
    edit_settings(adapter, lora_alpha=3)
    assert not runs_as(saved[1]["other"], adapter)
    edit_settings(adapter, lora_alpha=6)
    assert runs_as(saved[1]["other"], adapter)
    tiny_llama(base, seed=1)
    assert not runs_as(saved[1]["other"], adapter)
    for either in (adapter, base):
        load(adapter).close()
        assert [line.endswith(f"{adapter} on {base}") for line in listed()] == [True, True]
        assert CliRunner().invoke(cache, ["clear", str(either)]).exit_code == 0
        assert listed() == []


def test_a_saved_context_stays_with_its_adapter(saved, base, adapter, tmp_path):
    with load(adapter) as llm, llm.context() as context:
        context.append(IDS)
        context.save(path := tmp_path / "context")
    build(str(adapter), tmp_path / "built")
    for same in (load(saved[0] / "adapter", base=base), load(tmp_path / "built")):
        np.testing.assert_allclose(same.restore(path).logits(), saved[1]["adapter"][-1], atol=1e-3)
    edit_settings(adapter, use_rslora=True)
    tiny_llama(tmp_path / "other base", seed=1)
    for other in (
        load(base),
        load(adapter),
        load(saved[0] / "other", base=base),
        load(saved[0] / "adapter", base=tmp_path / "other base"),
    ):
        with pytest.raises(ModelError, match="other"):
            other.restore(path)
