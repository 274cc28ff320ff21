"""The cache of built models, with real processes that race and die."""

import errno
import os
import subprocess
import sys
from functools import partial

import pytest
from processes import kill

from kvdecode.errors import ModelError
from kvdecode.files import Origin, cached

cached = partial(cached, Origin("org/model", "1"))
KEY = {"model": "a"}
BUILDER = """
import sys
from kvdecode.files import Origin, cached

def make(folder):
    (folder / "weights").write_text("theirs")
    print("building", flush=True)
    sys.stdin.readline()

print("started", flush=True)
entry = cached(Origin("org/model", "1"), {"model": "a"}, make)
print(entry.name, "filelock" in sys.modules, flush=True)
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def make(folder):
    (folder / "weights").write_text("ours")


def start():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", BUILDER], text=True, **pipes)
    assert process.stdout.readline() == "started\n"
    return process


def test_entries_follow_the_key_not_its_order():
    entry = cached({"a": 1, "b": 2}, make)
    assert cached({"b": 2, "a": 1}, pytest.fail) == entry
    assert cached({"a": "1", "b": 2}, make) != entry


def test_a_hit_takes_no_lock_and_writes_nothing(root):
    entry = cached(KEY, make)
    entry.with_suffix(".lock").unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    with start() as process:
        process.stdin.close()
        assert process.stdout.read() == f"{entry.name} False\n"
    assert {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]} == before


@pytest.mark.parametrize("content", [None, "[]"])
@pytest.mark.parametrize("name", ["weights", ".entry.json"])
def test_a_damaged_entry_is_rebuilt(name, content):
    path = cached(KEY, make) / name
    whole = path.read_text()
    path.unlink()
    if content:
        path.write_text(content)
    cached(KEY, make)
    assert path.read_text() == whole


@pytest.mark.parametrize("name", ["record.json", "model.onnx"])
def test_a_changed_description_is_rebuilt_though_its_size_is_right(name):
    def describe(folder):
        (folder / name).write_text('{"offset": 0}')

    path = cached(KEY, describe) / name
    path.write_text('{"offset": 1}')
    cached(KEY, describe)
    assert path.read_text() == '{"offset": 0}'


def test_builders_at_once_build_once():
    with start() as first:
        assert first.stdout.readline() == "building\n"
        with start() as second, start() as third:
            for process in (second, third, first):
                process.stdin.close()
            lines = [process.stdout.read().split() for process in (first, second, third)]
    assert {line[0] for line in lines} == {cached(KEY, pytest.fail).name}


@pytest.mark.parametrize("next_key", [KEY, {"model": "b"}])
def test_leftovers_go_once_their_builder_is_dead(root, next_key):
    with start() as process:
        assert process.stdout.readline() == "building\n"
        cached({"model": "c"}, make)
        assert len(list(root.glob(".*.tmp"))) == 1
        kill(process)
    assert (cached(next_key, make) / "weights").read_text() == "ours"
    assert not list(root.glob(".*.tmp"))


def test_a_full_disk_leaves_no_entry(root):
    def fill(folder):
        make(folder)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(ModelError, match=r"No space.*KVDECODE_CACHE"):
        cached(KEY, fill)
    assert not [path for path in root.iterdir() if path.is_dir()]


def test_an_unwritable_cache(root):
    root.touch()
    with pytest.raises(ModelError, match="KVDECODE_CACHE"):
        cached(KEY, make)


def test_a_failure_to_read_the_input_is_not_blamed_on_the_cache(tmp_path):
    with pytest.raises(FileNotFoundError):
        cached(KEY, lambda _: (tmp_path / "input").read_bytes())


def test_default_place(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached(KEY, make).parent == tmp_path / "kvdecode"
