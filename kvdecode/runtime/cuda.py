"""Whether CUDA can be used here, why not, and the libraries that ORT's provider expects loaded.

ORT itself reports most of these faults with one vague message, so they are looked for first.
"""

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from kvdecode.errors import DeviceError
from kvdecode.platforms import IS_LINUX, system_text
from kvdecode.runtime.cuda_provider import Code, Provider
from kvdecode.runtime.library import find_library

DRIVER = "libcuda.so.1"
_PROVIDER = "libonnxruntime_providers_cuda.so"
_PCI_DEVICES = Path("/proc/bus/pci/devices")
_TOOLKIT = "/usr/local/cuda"
_LEAST_DRIVER = {12: 525, 13: 580}
"""The first NVIDIA driver series for each major version of CUDA that has an extra."""
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUresult
_CAPABILITY = (75, 76)  # CUdevice_attribute: major, minor


@dataclass(frozen=True)
class NvidiaGpu:
    name: str
    compute_capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    cuda_version: tuple[int, int]
    """The newest CUDA that it runs."""
    gpus: list[NvidiaGpu]
    """Those that this process may use, in the order of their indices."""


def has_gpu() -> bool:
    """Whether there is an NVIDIA GPU, working or not, that the user has not hidden."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA ignores the list from its first invalid entry on.
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        return False
    try:
        gpus = driver().gpus
        if gpus or visible is not None:
            return bool(gpus)
    except DeviceError:
        pass
    return re.search(r"^\w+\t10de", system_text(_PCI_DEVICES), re.MULTILINE) is not None


def prepare(index: int) -> tuple[NvidiaGpu, Path | str]:
    """Check that ORT can run on this GPU, and load NVIDIA's libraries for it.

    Returns the GPU and the CUDA runtime library, as `dlopen` takes it.
    """
    found = driver()
    gpu = _choose(found.gpus, index)
    provider = find_library().with_name(_PROVIDER)
    if not provider.is_file():
        raise DeviceError(f"The ONNX Runtime in {provider.parent} has no CUDA. {_reinstall(found)}")
    major = wheel_major(provider.parent)
    if major is None:
        raise DeviceError(
            f"The ONNX Runtime in {provider.parent} was last installed without CUDA, over one that "
            f"had it. {_reinstall(found)}"
        )
    if found.cuda_version[0] < major:
        series = f" to {_LEAST_DRIVER[major]} or newer" if major in _LEAST_DRIVER else ""
        older = found.cuda_version[0]
        other_way = f", or run: {_install(older)}" if older in _LEAST_DRIVER else "."
        raise DeviceError(
            f"This ONNX Runtime needs CUDA {major}, but NVIDIA's driver runs only up to CUDA "
            f"{older}.{found.cuda_version[1]}. Update the driver{series}{other_way}"
        )
    try:
        facts = Provider.read(provider)
    except (OSError, ValueError) as error:
        raise DeviceError(f"{provider} is damaged. {_reinstall(found)}") from error
    _check_code(facts.codes, gpu, major)
    return gpu, _preload(facts.libraries, major)


def prepare_alone() -> tuple[NvidiaGpu, Path | str]:
    """As `prepare(0)`, for work that does without ORT's provider."""
    found = driver()
    return _choose(found.gpus, 0), _preload([], min(found.cuda_version[0], max(_LEAST_DRIVER)))


