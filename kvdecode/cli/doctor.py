"""`kvdecode doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from kvdecode.cli.options import ModelOptions
from kvdecode.cli.printing import AsJson, show_json, show_lines, size
from kvdecode.errors import RequestError

if TYPE_CHECKING:
    from kvdecode.runtime.diagnostics import DeviceReport, Report


def doctor(
    *,
    check: Annotated[
        str | None,
        Option(metavar="MODEL", help="Also run this model, and compare it with a reference."),
    ] = None,
    as_json: AsJson = False,
    options: ModelOptions,
) -> None:
    """Check ONNX Runtime, the CPU and the devices."""
    from kvdecode.runtime.diagnostics import examine

    if check is None and options != ModelOptions():
        raise RequestError("The options for a model need one. Add --check MODEL.")
    report = examine()
    facts, lines, passed = asdict(report), _lines(report), not report.problems
    if check is not None:
        from kvdecode.cli import model_check

        facts["check"] = found = model_check.run(check, options)
        lines |= model_check.lines(found)
        facts, lines = (model_check.without_private(each, check) for each in (facts, lines))
        passed &= found["passed"]
    if as_json:
        show_json(facts)
    else:
        show_lines(lines)
    if not passed:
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
