"""These tests run on KVDECODE_TEST_DEVICE. Where that is unset, they try WebGPU or skip."""

import os

import pytest
from checkpoints import GPU_GPT2, GPU_LLAMA, tiny_gpt2, tiny_llama

from kvdecode import DeviceError
from kvdecode.runtime import open_device


@pytest.fixture(scope="session")
def device():
    if name := os.environ.get("KVDECODE_TEST_DEVICE"):
        return open_device(name).name
    try:
        return open_device("webgpu").name
    except DeviceError as error:
        pytest.skip(f"No GPU to test on (docs/gpu.md sets up a software one). {error}")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """One shape for each family, because a software driver compiles each shader slowly."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "gpt2")}
    tiny_llama(folders["llama"], **GPU_LLAMA)
    tiny_gpt2(folders["gpt2"], **GPU_GPT2)
    return folders
