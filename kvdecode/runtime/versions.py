"""The hardware and software that decide what a device computes."""

import ctypes
import platform
import struct
from importlib.metadata import distributions
from pathlib import Path

from kvdecode.platforms import IS_LINUX, system_text
from kvdecode.runtime import cuda, library
from kvdecode.runtime.device import Device

_NVIDIA_MODULE = Path("/sys/module/nvidia/version")
_MOST_ADAPTERS = 16


def versions(device: Device) -> dict[str, str]:
    found = {"kvdecode": _installed("kvdecode"), "onnxruntime": library.start()}
    if device.is_cuda:
        driver = cuda.driver()
        major, minor = driver.cuda_version
        found["provider"] = f"CUDA {cuda.wheel_major(library.find_library().parent)}"
        found["gpu"] = driver.gpus[int(device.name.partition(":")[2])].name
        found["driver"] = f"{system_text(_NVIDIA_MODULE) or 'unknown'}, for CUDA {major}.{minor}"
    elif device.gpu is not None:
        adapters = _vulkan_adapters() or {"unknown": platform.platform()}
        found["provider"] = f"WebGPU {_installed('onnxruntime-ep-webgpu')}"
        found["gpu"], found["driver"] = ", ".join(adapters), ", ".join(adapters.values())
    return found


def _installed(package: str) -> str:
    return next((each.version for each in distributions(name=package)), "unknown")


def _vulkan_adapters() -> dict[str, str]:
    """Each one's name and driver, since WebGPU's provider does not say which it took."""
    if not IS_LINUX:
        return {}
    vulkan, instance = ctypes.CDLL("libvulkan.so.1"), ctypes.c_void_p()
    request = (ctypes.c_int32 * 16)(1)  # a VkInstanceCreateInfo that has only its type
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return {}
    count, handles = ctypes.c_uint32(_MOST_ADAPTERS), (ctypes.c_void_p * _MOST_ADAPTERS)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    adapters = {}
    for handle in filter(None, handles):
        properties = ctypes.create_string_buffer(1024)  # VkPhysicalDeviceProperties
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        driver, name = struct.unpack_from("4xI12x256s", properties.raw)
        adapters[name.partition(b"\0")[0].decode(errors="replace")] = f"Vulkan {driver:#x}"
    vulkan.vkDestroyInstance(instance, None)
    return dict(sorted(adapters.items()))
