"""Real kills, full disks and read-only mounts, at each stage of a download, a build and a save."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import disturbed
import pytest
from huggingface_hub import constants
from mock_hub import FIRST, REPO

from kvdecode import LLM
from kvdecode.files import locate
from kvdecode.weights import build

IDS = [5, 6, 7]
MOUNTS = ["unshare", "--map-root-user", "--mount"]
WORDS = {"fill": "No space left on device", "protect": "Read-only file system"}
every_way = pytest.mark.parametrize("how", ["kill", "fill", "protect"])


def need_mounts():
    trial = [*MOUNTS, "mount", "-t", "tmpfs", "tmpfs", "/tmp"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("This machine cannot make a mount namespace.")


@pytest.fixture
def before(tmp_path):
    (tmp_path / "before").mkdir()
    return tmp_path / "before"


@pytest.fixture
def attempts(tmp_path, before):
    """A function that gives how each attempt ended, with the folder that it left."""

    def run(how, job, model, **folders):
        command = [sys.executable, "-B", disturbed.__file__, how, job, model, tmp_path]
        if how != "kill":
            need_mounts()
            command = [*MOUNTS, *command]
        environment = os.environ | {k: str(tmp_path / "work" / v) for k, v in folders.items()}
        lines = subprocess.check_output(command, text=True, env=environment, timeout=600)
        *failures, last = endings = lines.splitlines()
        assert last == "done"
        for ending in failures if how != "kill" else []:
            assert WORDS[how] in ending and str(tmp_path / "work") in ending
        return [(ending, tmp_path / "after" / str(i)) for i, ending in enumerate(endings)]

    return run


def logits(model):
    with LLM(model, device="cpu", threads=1) as llm:
        return llm.logits(IDS).tolist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@every_way
def test_a_download_and_its_build(attempts, server, llama, monkeypatch, how):
    server.commits[FIRST], expected = contents(llama[0]), logits(llama[0])
    left = attempts(how, "load", REPO, HF_HUB_CACHE="hub", KVDECODE_CACHE="cache")
    assert len(left) > (1 if how == "protect" else 10)
    for _, folder in left:
        monkeypatch.setenv("KVDECODE_CACHE", str(folder / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        assert logits(REPO) == expected


@every_way
def test_a_build_over_an_earlier_one(attempts, before, llama, how):
    build(locate(llama[0]), before / "built", "int8")
    *failed, (_, last) = attempts(how, "build", llama[0])
    old, new = contents(before / "built"), contents(last / "built")
    assert failed and logits(last / "built") == logits(llama[0])
    for ending, folder in failed:
        assert contents(folder / "built") in ([old, new] if ending == "killed" else [old])
        if ending == "killed":
            disturbed.build(llama[0], folder)
        assert [path.name for path in folder.iterdir()] == ["built"]


@every_way
def test_a_save_over_an_earlier_one(attempts, before, llama, how):
    with LLM(llama[0], device="cpu", threads=1) as llm, llm.context() as context:
        context.append(IDS)
        context.save(before / "saved")
        left = attempts(how, "save", llama[0])
        assert len(left) > 1
        for ending, folder in left:
            held = llm.restore(folder / "saved").token_ids
            allowed = {"done": [list(range(3, 200))], "killed": [IDS, list(range(3, 200))]}
            assert held in allowed.get(ending, [IDS])
            if ending == "killed":
                context.save(folder / "saved")
            assert [path.name for path in folder.iterdir()] == ["saved"]


@pytest.mark.parametrize("kind", ["checkpoint", "built", "export"])
def test_a_read_only_model_folder_works(attempts, before, llama, tmp_path, kind):
    if kind == "built":
        build(locate(llama[0]), before / "model", "int8")
    else:
        export = Path(__file__).parents[1] / "exports/data/genai-phi3-int4"
        shutil.copytree(export if kind == "export" else llama[0], before / "model")
    # An export needs no cache, so its cache is read-only as well.
    cache = {"KVDECODE_CACHE": "cache"} if kind == "export" else {}
    assert len(attempts("protect", "load", tmp_path / "work/model", **cache)) == 1


@pytest.mark.parametrize("is_filled", [True, False])
def test_a_read_only_cache(attempts, before, llama, monkeypatch, is_filled):
    if is_filled:
        monkeypatch.setenv("KVDECODE_CACHE", str(before / "cache"))
        logits(llama[0])
    ending, _ = attempts("protect", "load", llama[0], KVDECODE_CACHE="cache")[0]
    assert ending == "done" if is_filled else "set KVDECODE_CACHE" in ending


def test_a_mount_point_is_refused_before_the_build(llama, tmp_path):
    """As with a container's volume, which no rename can replace."""
    need_mounts()
    script = 'mount -t tmpfs tmpfs "$1" && "$0" -m kvdecode build "$2" -o "$1"'
    command = [*MOUNTS, "sh", "-c", script, sys.executable, tmp_path, llama[0]]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert f"{tmp_path} is a mount point" in error
