"""`kvdecode doctor`, on this installation and on broken ones."""

import json
import os
import subprocess
import sys

import onnxruntime
import pytest
from onnx_files import write

from kvdecode import _core
from kvdecode.runtime.library import find_library

LIBRARY = "onnxruntime/capi/libonnxruntime.so.1"


def doctor(*arguments, **environment):
    command = [sys.executable, "-m", "kvdecode", "doctor", *arguments]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.stderr == ""
    return done.returncode, json.loads(done.stdout) if "--json" in arguments else done.stdout


def install(site, *names):
    """An `onnxruntime` folder with no library yet, and packages that claim it."""
    write(site, {"onnxruntime/__init__.py": b"", "onnxruntime/capi/__init__.py": b""})
    for name in names:
        metadata = {"METADATA": f"Name: {name}\nVersion: 1.0".encode(), "RECORD": LIBRARY.encode()}
        write(site / f"{name.replace('-', '_')}-1.0.dist-info", metadata)
    return site


def test_a_sound_installation():
    status, report = doctor("--json", KVDECODE_ISA="portable", CUDA_VISIBLE_DEVICES="")
    assert (status, report["problems"]) == (0, [])
    assert report["onnxruntime"]["version"] == onnxruntime.__version__
    assert list(report["onnxruntime"]["packages"].values()) == [onnxruntime.__version__]
    assert report["cpu"]["kernels"] == "portable"
    assert report["cpu"]["available_kernels"] == _core.instruction_sets()
    assert [d["device"] for d in report["devices"] if d["usable"]] in (["cpu"], ["cpu", "webgpu"])
    assert str(find_library()) in doctor()[1]


def test_packages_that_overwrite_each_other(tmp_path):
    (install(tmp_path, "onnxruntime", "onnxruntime-gpu") / LIBRARY).symlink_to(find_library())
    status, text = doctor(PYTHONPATH=tmp_path)
    assert status == 1
    assert "overwrite each other" in text
    assert text.index("pip uninstall -y onnxruntime onnxruntime-gpu") < text.index("pip install")


@pytest.mark.parametrize("size", [None, 0, 100_000])
def test_a_missing_or_truncated_library(tmp_path, size):
    install(tmp_path, "onnxruntime")
    if size is not None:
        with find_library().open("rb") as whole:
            write(tmp_path, {LIBRARY: whole.read(size)})
    status, report = doctor("--json", PYTHONPATH=tmp_path)
    (problem,) = report["problems"]
    assert (status, report["onnxruntime"]["version"]) == (1, None)
    assert ("not found" if size is None else LIBRARY) in problem["cause"]
    assert "pip install" in problem["commands"][-1]
    assert not any(device["usable"] for device in report["devices"])


def test_unknown_kernels():
    status, text = doctor(KVDECODE_ISA="mmx")
    assert status == 1
    assert "unset KVDECODE_ISA" in text


def test_a_model_is_checked_in_a_report_without_private_paths(talker):
    private = {"HOME": sys.prefix, "HF_TOKEN": "hf_secret", "KVDECODE_API_KEY": "secret"}
    status, report = doctor("--check", talker, "--device", "cpu", "--json", **private)
    check = report["check"]
    assert (status, check["passed"], check["model"]) == (0, True, f".../{talker.name}")
    ((trial,), rows) = check["trials"], check["speed"]["rows"]
    assert [each["error"] < 1e-3 for each in trial["phases"]] == [True] * 5
    assert [(row["batch"], row["bandwidth_share"] > 0) for row in rows] == [(1, True), (8, True)]
    assert check["memory"]["flat"]
    assert report["onnxruntime"]["library"].startswith("~/")
    assert not any(text in json.dumps(report) for text in (sys.prefix, "secret", str(talker)))


def test_a_check_on_a_device_that_cannot_be_used_is_reported(talker):
    status, text = doctor("--check", talker, "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (status, text.split()[-2:]) == (1, ["Result", "FAILED"])
    assert "'cuda' cannot be used" in text
