"""These tests run on KVDECODE_TEST_DEVICE. Where that is unset, they try WebGPU or skip."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import onnx
import pytest
from device_pairs import Pair, load

from kvdecode import DeviceError
from kvdecode.runtime import open_device


def pytest_itemcollected(item):
    """run.py chooses tests by these marks."""
    if "device" in item.fixturenames:
        item.add_marker("device")
    if hasattr(item, "callspec") and "cupy" in item.callspec.id.split("-"):
        item.add_marker("cupy")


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
    from checkpoints import GPU_GPT2, GPU_LLAMA, tiny_gpt2, tiny_llama  # It imports torch.

    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "gpt2")}
    tiny_llama(folders["llama"], **GPU_LLAMA)
    tiny_gpt2(folders["gpt2"], **GPU_GPT2)
    return folders


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """An export for each runner, and one with MultiHeadAttention."""
    data = Path(__file__).parents[1] / "exports" / "data"
    shared = shutil.copytree(data / "genai-phi3-int4", tmp_path_factory.mktemp("shared") / "model")
    model = onnx.load(shared / "model.onnx", load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0  # or the CPU would round its activations to int8
    (shared / "model.onnx").write_bytes(model.SerializeToString())
    return {
        "shared": shared,
        "alternating": data / "optimum-llama-fp16",
        "multi-head": data / "genai03-phi3-mha",
        "static": data / "static-cache",
    }


@pytest.fixture
def pair(device):
    """Loads a model on the device and on the CPU, until the test ends."""
    with ExitStack() as stack:

        def both(folder, *, reference=None, **arguments):
            llm = stack.enter_context(load(folder, device, **arguments))
            return Pair(llm, stack.enter_context(load(reference or folder, "cpu")))

        yield both
