"""What this machine offers, and what is wrong with it. None of it needs a working ORT."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass, replace

from kvdecode import _core, platforms
from kvdecode.errors import DeviceError
from kvdecode.runtime import cuda, library, machine

_FEATURES = re.compile(r"avx.*|fma|f16c|amx_.*|asimd(dp|hp)?|i8mm|bf16|sve2?")
_TIMEOUT = 60
_TRY = """
import sys
sys.path[:] = sys.argv[2:]
from pathlib import Path
from kvdecode import KVDecodeError, _core, runtime
try:
    print({call})
except KVDecodeError as error:
    sys.exit(str(error))
"""


@dataclass(frozen=True)
class Problem:
    cause: str
    commands: list[str]
    """Shell commands that fix it, in order."""


@dataclass(frozen=True)
class Runtime:
    library: str | None
    version: str | None
    """None if the library cannot be loaded."""
    packages: dict[str, str]
    """The version of each installed package that writes the `onnxruntime` folder."""
    cuda_major: int | None
    """The CUDA version that this build needs, if it has CUDA and says so."""


@dataclass(frozen=True)
class Cpu:
    name: str
    features: list[str]
    kernels: str
    available_kernels: list[str]
    threads: int
    memory_bytes: int


@dataclass(frozen=True)
class DeviceReport:
    device: str
    name: str | None
    driver: str | None
    usable: bool
    reasons: list[str]
    """Why it is not usable."""


@dataclass(frozen=True)
class Report:
    python: str
    platform: str
    onnxruntime: Runtime
    cpu: Cpu
    devices: list[DeviceReport]
    problems: list[Problem]


def examine() -> Report:
    problems: list[Problem] = []
    runtime = _runtime(problems)
    cpu = _cpu(problems)
    reasons = [] if runtime.version else ["ONNX Runtime cannot be loaded"]
    gpus = [*_cuda_devices(reasons), DeviceReport("webgpu", None, None, not reasons, reasons)]
    devices = [DeviceReport("cpu", cpu.name, None, not reasons, reasons), *map(_opened, gpus)]
    return Report(platform.python_version(), platform.platform(), runtime, cpu, devices, problems)


def _runtime(problems: list[Problem]) -> Runtime:
    packages = _packages()
    cure = _reinstall(packages)
    if len(packages) > 1:
        cause = f"{' and '.join(packages)} install the same files, and overwrite each other."
        problems.append(Problem(cause, cure))
    try:
        path = library.find_library()
    except DeviceError:
        problems.append(Problem("ONNX Runtime's library was not found.", cure))
        return Runtime(None, None, packages, None)

    version, failure = _try("_core.load_ort(Path(sys.argv[1]))", str(path))
    if failure:
        problems.append(Problem(f"{path} cannot be used: {failure}", cure))
    return Runtime(str(path), version or None, packages, cuda.wheel_major(path.parent))


def _packages() -> dict[str, str]:
    """Those in the first place on the path that has any. The others are hidden, and harmless."""
    for place in sys.path:
        found = {
            package.name: package.version
            for package in importlib.metadata.distributions(path=[place])
            if re.search("^onnxruntime/capi/", package.read_text("RECORD") or "", re.MULTILINE)
        }
        if found:
            return dict(sorted(found.items()))
    return {}


def _reinstall(packages: dict[str, str]) -> list[str]:
    """Removing one package takes the others' files with it, so all must go."""
    pip = [sys.executable, "-m", "pip"]
    gpu_wheel = platforms.IS_LINUX and platform.machine() == "x86_64"
    keep = "onnxruntime-gpu" if gpu_wheel else "onnxruntime"
    commands = [[*pip, "uninstall", "-y", *packages]] if packages else []
    return [platforms.shell_command(c) for c in (*commands, [*pip, "install", f"{keep}>=1.24.4"])]


def _cpu(problems: list[Problem]) -> Cpu:
    if name := os.environ.get("KVDECODE_ISA"):
        try:
            _core.choose_instruction_set(name)
        except DeviceError as error:
            problems.append(Problem(str(error), [platforms.unset_command("KVDECODE_ISA")]))
    name, flags = platforms.describe_cpu()
    return Cpu(
        name=name,
        features=sorted(filter(_FEATURES.fullmatch, flags)),
        kernels=_core.instruction_set(),
        available_kernels=_core.instruction_sets(),
        threads=machine.usable_cores(),
        memory_bytes=machine.usable_memory(),
    )


def _cuda_devices(common: list[str]) -> list[DeviceReport]:
    """Each GPU as loading a model would find it. The `common` reasons rule out any device."""
    try:
        found = cuda.driver()
    except DeviceError as error:
        return [DeviceReport("cuda", None, None, False, [*common, str(error)])]

    def judge(index: int, device: str, name: str | None) -> DeviceReport:
        reasons = common.copy()
        try:
            cuda.prepare(index)
        except DeviceError as error:
            reasons.append(str(error))
        driver = "for CUDA {}.{}".format(*found.cuda_version)
        return DeviceReport(device, name, driver, not reasons, reasons)

    gpus = [judge(index, f"cuda:{index}", gpu.name) for index, gpu in enumerate(found.gpus)]
    return gpus or [judge(0, "cuda", None)]


def _opened(device: DeviceReport) -> DeviceReport:
    """A GPU that nothing has ruled out is usable only if a session really starts on it."""
    if device.usable and (failure := _try("runtime.open_device(sys.argv[1])", device.device)[1]):
        return replace(device, usable=False, reasons=[failure])
    return device


def _try(call: str, argument: str) -> tuple[str, str | None]:
    """In another process, because a damaged library or driver can kill the one that loads it.

    Returns what the call gave and None, or nothing and the reason that it failed.
    """
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ, "PYTHONIOENCODING": "utf-8"}
    environment.pop("KVDECODE_ISA", None)  # a bad one is reported on its own
    command = [sys.executable, "-c", _TRY.format(call=call), argument, *sys.path]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=_TIMEOUT,
        )
    except OSError as error:
        return "", f"{command[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return "", f"no answer in {_TIMEOUT} s"
    if done.returncode == 0:
        return done.stdout.strip(), None
    if done.returncode < 0:
        return "", f"it crashed with signal {-done.returncode}"
    said = (done.stderr.strip() or done.stdout.strip()).splitlines()
    return "", said[-1] if said else f"exit status {done.returncode}"
