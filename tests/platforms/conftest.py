"""These tests need no torch, so that they run wherever a wheel does. See suite.txt."""

import shutil

import pytest
from portable import STORED


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a name that no single code page can spell."""
    folder = tmp_path / "my files, café 模型 🙂"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("KVDECODE_CACHE", str(folder / "the cache"))
    return folder


@pytest.fixture
def model(folder):
    """A built chat model in it."""
    return shutil.copytree(STORED / "bf16", folder / "mödel")
