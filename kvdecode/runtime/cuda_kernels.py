"""Compiles csrc/cuda for a GPU, and loads it there once it has drawn the CPU's tokens.

CuPy only compiles. The core loads and launches on the device's thread, so no call from another
thread can break a capture, and a step needs no GIL.
"""

import base64
import hashlib
import importlib
import importlib.util
import warnings
from pathlib import Path

import numpy as np

from kvdecode import _core
from kvdecode.errors import DeviceError
from kvdecode.files import recall, remember
from kvdecode.runtime import cuda, library

# Without fused multiply-adds, penalties round as they do on the CPU.
_OPTIONS = ("--std=c++17", "--fmad=false")
_TRIAL_VOCAB = 5000


def load(gpu: _core.Gpu, capability: tuple[int, int], runtime: Path | str) -> None:
    """Without CuPy it loads nothing. `runtime` is the CUDA runtime, which is loaded already."""
    if importlib.util.find_spec("cupy") is None:
        return
    try:
        gpu.load_kernels(_image(capability, Path(runtime).name))
        _try_out(gpu)
    except Exception as error:  # a broken CuPy fails in its loader, its compiler or the driver
        gpu.load_kernels(b"")
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        message = f"The sampling kernel does not work, so logits are sampled on the CPU ({cause})"
        warnings.warn(message, stacklevel=2)


def open_alone() -> _core.Gpu:
    """The first GPU with only these kernels, for tests and timings. Any ONNX Runtime will do."""
    library.start()
    found, runtime = cuda.prepare_alone()
    gpu = _core.cuda_gpu(0, runtime, cuda.DRIVER)
    load(gpu, found.compute_capability, runtime)
    if not gpu.has_kernels:
        raise DeviceError("The sampling kernel needs a CuPy that works, as the cuda extras bring.")
    return gpu


def sources() -> dict[str, str]:
    """By the names that they are included by."""
    folder = Path(_core.__file__).with_name("include") / "cuda"
    return {f"cuda/{path.name}": path.read_text("utf-8") for path in sorted(folder.iterdir())}


def compiled(capability: tuple[int, int]) -> bytes:
    """Machine code for GPUs of this compute capability. It needs none to be there."""
    nvrtc = importlib.import_module("cupy.cuda").nvrtc
    files = sources()
    headers, names = ([text.encode() for text in texts] for texts in (files.values(), files))
    program = nvrtc.createProgram(files["cuda/kernels.cu"], "kvdecode.cu", headers, names)
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, "--gpu-architecture=sm_{}{}".format(*capability)))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError:
        raise DeviceError(f"NVRTC says: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _image(capability: tuple[int, int], runtime: str) -> bytes:
    """It is cached, since importing CuPy and compiling take seconds."""
    source = hashlib.sha256(repr((sources(), _OPTIONS)).encode()).hexdigest()
    key = {"kernels": source, "capability": capability, "runtime": runtime}
    if known := recall(key).get("image"):
        return base64.b64decode(known)
    image = compiled(capability)
    remember(key, {"image": base64.b64encode(image).decode()})
    return image


def _try_out(gpu: _core.Gpu) -> None:
    kinds = [(0, 0, 1, 0), (3, 40, 1, 0), (3, 0, 0.6, 0), (9, 2000, 0.9, 0.3)]
    samplers = [
        _core.Sampler(range(0, _TRIAL_VOCAB, 3), *kind, 1.5, 0.5, 0.5, {1: 2}, 0, [], seed)
        for seed, kind in enumerate(kinds * 2)
    ]
    random = np.random.default_rng(0)
    for sampler in samplers[len(kinds) :]:
        sampler.allow(random.integers(256, size=_TRIAL_VOCAB // 8, dtype=np.uint8))
    logits = (random.standard_normal((len(samplers), _TRIAL_VOCAB), np.float32) * 4).round()
    expected = [sampler.draw(row) for sampler, row in zip(samplers, logits, strict=True)]
    if _core.GpuLogits(gpu, logits).draw(samplers) != expected:
        raise DeviceError("it draws other tokens than the CPU")
