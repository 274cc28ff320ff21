"""Run the GPU tests on whatever this machine offers. Arguments go to pytest.

Each device gets a process of its own, so that a driver's crash costs only its part.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).parent
_OPEN = """
import sys
from kvdecode import DeviceError
from kvdecode.runtime import open_device
try:
    open_device(sys.argv[1])
except DeviceError as error:
    print(error)
"""


@dataclass
class Outcome:
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    skips: set[str] = field(default_factory=set)


def tested(arguments: list[str], **variables: str) -> Outcome:
    outcome = Outcome()
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = [sys.executable, "-m", "pytest", "--quiet", f"--junitxml={report}", *arguments]
        status = subprocess.run(command, env=os.environ | variables).returncode
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            if (skip := case.find("skipped")) is not None:
                outcome.skips.add(skip.get("message") if case.get("classname") else skip.text)
            elif case.find("failure") is None and case.find("error") is None:
                outcome.passed += 1
            else:
                outcome.failures.append(case.get("name"))
    if status not in (0, 5) and not outcome.failures:  # 5 says that no test was chosen.
        outcome.failures.append(f"pytest ended with status {status}")
    return outcome


def on_device(name: str, arguments: list[str]) -> Outcome:
    opened = subprocess.run([sys.executable, "-c", _OPEN, name], capture_output=True, text=True)
    if opened.returncode:
        return Outcome(failures=[f"opening it gave status {opened.returncode}. {opened.stderr}"])
    obstacle = opened.stdout.strip()
    if not obstacle and not (find_spec("torch") and find_spec("transformers")):
        obstacle = "The tiny models and their references need torch and transformers."
    if obstacle:
        return Outcome(skips={obstacle})
    return tested([str(HERE), "-m", "device", *arguments], KVDECODE_TEST_DEVICE=name)


def conclude(outcomes: dict[str, Outcome]) -> str | None:
    """Print them, and return what is wrong."""
    for part, outcome in outcomes.items():
        print(f"{part}: {outcome.passed} passed")
        for failure in outcome.failures:
            print(f"  FAILED: {failure}")
        for reason in sorted(outcome.skips):
            print(f"  skipped: {reason}")
    if any(outcome.failures for outcome in outcomes.values()):
        return "Some tests failed."
    if not any(outcome.passed for outcome in outcomes.values()):
        return "Nothing ran on a device. docs/gpu.md shows how to set up a software one."
    return None


def main(arguments: list[str]) -> str | None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
    sampler = [str(HERE / "test_device_sampler.py"), "-m", "cupy"]
    outcomes = {"The sampler on CuPy": tested([*sampler, *arguments])}
    outcomes |= {name: on_device(name, arguments) for name in ("cuda", "webgpu")}
    print()
    return conclude(outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
