"""macOS cannot be run here, so its side of kvdecode.platforms runs against a made-up one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CLONE = Path(__file__).parents[2]
MAC = """
import ctypes, os, pathlib, sys, types
import numpy, onnx, tokenizers, typer, filelock, rich.progress
from kvdecode import platforms

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])
    assert event != "ctypes.dlopen" or ".so" not in str(arguments[0]), arguments

def sysctlbyname(name, value, size, _new, _new_size):
    found = FACTS.get(name.decode())
    if found is None:
        return -1
    found = found.to_bytes(4, "little") if isinstance(found, int) else found.encode() + b"\\0"
    value[: len(found)], size._obj.value = found, len(found)
    return 0

FACTS = {"machdep.cpu.brand_string": "Apple M", "hw.physicalcpu": 12, "kern.maxfilesperproc": 2000}
for level, (name, cores) in enumerate(eval(sys.argv[2])):
    FACTS |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": cores}
    FACTS["hw.nperflevels"] = level + 1
libc = types.SimpleNamespace(sysctlbyname=sysctlbyname, renamex_np=lambda *_: -1)
platforms.ctypes = types.SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: libc})
platforms.sys = types.SimpleNamespace(platform="darwin", byteorder="little")
platforms.IS_LINUX = False
del os.sched_getaffinity
sys.addaudithook(refuse)

from kvdecode import LLM
from kvdecode.files import locate
from kvdecode.runtime.diagnostics import examine
from kvdecode.weights import build

for _ in range(2):
    build(locate(sys.argv[1]), pathlib.Path("built"), "int8")
with LLM("built") as llm:
    assert len(llm.generate([3, 4], max_tokens=5, ignore_eos=True).token_ids) == 5
    report = examine()
    assert (report.cpu.name, report.problems) == ("Apple M", [])
    assert "Linux only" in report.devices[1].reasons[0]
    assert platforms.allow_open_files(9000) == 2000
    print(llm.stats().threads)
"""


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 8), ("Efficiency", 4)], 8),
        ([("Super", 4), ("Performance", 6)], 10),
        ([], 12),
    ],
)
def test_a_mac_needs_no_proc_and_leaves_out_its_efficiency_cores(llama, tmp_path, levels, threads):
    command = [sys.executable, "-c", MAC, llama[0], repr(levels)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"{threads}\n"


def test_one_file_on_each_side_asks_which_system_this_is():
    asks = re.compile(r"sys\.platform|os\.name|platform\.system|\b(_WIN32|__APPLE__|__linux__)\b")
    sources = [*CLONE.glob("kvdecode/**/*.py"), *CLONE.glob("csrc/**/*.*")]
    found = {p.relative_to(CLONE).as_posix() for p in sources if asks.search(p.read_text("utf-8"))}
    assert found == {"kvdecode/platforms.py", "csrc/base/platform.cpp"}
