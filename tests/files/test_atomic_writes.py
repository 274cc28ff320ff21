"""Files and folders appear whole, and a failure keeps what was there."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvdecode.files.atomic import atomic_file, atomic_folder

both = pytest.mark.parametrize("atomic", [atomic_file, atomic_folder])


def inner(atomic, path):
    return path if atomic is atomic_file else path / "file"


def write(atomic, path, text):
    with atomic(path) as temporary:
        inner(atomic, temporary).write_text(text)


@both
def test_the_old_content_stays_until_success(tmp_path, atomic):
    path = tmp_path / "new" / ("n" * 255)
    write(atomic, path, "old")
    with atomic(path) as temporary:
        inner(atomic, temporary).write_text("new")
        assert inner(atomic, path).read_text() == "old"
    assert inner(atomic, path).read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


@both
def test_an_interruption_keeps_the_old_content(tmp_path, atomic):
    path = tmp_path / "out"
    write(atomic, path, "old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as temporary:
        inner(atomic, temporary).write_text("new")
        raise KeyboardInterrupt
    assert inner(atomic, path).read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@both
def test_a_write_removes_only_what_dead_writers_left(tmp_path, atomic):
    path = tmp_path / "out"
    others = [tmp_path / name for name in (".out.0123456789ab.old", ".out.notes.tmp")]
    for folder in (*others, tmp_path / ".out.0123456789ab.tmp"):
        folder.mkdir()
    for name in (".out.0123456789ab.tmp.lock", ".out.ba9876543210.tmp.lock"):
        (tmp_path / name).touch()
    with atomic(path) as temporary:
        inner(atomic, temporary).write_text("slow")
        write(atomic, path, "quick")
    assert inner(atomic, path).read_text() == "slow"
    assert sorted(tmp_path.iterdir()) == [*others, path]


@both
def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch, atomic):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with atomic(tmp_path / "out") as temporary:
        inner(atomic, temporary).write_text("slow")
        write(atomic, tmp_path / "out", "quick")
    assert inner(atomic, tmp_path / "out").read_text() == "slow"
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@both
def test_writers_at_once_spare_each_others_work(tmp_path, atomic):
    write(atomic, tmp_path / "out", "first")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(atomic, tmp_path / "out", f"{number}"), range(40)))
    assert inner(atomic, tmp_path / "out").read_text().isdecimal()
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_a_failed_rename_puts_the_old_folder_back(tmp_path, monkeypatch):
    path, rename = tmp_path / "out", Path.replace
    write(atomic_folder, path, "old")

    def failing(source, target):
        if source.suffix == ".tmp":
            raise OSError("no rename")
        return rename(source, target)

    monkeypatch.setattr("kvdecode.platforms.exchange", lambda *_: False)
    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OSError, match="no rename"):
        write(atomic_folder, path, "new")
    assert (path / "file").read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@both
def test_permissions_follow_the_umask(tmp_path, atomic):
    previous = os.umask(0o027)
    try:
        with atomic(tmp_path / "out") as temporary:
            inner(atomic, temporary).touch()
            inner(atomic, temporary).chmod(0o600)
    finally:
        os.umask(previous)
    assert inner(atomic, tmp_path / "out").stat().st_mode & 0o777 == 0o640


@both
def test_a_link_is_written_through(tmp_path, atomic):
    (tmp_path / "link").symlink_to("real")
    write(atomic, tmp_path / "link", "new")
    assert inner(atomic, tmp_path / "real").read_text() == "new"


@both
def test_another_kind_of_thing_is_never_replaced(tmp_path, atomic):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a f"):
        write(atomic, tmp_path / "pipe", "new")
    assert (tmp_path / "pipe").is_fifo()
