"""The weights that run are those that were named, as they are now."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from checkpoints import add_tokenizer, tiny_llama
from huggingface_hub import constants, hf_hub_download
from mock_hub import FIRST, REPO, SECOND

from kvdecode import LLM, ModelError
from kvdecode.cli.build import build as build_command
from kvdecode.files import cache, digest, locate, versions
from kvdecode.weights import build

EXPORT = Path(__file__).parents[1] / "exports/data/genai-phi3-int4"
PROMPT = [5, 6, 7]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Two checkpoints whose files have the same sizes."""
    folders = [tmp_path_factory.mktemp("save") for _ in range(2)]
    for seed, folder in enumerate(folders):
        tiny_llama(folder, seed=seed)
        add_tokenizer(folder)
    return folders


@pytest.fixture
def commits(server, saves):
    for commit, folder in zip((FIRST, SECOND), saves, strict=True):
        server.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
    return server


def logits(model, **options):
    with LLM(model, device="cpu", threads=1, **options) as llm:
        return llm.logits(PROMPT).tobytes()


def kinds(model):
    return sorted(entry.kind for entry in cache.entries() if entry.model.startswith(str(model)))


def test_a_digest_is_read_again_only_once_its_file_is_written(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_bytes(bytes(3 << 20))
    os.utime(path, (0, 0))
    later = time.time() + 10
    monkeypatch.setattr(versions.time, "time", lambda: later)
    first = digest([path])
    with monkeypatch.context() as patch:
        patch.setattr(versions, "read_digest", pytest.fail)
        assert digest([path]) == first
    before = path.stat().st_ctime_ns
    with path.open("r+b") as file:
        file.seek(100_000)  # between two samples
        file.write(b"1")
    while path.stat().st_ctime_ns == before or path.stat().st_mtime:
        os.utime(path, (0, 0))
    assert digest([path]) != first


def test_a_digest_is_not_kept_within_a_clock_tick_of_a_write(tmp_path, root, monkeypatch):
    (path := tmp_path / "weights").write_bytes(bytes(3 << 20))
    monkeypatch.setattr(versions.time, "time", lambda: path.stat().st_ctime + 1)
    digest([path])
    assert not root.exists()


def test_a_checkpoint_saved_over_with_the_same_size_and_time(saves, tmp_path):
    folder = tmp_path / "model"
    for save in (*saves, saves[0]):
        shutil.copytree(save, folder, dirs_exist_ok=True)
        for path in folder.iterdir():
            os.utime(path, (0, 0))
        for precision in ("auto", "int8"):
            assert logits(folder, precision=precision) == logits(save, precision=precision)
        assert kinds(folder) == ["auto", "int8"]


@pytest.mark.parametrize("rewrite", [True, False])
def test_an_export_saved_over_with_the_same_size_and_time(tmp_path, rewrite):
    folder = shutil.copytree(EXPORT, tmp_path / "export")
    data = folder / "model.onnx.data"
    os.utime(data, (0, 0))
    before, made = logits(folder, rewrite=rewrite), kinds(folder)
    values = np.fromfile(data, np.uint8)
    values[::64] ^= 1
    values.tofile(data)
    os.utime(data, (0, 0))
    expected = logits(shutil.copytree(folder, tmp_path / "copy"), rewrite=rewrite)
    assert before != logits(folder, rewrite=rewrite) == expected
    assert kinds(folder) == made


def test_builds_of_deleted_checkpoints_go_unless_another_machine_made_them(saves, tmp_path, root):
    for step in range(4):
        logits(shutil.copytree(saves[0], tmp_path / f"step-{step}"))
        if step == 0:
            (record,) = root.glob("*/.entry.json")
            record.write_text(json.dumps(json.loads(record.read_text()) | {"host": "elsewhere"}))
        shutil.rmtree(tmp_path / f"step-{step}")
    assert [Path(entry.model).name for entry in cache.entries()] == ["step-0", "step-3"]
    assert len(list(root.glob("*.lock"))) <= 2


@pytest.mark.parametrize("kept", [False, True], ids=["cache", "folder"])
def test_a_checkpoint_that_is_saved_during_its_build(saves, tmp_path, monkeypatch, kept):
    from kvdecode.weights.checkpoint import Checkpoint

    folder, rows = shutil.copytree(saves[0], tmp_path / "model"), Checkpoint.rows

    def save_meanwhile(*arguments):
        shutil.copyfile(saves[1] / "model.safetensors", folder / "model.safetensors")
        return rows(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="changed while"):
        patch.setattr(Checkpoint, "rows", save_meanwhile)
        build(locate(folder), tmp_path / "out", "auto") if kept else logits(folder)
    assert not cache.entries() and not (tmp_path / "out").exists()


def test_main_is_followed_and_a_commit_is_not(commits, saves):
    assert logits(REPO) == logits(REPO, revision=FIRST) == logits(saves[0])
    logits(REPO, precision="int8")
    commits.main = SECOND
    assert logits(REPO) == logits(saves[1])
    assert kinds(REPO) == ["auto"]
    assert logits(REPO, revision=FIRST) == logits(saves[0])
    commits.requests.clear()
    assert logits(REPO, revision=FIRST) == logits(saves[0])
    assert not commits.requests
    assert kinds(REPO) == ["auto", "auto"]


@pytest.mark.parametrize("lost", ["HF_HUB_CACHE", "cache"])
def test_either_cache_is_enough_without_the_hub(commits, saves, disconnect, tmp_path, lost):
    logits(REPO)
    commits.main = SECOND
    logits(REPO)
    shutil.rmtree(tmp_path / lost)
    disconnect()
    assert logits(REPO) == logits(saves[1])


@pytest.mark.parametrize("status", [401, 404, 503])
def test_a_cached_commit_runs_when_the_hub_refuses_and_says_so(commits, saves, status):
    logits(REPO)
    commits.main, commits.faults = SECOND, [("/api/", status)] * 100
    with pytest.warns(UserWarning, match=f"commit aaaaaaaa.*{status}"):
        assert logits(REPO) == logits(saves[0])


@pytest.mark.parametrize("whole", [False, True])
def test_offline_after_another_client_moved_main(commits, saves, monkeypatch, whole):
    logits(REPO)
    commits.main = SECOND
    for name in commits.commits[SECOND] if whole else ["config.json"]:
        hf_hub_download(REPO, name, endpoint=commits.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert logits(REPO) == logits(saves[whole])


def test_a_download_that_fails_leaves_the_last_commit_for_offline(commits, saves, monkeypatch):
    logits(REPO)
    commits.main, commits.faults = SECOND, [("model.safetensors", 403)] * 100
    with pytest.raises(ModelError, match=f"403.*give revision {FIRST}"):
        logits(REPO)
    assert logits(REPO, revision=FIRST) == logits(saves[0])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert logits(REPO) == logits(saves[0])


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_is_tried_again(commits, saves, status):
    logits(REPO)
    commits.main, commits.faults = SECOND, [("/api/", status)] * 2 + [("config.json", status)]
    assert logits(REPO) == logits(saves[1])


def test_a_build_from_a_half_filled_cache_is_not_kept(commits):
    commits.commits[FIRST]["generation_config.json"] = b'{"eos_token_id": 77}'
    for name in commits.commits[FIRST].keys() - {"generation_config.json"}:
        hf_hub_download(REPO, name, endpoint=commits.url)
    commits.down = True
    with pytest.warns(UserWarning, match="only those of its files that are cached"):
        logits(REPO)
    commits.down = False
    assert LLM(REPO).generate(PROMPT, logit_bias={77: 99}).token_ids == [77]
    assert kinds(REPO) == ["auto"]


@pytest.mark.parametrize(("token", "cure"), [(None, "set HF_TOKEN"), ("hf_old", "have expired")])
def test_a_401_says_what_to_do(commits, monkeypatch, token, cure):
    commits.faults = [("/api/", 401)]
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ModelError, match=f"401.*{cure}"):
        logits(REPO)


@pytest.mark.parametrize(
    "name",
    [
        "adapter_model.safetensors",
        "adapter_model.bin",
        "adapter_0.pt",
        "adapters.npz",
        "pytorch_lora_weights.safetensors",
        "adapter_model-00001-of-00002.safetensors",
    ],
)
def test_an_adapter_without_its_config_is_refused_by_every_road(commits, saves, tmp_path, name):
    folder = shutil.copytree(saves[0], tmp_path / "model")
    logits(folder), logits(REPO)
    export = shutil.copytree(EXPORT, tmp_path / "export")
    (alone := tmp_path / "alone").mkdir()
    for place in (folder, export, alone):
        (place / name).write_text("{}")
    commits.commits[SECOND][name], commits.main = b"{}", SECOND
    for model in (folder, export, alone, REPO):
        with pytest.raises(ModelError, match=f"adapter .{name}.*no adapter_config"):
            logits(model)
    with pytest.raises(ModelError, match="adapter"):
        build_command(str(folder), tmp_path / "out")


@pytest.mark.parametrize("is_link", [False, True])
def test_an_adapter_in_a_subfolder_is_mentioned(saves, tmp_path, is_link):
    folder = shutil.copytree(saves[0], tmp_path / "model")
    (folder / "french").symlink_to(tmp_path) if is_link else (folder / "french").mkdir()
    (folder / "french/adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="without the adapter french/"):
        logits(folder)


def test_a_model_that_is_too_big_is_refused_before_its_download(commits, tmp_path, monkeypatch):
    monkeypatch.setattr("kvdecode.runtime.device.usable_memory", lambda: 100_000)
    with pytest.raises(ModelError, match="too big"):
        logits(REPO)
    assert not list(tmp_path.glob("HF_HUB_CACHE/**/model.safetensors"))
