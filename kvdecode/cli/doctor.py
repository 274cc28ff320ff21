"""`kvdecode doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from typer import Exit

from kvdecode.cli.printing import AsJson, show_json, show_lines, size

if TYPE_CHECKING:
    from kvdecode.runtime.diagnostics import DeviceReport, Report


def doctor(as_json: AsJson = False) -> None:
    """Check ONNX Runtime, the CPU and the devices."""
    from kvdecode.runtime.diagnostics import examine

    report = examine()
    if as_json:
        show_json(asdict(report))
    else:
        show_lines(_lines(report))
    if report.problems:
        raise Exit(1)


def _lines(report: "Report") -> dict[str, list[str]]:
    ort, cpu = report.onnxruntime, report.cpu
    build = f", built for CUDA {ort.cuda_major}" if ort.cuda_major else ""
    commands = dict.fromkeys(c for problem in report.problems for c in problem.commands)
    return {
        "Python": [f"{report.python} on {report.platform}"],
        "ONNX Runtime": [(ort.version or "unusable") + build, ort.library or "no library"],
        "Packages": [f"{name} {version}" for name, version in ort.packages.items()],
        "CPU": [cpu.name, f"features: {' '.join(cpu.features) or 'unknown'}"],
        "Kernels": [f"{cpu.kernels} (this CPU can run: {', '.join(cpu.available_kernels)})"],
        "Threads": [str(cpu.threads)],
        "Memory": [size(cpu.memory_bytes)],
        "Devices": [line for device in report.devices for line in _device(device)],
        "Problems": [problem.cause for problem in report.problems] or ["none"],
        "To fix": list(commands),
    }


def _device(device: "DeviceReport") -> list[str]:
    gpu = f" ({device.name}, driver {device.driver})" if device.name and device.driver else ""
    state = "usable" if device.usable else "not usable"
    return [f"{device.device}{gpu}: {state}", *(f"  {reason}" for reason in device.reasons)]