def driver() -> Driver:
    """Ask NVIDIA's driver what it has. This takes no memory on any GPU."""
    if not IS_LINUX:
        raise DeviceError(
            "kvdecode uses CUDA on Linux only, which includes WSL. Use device='cpu' or 'webgpu'."
        )
    cure = "Install it, or in a container pass the GPU in (docker run --gpus all)."
    try:
        library = ctypes.CDLL(DRIVER)
    except OSError as error:
        raise DeviceError(f"NVIDIA's driver was not found ({error}). {cure}") from error

    def check(status: int) -> None:
        if status == _STUB_LIBRARY:
            raise DeviceError(f"libcuda.so.1 is the toolkit's stub, not NVIDIA's driver. {cure}")
        if status:
            text = ctypes.c_char_p()
            library.cuGetErrorString(status, ctypes.byref(text))
            raise DeviceError(
                f"NVIDIA's driver fails with error {status} ({os.fsdecode(text.value or b'?')}). "
                "See what nvidia-smi says. A driver that was just updated needs a reboot, and a "
                "process that was forked after using CUDA must be spawned instead."
            )

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        check(library[function](ctypes.byref(answer), *arguments))
        return answer.value

    gpus = []
    if (status := library.cuInit(0)) != _NO_DEVICE:
        check(status)
        for index in range(ask("cuDeviceGetCount")):
            device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
            check(library.cuDeviceGetName(name, len(name), device))
            major, minor = (ask("cuDeviceGetAttribute", part, device) for part in _CAPABILITY)
            gpus.append(NvidiaGpu(name.value.decode(errors="replace"), (major, minor)))
    version = ask("cuDriverGetVersion")
    return Driver((version // 1000, version % 1000 // 10), gpus)


def wheel_major(folder: Path) -> int | None:
    """The CUDA version of the ORT build in this folder, if it has CUDA. The file is never run."""
    facts = system_text(folder / "build_and_package_info.py")
    found = re.search(r"^cuda_version\s*=\s*['\"](\d+)", facts, re.MULTILINE)
    return int(found[1]) if found else None


def _choose(gpus: list[NvidiaGpu], index: int) -> NvidiaGpu:
    if 0 <= index < len(gpus):
        return gpus[index]
    names = ", ".join(f"cuda:{i} ({gpu.name})" for i, gpu in enumerate(gpus))
    message = f"There is no cuda:{index}. NVIDIA's driver lists {names or 'no GPU'}."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        raise DeviceError(f"{message} CUDA_VISIBLE_DEVICES is {visible!r}, and hides any others.")
    raise DeviceError(message if gpus else f"{message} See what nvidia-smi says.")


def _check_code(codes: set[Code], gpu: NvidiaGpu, major: int) -> None:
    """Or a session would start, and its first kernel fail. With no code found, nothing is known."""
    if not codes or any(code.runs_on(gpu.compute_capability) for code in codes):
        return
    wanted = "{}.{}".format(*gpu.compute_capability)
    known = dict.fromkeys("{}.{}".format(*code.capability) for code in sorted(codes))
    # CUDA 12's last release has code from 6.0 on, and PTX for all that comes after 9.0.
    other_serves = major != 12 and gpu.compute_capability >= (6, 0)
    cure = f"Run: {_install(12)}" if other_serves else "Use device='cpu'."
    raise DeviceError(
        f"This ONNX Runtime has no code for the {gpu.name}, of compute capability {wanted}, but "
        f"only for {', '.join(known)}. {cure}"
    )


def _preload(needed: list[str], major: int) -> Path | str:
    """The provider has no search path of its own, but it takes what is loaded under each name."""
    runtime = _load(f"libcudart.so.{major}", major)
    if runtime is None:
        for other in _LEAST_DRIVER.keys() - {major}:
            if _load(f"libcudart.so.{other}", other):
                raise DeviceError(
                    f"This ONNX Runtime needs CUDA {major}, but the libraries here are CUDA "
                    f"{other}'s. Run: {_install(major)} (or, to keep them: {_install(other)})"
                )
    names = [name for name in needed if name.startswith(("libcu", "libnv"))]
    missing = [name for name in names if not _load(name, major)]
    if runtime is None or missing:
        raise DeviceError(
            f"ONNX Runtime needs {', '.join(missing) or 'libcudart'} of CUDA {major}, which "
            f"neither NVIDIA's wheels nor the system provide. Run: {_install(major)}"
        )
    # ORT opens these by name if a graph calls for them, and so do cuDNN and CuPy for the first.
    for name in (f"libnvrtc.so.{major}", "libcudnn.so.9"):
        _load(name, major)
    return runtime


def _load(name: str, major: int) -> Path | str | None:
    """Load a library for good. A copy that is loaded already, as by torch, is never doubled."""
    if _open(name, os.RTLD_NOLOAD):
        return name
    wheels = [
        path
        for place in sys.path
        for path in sorted(Path(place).absolute().glob(f"nvidia/*/lib/{name}"))
        if _serves(path.parent.parent.name, major)
    ]
    if not wheels and _open(name):
        return name
    toolkits = [os.environ.get("CUDA_HOME"), f"{_TOOLKIT}-{major}", _TOOLKIT]
    for path in (*wheels, *(Path(toolkit, "lib64", name) for toolkit in toolkits if toolkit)):
        if path.is_file():
            try:
                ctypes.CDLL(str(path))
            except OSError as error:
                message = f"{path} cannot be loaded ({error}). Reinstall the package that holds it."
                raise DeviceError(message) from error
            return path
    return None


def _serves(component: str, major: int) -> bool:
    """CUDA 12's wheels have a folder each and later ones share one, but cuRAND's name is alike."""
    if component == "cudnn":
        return True
    return component == f"cu{major}" if major >= 13 else not re.fullmatch(r"cu\d+", component)


def _open(name: str, mode: int = ctypes.DEFAULT_MODE) -> bool:
    try:
        ctypes.CDLL(name, mode)
    except OSError:
        return False
    return True


def _install(major: int) -> str:
    return f"pip install 'kvdecode[cuda{major}]'"


def _reinstall(found: Driver) -> str:
    major = min(max(found.cuda_version[0], min(_LEAST_DRIVER)), max(_LEAST_DRIVER))
    return f"Run: pip uninstall -y onnxruntime onnxruntime-gpu && {_install(major)}"
