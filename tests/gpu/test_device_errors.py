"""A device that cannot be used is never passed over in silence.

test_cuda_setup.py has the faults of a CUDA installation, and test_cuda_calls.py its lack of memory.
"""

import os
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from device_pairs import load
from gpu_families import MODELS

from kvdecode import LLM, DeviceError
from kvdecode.context import Conversation
from kvdecode.context.saved import Saved
from kvdecode.runtime import Device, cuda, open_device
from kvdecode.runtime.diagnostics import examine
from kvdecode.weights.formats import dtype_named

START = "import os, sys\nfrom kvdecode import LLM, DeviceError\nfolder, device = sys.argv[1:]\n"
REFUSAL = """
try:
    LLM(folder, device=device)
except DeviceError as error:
    print(error)
print(LLM(folder, device="cpu").generate([5], max_tokens=1).finish_reason)
"""
SHORT_OF_MEMORY = """
import resource

def attempt(mib, kv_memory):
    before = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mib << 20), before[1]))
    try:
        LLM(folder, device=device, kv_memory=kv_memory).close()
    except DeviceError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, before)

def generate():
    with LLM(folder, device=device, kv_memory="1MiB") as llm:
        return llm.generate([5], max_tokens=4, ignore_eos=True).token_ids

expected = generate()
{}
assert generate() == expected
"""


def run(script, folder, device, **settings):
    command = [sys.executable, "-c", START + script, folder, device]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_no_vulkan_driver(models, tmp_path):
    pytest.importorskip("onnxruntime_ep_webgpu")
    nothing = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "none.json"))
    said = run(REFUSAL, models["llama"], "webgpu", **nothing)
    assert "'webgpu' cannot be used" in said
    assert said.endswith("needs a Vulkan driver and libvulkan.so.1.\nlength\n")


def test_no_webgpu_package(models):
    said = run(f"sys.modules['onnxruntime_ep_webgpu'] = None{REFUSAL}", models["llama"], "webgpu")
    assert said.endswith('pip install "kvdecode[webgpu]".\nlength\n')


def test_no_cuda_device(models):
    said = run(REFUSAL, models["llama"], "cuda", CUDA_VISIBLE_DEVICES="")
    assert "'cuda' cannot be used" in said
    assert "driver" in said


def test_auto_is_quiet_without_a_gpu_and_warns_once_of_a_broken_one(models, monkeypatch, tmp_path):
    def broken(_index):
        raise DeviceError(f"{tmp_path} lacks a library.")

    monkeypatch.setattr(cuda, "prepare", broken)
    for has_gpu in (False, True):
        monkeypatch.setattr(cuda, "has_gpu", lambda answer=has_gpu: answer)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert [LLM(models["llama"]).stats().device for _ in range(2)] == ["cpu", "cpu"]
        assert [f"{tmp_path} lacks" in str(each.message) for each in caught] == [True] * has_gpu


def test_only_auto_takes_the_cpu_for_a_model_that_the_gpu_cannot_run(device, monkeypatch, tmp_path):
    MODELS["lfm2"](tmp_path)
    gpu, target = open_device(device), Device.target
    monkeypatch.setattr("kvdecode.runtime.open_device", lambda _: gpu)
    monkeypatch.setattr(Device, "target", lambda *given: replace(target(*given), runtime=(1, 24)))
    with pytest.raises(DeviceError, match="Recurrent layers need"):
        LLM(tmp_path, device=device)
    with pytest.warns(UserWarning, match="Recurrent layers need.*Running on the CPU"):
        assert LLM(tmp_path).stats().device == "cpu"


@pytest.mark.parametrize("form", ["paged", "shared"])
def test_no_cache_outgrows_what_the_kernels_can_index(device, models, form):
    if device != "webgpu":
        pytest.skip("It would take 16 GiB.")
    with load(models["llama"], device, form, kv_memory="1TiB") as llm:
        assert llm.stats().kv_bytes <= 4 * (128 << 20)


@pytest.fixture
def short_of_memory(device, models):
    """Runs `attempt`s to load with some MiB of address space left, and returns their errors."""
    if device != "webgpu" or sys.platform != "linux":
        pytest.skip("It limits the address space, which needs WebGPU on Linux.")

    def errors(attempts, form="paged"):
        script = SHORT_OF_MEMORY.format(attempts)
        return run(script, models["llama"], device, KVDECODE_GPU_RUNNER=form).splitlines()

    return errors


@pytest.mark.parametrize("form", ["paged", "shared"])
def test_running_out_of_memory_says_what_to_lower(short_of_memory, form):
    errors = short_of_memory("for mib in range(100, 500, 50): attempt(mib, '1GiB')", form)
    assert errors
    assert all("Lower kv_memory, max_length or max_batch" in error for error in errors)


def test_a_buffer_that_the_device_refuses_is_noticed_at_load(short_of_memory):
    (error,) = short_of_memory(
        "from kvdecode.runtime.device import Device\n"
        "Device.most_in_buffer = lambda *_: sys.maxsize\n"
        "attempt(5000, '17GiB')"
    )
    assert error.startswith("webgpu is out of memory. Lower kv_memory")


def test_a_precision_that_the_device_lacks(device, models):
    for precision in ["fp32", *["bf16"] * (device == "webgpu")]:
        with pytest.raises(DeviceError, match=precision):
            load(models["llama"], device, precision=precision)


def test_an_unknown_runner(device, models):
    with pytest.raises(DeviceError, match="KVDECODE_GPU_RUNNER"):
        load(models["llama"], device, "static")


def test_exit_is_clean_with_a_model_open_busy_and_forked(device, models):
    script = """
import threading
llm = LLM(folder, device=device)
context = llm.context()
context.append([5])
if (child := os.fork()) == 0:
    try:
        llm.generate([5], max_tokens=1)
    except DeviceError as error:
        print(error)
    llm.close()
    sys.stdout.flush()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
started = threading.Event()
def generate():
    while True:
        for _ in llm.stream([5], ignore_eos=True):
            started.set()
threading.Thread(target=generate, daemon=True).start()
started.wait()
"""
    assert '"spawn"' in run(script, models["llama"], device)


def test_bf16_kv_can_be_saved(tmp_path):
    kv = {"key.0": np.linspace(-1e30, 1e30, 24).reshape(2, 3, 4).astype(dtype_named("bfloat16"))}
    Saved("print", "bf16", [5, 6], Conversation(), 2, kv, None).write(tmp_path / "context")
    (read,) = Saved.read(tmp_path / "context").kv.values()
    assert (read.dtype, read.tobytes()) == (dtype_named("bfloat16"), kv["key.0"].tobytes())


def test_the_doctor_agrees(device, tmp_path, monkeypatch):
    def usable():
        return [each.device for each in examine().devices if each.usable]

    assert device in usable()
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    assert "webgpu" not in usable()
