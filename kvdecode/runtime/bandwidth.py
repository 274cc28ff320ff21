"""A device's limits: the speed of its memory bounds decoding, and its arithmetic prompts."""

import ctypes
import importlib
from time import perf_counter

from kvdecode import _core
from kvdecode.runtime import library
from kvdecode.runtime.machine import usable_memory

_BUFFER_BYTES = 1 << 30
_MEMORY_KILOHERTZ, _BUS_BITS = 36, 37  # CUdevice_attribute


def memory_bandwidth(device: str, threads: int) -> float | None:
    """Bytes a second, measured now. None on a GPU that CuPy cannot reach."""
    if device == "cpu":
        return _core.read_bandwidth(threads, min(_BUFFER_BYTES, usable_memory() // 8))
    if not device.startswith("cuda"):
        return None
    try:
        return _copy_bandwidth(int(device.partition(":")[2] or 0))
    except (ImportError, MemoryError, OSError, RuntimeError):
        return None


def rated_bandwidth(device: str) -> float | None:
    """Bytes a second, if the driver of an open device gives its memory's clock and width."""
    if not device.startswith("cuda"):
        return None
    driver = ctypes.CDLL("libcuda.so.1")
    handle, clock, bits = (ctypes.c_int() for _ in range(3))
    driver.cuDeviceGet(ctypes.byref(handle), int(device.partition(":")[2] or 0))
    for answer, attribute in ((clock, _MEMORY_KILOHERTZ), (bits, _BUS_BITS)):
        driver.cuDeviceGetAttribute(ctypes.byref(answer), attribute, handle)
    return 2 * 1000 * clock.value * bits.value / 8 or None  # It transfers on both edges.


def arithmetic_of(precision: str, words: bool) -> str:
    """What the CPU's kernels multiply for these weights. `words` is the manifest's."""
    if precision.startswith("int"):
        return "int8"
    return "int16" if words else "fp32"


def arithmetic_peak(device: str, threads: int, arithmetic: str) -> float | None:
    """Operations a second, measured now. A multiply-add is two. None on a GPU."""
    if device != "cpu":
        return None
    library.start()  # which chooses the instruction set
    return 2 * _core.arithmetic_peak(threads, arithmetic)


def _copy_bandwidth(index: int) -> float:
    """A copy within the GPU moves each byte twice."""
    cupy = importlib.import_module("cupy")
    copies, size = 50, _BUFFER_BYTES // 4
    with cupy.cuda.Device(index) as gpu:
        source, target = (cupy.cuda.Memory(size) for _ in range(2))
        seconds = []
        for _ in range(3):
            start = perf_counter()
            for _ in range(copies):
                kind = cupy.cuda.runtime.memcpyDeviceToDevice
                cupy.cuda.runtime.memcpy(target.ptr, source.ptr, size, kind)
            gpu.synchronize()
            seconds.append(perf_counter() - start)
    return 2 * copies * size / min(seconds)
