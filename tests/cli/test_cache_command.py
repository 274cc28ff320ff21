"""`kvdecode cache`."""

import json
import shutil
import subprocess
import sys

import pytest

from kvdecode import LLM
from kvdecode.files import Origin, cached, recall, remember


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cache(*arguments, status=0, cwd=None):
    command = [sys.executable, "-m", "kvdecode", "cache", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd)
    assert done.returncode == status, done.stderr
    return done


def listed():
    return [(e["model"], e["kind"]) for e in json.loads(cache("list", "--json").stdout)["entries"]]


def test_a_cache_that_does_not_exist_is_empty(root):
    assert cache("list").stdout == ""
    assert "Removed 0 entries" in cache("clear").stderr
    assert not root.exists()


def test_one_model_is_cleared_while_it_runs_and_the_others_stay(root, llama, gpt2, tmp_path):
    copy = shutil.copytree(llama[0], tmp_path / "my modèle")
    LLM(gpt2[0]).close()
    LLM(copy).close()
    with LLM(copy, precision="int8") as llm:
        assert set(listed()) == {(str(gpt2[0]), "auto"), (str(copy), "auto"), (str(copy), "int8")}
        assert f"int8  {copy}\n" in cache("list").stdout
        for wrong in ("", "my", "nobody/nothing"):
            assert "has nothing of" in cache("clear", wrong, status=1, cwd=tmp_path).stderr
        assert "Removed 2 entries" in cache("clear", copy.name, cwd=tmp_path).stderr
        survivor = llm.generate([3, 4, 5], max_tokens=8).token_ids
    assert listed() == [(str(gpt2[0]), "auto")]
    with LLM(copy, precision="int8") as llm:
        assert llm.generate([3, 4, 5], max_tokens=8).token_ids == survivor


def test_clearing_takes_damaged_entries_and_leaves_other_files(root):
    entry = cached(
        Origin("m", "1"), {"n": 1}, lambda folder: (folder / "data").write_bytes(b"1234")
    )
    (entry / ".entry.json").write_text("{")
    remember({"n": 2}, {"known": True})
    leftover = root / f".{'b' * 32}.0123456789ab.tmp"
    others = [root / "notes" / ".entry.json", root / ("a" * 32) / "x", root / f"{'a' * 32}.json"]
    for path in (*others, leftover / "half", root / f"{leftover.name}.lock"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")

    assert "Removed 1 entry" in cache("clear").stderr
    assert not entry.exists() and not leftover.exists()
    assert recall({"n": 2}) == {}
    assert all(path.exists() for path in others)
