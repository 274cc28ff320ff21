"""Opening the device that the user asked for, and what it can do."""

import functools
import importlib.util
import os
import sys
import warnings
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal, cast

from kvdecode import _core, platforms
from kvdecode.errors import DeviceError, KVDecodeError
from kvdecode.graphs.manifest import GpuTarget
from kvdecode.runtime import cuda, cuda_kernels, library
from kvdecode.runtime.machine import usable_memory

_DEFAULT_CPU_BYTES = 2 << 30
_DEFAULT_WEBGPU_BYTES = 256 << 20
_PAGED_CAPTURE_SINCE = (1, 29)


@dataclass(frozen=True, kw_only=True)
class GpuSettings:
    """The ways to run a model on a GPU. The defaults are the fastest."""

    capture: bool = True
    fused: bool = True
    """False keeps CUDA to its plainer kernels, in both the graph and the session."""
    form: Literal["paged", "shared"] | None = None
    """By default, the best that the device has."""
    dtype: Literal["fp16", "bf16"] | None = None
    """To compute a checkpoint in, in place of the type that is nearest to its values."""


@dataclass(frozen=True)
class Device(GpuSettings):
    name: str = "cpu"
    gpu: _core.Gpu | None = None
    is_ampere: bool = False
    """A CUDA device of compute capability 8 or more: it has bf16 and flash attention."""
    checks: bool = True
    """Whether a GPU is compared with the CPU when it first meets a model."""

    @property
    def settings(self) -> GpuSettings:
        return GpuSettings(
            **{field.name: getattr(self, field.name) for field in fields(GpuSettings)}
        )

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    def target(self, dtype: Literal["fp16", "bf16"]) -> GpuTarget:
        """The graph to build here for a model whose values are nearest to `dtype`."""
        major, minor = map(int, library.start().split(".")[:2])
        has_bounds = (major, minor) >= _PAGED_CAPTURE_SINCE
        has_flash = self.is_ampere or not self.is_cuda
        paged = has_bounds and has_flash
        form = self.form or ("paged" if paged else "shared")
        return GpuTarget(
            provider="cuda" if self.is_cuda else "webgpu",
            dtype=dtype if self.is_ampere else "fp16",
            form=form,
            bounds=form == "paged" and has_bounds,
            runtime=(major, minor),
            has_flash=has_flash,
            fused=self.fused,
        )

    def most_in_buffer(self, item_bytes: int) -> int:
        """How many items one cache tensor may hold. CUDA's kernels index its 16-bit values with
        an int32, and WebGPU promises to bind only 128 MiB.
        """
        if self.gpu is None:
            return sys.maxsize
        return ((1 << 32) - 1 if self.is_cuda else 128 << 20) // item_bytes

    def memory(self) -> int | None:
        """The bytes that a model can have here, if that is known."""
        return usable_memory() if self.gpu is None else self.gpu.free_memory()

    def kv_room(self) -> tuple[int, int]:
        """The bytes that KV takes by default, and that it may take for just one sequence."""
        if self.gpu is None:
            memory = usable_memory()
            return min(_DEFAULT_CPU_BYTES, memory // 4), memory // 2
        if (free := self.gpu.free_memory()) is None:
            return _DEFAULT_WEBGPU_BYTES, 4 * _DEFAULT_WEBGPU_BYTES
        # Logits, captured graphs and attention's scratch for long rows come out of what is left.
        room = max(free - max(768 << 20, free // 8), free // 4)
        return room, room


def open_device(name: str) -> Device:
    """Only "auto" ever falls back to the CPU."""
    library.start()
    if name == "cpu" or (name == "auto" and not cuda.has_gpu()):
        return Device()
    if name != "auto":
        return _as_asked(_open_gpu(name))
    try:
        return _as_asked(_open_gpu("cuda"))
    except DeviceError as error:
        return cpu_instead(error)


def cpu_instead(cause: DeviceError) -> Device:
    _warn_once(f"{cause} Running on the CPU; pass device='cpu' to silence this.")
    return Device()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _as_asked(device: Device) -> Device:
    """With the settings that the environment has."""
    form = os.environ.get("KVDECODE_GPU_RUNNER") or None
    if form not in (None, "paged", "shared"):
        raise DeviceError(f"KVDECODE_GPU_RUNNER is {form!r}. Use 'paged' or 'shared'.")
    return replace(
        device,
        form=cast('Literal["paged", "shared"] | None', form),
        capture=os.environ.get("KVDECODE_CAPTURE") != "0",
        checks=os.environ.get("KVDECODE_CHECK") != "0",
    )


def _open_gpu(name: str) -> Device:
    cure = ""
    try:
        if name == "webgpu":
            path = _webgpu_library()
            cure = " WebGPU needs a Vulkan driver and libvulkan.so.1." * platforms.IS_LINUX
            provider, capture = "WebGpuExecutionProvider", "enableGraphCapture"
            gpu = _core.plugin_gpu(provider, path, capture)
            gpu.start(_mover())
            return Device(name, gpu)
        index = int(name.partition(":")[2] or 0)
        found, runtime = cuda.prepare(index)
        gpu = _core.cuda_gpu(index, runtime, cuda.DRIVER)
        gpu.start(_mover())
        cuda_kernels.load(gpu, found.compute_capability, runtime)
        return Device(f"cuda:{index}", gpu, found.compute_capability >= (8, 0))
    except KVDecodeError as error:
        cause = " ".join(str(error).split())
        raise DeviceError(f"The device {name!r} cannot be used. {cause}{cure}") from None


def _webgpu_library() -> Path:
    spec = importlib.util.find_spec("onnxruntime_ep_webgpu")
    for folder in (spec.submodule_search_locations or []) if spec else []:
        for path in Path(folder).glob("*onnxruntime_providers_webgpu.*"):
            return path
    raise DeviceError('Its provider is not installed: pip install "kvdecode[webgpu]".')


def _mover() -> bytes:
    """The graph that copies rows within a GPU's memory. See csrc/device/gpu.h."""
    from onnx import parser

    text = """
        <ir_version: 10, opset_import: ["" : 13]>
        move (int32[m, width] source, int32[n, width] target, int64[k] from, int64[k, 1] to)
          => (int32[n, width] result) {
            rows = Gather(source, from)
            result = ScatterND(target, to, rows)
        }
    """
    return bytes(parser.parse_model(text).SerializeToString())
