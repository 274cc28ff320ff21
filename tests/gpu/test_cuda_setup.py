"""The checks before CUDA is used, on machines made of small stand-ins for NVIDIA's libraries."""

import functools
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from kvdecode.runtime import cuda, library
from kvdecode.runtime.cuda_provider import Code, Provider

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is used on Linux only")

DRIVER = """
#include <cstdio>
#include <cstdlib>
static int setting(const char* name) { return atoi(getenv(name)); }
extern "C" {
int cuInit(unsigned) { return setting("FAKE_STATUS"); }
int cuGetErrorString(int, const char** text) { *text = "a mismatch"; return 0; }
int cuDriverGetVersion(int* version) { *version = setting("FAKE_VERSION"); return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return cuInit(0); }
int cuDeviceGet(int* device, int index) { *device = 10 + index; return 0; }
int cuDeviceGetName(char* name, int size, int d) { return !snprintf(name, size, "Card %d", d); }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int first = setting("FAKE_CAPABILITY");
  *value = attribute == 75 ? (device == 10 ? first / 10 : 6) : (device == 10 ? first % 10 : 1);
  return attribute != 75 && attribute != 76;
}
}
"""
ASK = """
import ctypes, json, os, pathlib, sys
from kvdecode import DeviceError
from kvdecode.runtime import cuda, diagnostics
root = pathlib.Path(sys.argv[1])
sys.path[:] = [str(root / "site"), *(place for place in sys.path if "-packages" not in place)]
cuda._PCI_DEVICES, cuda._TOOLKIT = root / "pci", str(root / "cuda")

class Confined(ctypes.CDLL):  # the real system's libraries stay out of sight
    def __init__(self, name, mode=0):
        if not (mode & os.RTLD_NOLOAD or (root / "system" / name).exists()):
            raise OSError(f"{name}: no such file")
        super().__init__(name, mode)

ctypes.CDLL = Confined
for path in sys.argv[3:]:
    ctypes.CDLL(path)
answer = {"has_gpu": cuda.has_gpu()}
try:
    gpu, answer["runtime"] = cuda.prepare(int(sys.argv[2]))
    answer |= vars(gpu)
except DeviceError as error:
    answer["error"] = str(error)
else:
    ctypes.CDLL(root / "site/onnxruntime/capi/libonnxruntime_providers_cuda.so")
maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
answer["loaded"] = sorted({line.split(f"{root}/")[1] for line in maps if f"{root}/" in line})
answer["doctor"] = [vars(device) for device in diagnostics._cuda_devices([])]
print(json.dumps(answer, default=str))
"""
LINKED = {
    13: {
        "libcublasLt.so.13": "cu13",
        "libcublas.so.13": "cu13",
        "libcurand.so.10": "cu13",
        "libcudart.so.13": "cu13",
    },
    12: {
        "libcublasLt.so.12": "cublas",
        "libcublas.so.12": "cublas",
        "libcurand.so.10": "curand",
        "libcufft.so.11": "cufft",
        "libcudart.so.12": "cuda_runtime",
        "libcudnn.so.9": "cudnn",
    },
}
TARGETS = {12: "60 70 75 80 86 90a ptx90", 13: "75 80 86 89 90a 120a"}  # as in 1.26 and 1.32
PROVIDER = "libonnxruntime_providers_cuda.so"
NVIDIA_ON_PCI = "0000\t80861237\t0\n0100\t10de2684\t10\n"


def with_fat_binary(targets):
    """C++ that adds one, whose entries hold no code."""
    entries = b"".join(
        struct.pack(
            "<H2xIQ12xI8xQ16x",
            *(1 if "ptx" in target else 2, 64, 0, int(target.strip("aptx"))),
            target.endswith("a") << 20,
        )
        for target in targets.split()
    )
    data = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
    return f'[[gnu::section(".nv_fatbin")]] unsigned char code[] = {{{str([*data])[1:-1]}}};'


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @functools.cache
    def build(name, *needs):
        path = tmp_path_factory.mktemp("library") / name
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", f"-Wl,-soname,{name}"]
        command += ["-o", path, "-Wl,--no-as-needed", *map(build, needs), "-x", "c++", "-"]
        source = DRIVER if name == "libcuda.so.1" else ""
        if name == PROVIDER:
            source = with_fat_binary(TARGETS[13 if "libcudart.so.13" in needs else 12])
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build


class Machine:
    """Files under one folder, and a fresh process to look at them: no library can be unloaded."""

    def __init__(self, root, compiled):
        self.root, self.compiled = root, compiled
        self.capi = root / "site/onnxruntime/capi"
        self.put("system", "libcuda.so.1")

    def put(self, folder, name, *needs):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(self.compiled(name, *needs), self.root / folder))

    def ort(self, major):
        self.put(self.capi, PROVIDER, *LINKED[major])
        (self.capi / "libonnxruntime.so.1").touch()
        trap = "raise SystemExit('this file was run')\n"
        (self.capi.parent / "__init__.py").write_text(trap)
        (self.capi / "build_and_package_info.py").write_text(f"{trap}cuda_version = '{major}.8'\n")
        return self

    def libraries(self, major, folder="site/nvidia/{}/lib"):
        for name, component in LINKED[major].items():
            self.put(folder.format(component), name)
        return self

    def ask(self, index=0, loaded=(), **settings):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")}
        environment |= {"LD_LIBRARY_PATH": str(self.root / "system"), "FAKE_STATUS": "0"}
        environment |= {"FAKE_VERSION": "13010", "FAKE_CAPABILITY": "89", **settings}
        command = [sys.executable, "-c", ASK, self.root, str(index), *loaded]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def machine(tmp_path, compiled):
    return Machine(tmp_path, compiled)


@pytest.mark.parametrize("major", [12, 13])
def test_the_wheels_of_the_right_version_come_first(machine, major):
    answer = machine.ort(major).libraries(12).libraries(13).libraries(major, "system").ask()
    wheels = {name: f"site/nvidia/{part}/lib/{name}" for name, part in LINKED[major].items()}
    assert answer["runtime"] == str(machine.root / wheels[f"libcudart.so.{major}"])
    assert {path for path in answer["loaded"] if Path(path).name in wheels} == {*wheels.values()}
    assert answer["name"] == "Card 10"
    assert answer["compute_capability"] == [8, 9]
    assert answer["has_gpu"]


def test_the_system_libraries_serve_without_wheels(machine):
    answer = machine.ort(12).libraries(12, "system").ask(1)
    assert (answer["runtime"], answer["name"]) == ("libcudart.so.12", "Card 11")


def test_a_toolkit_off_the_library_path_serves(machine):
    home = machine.root / "toolkit"
    answer = machine.ort(13).libraries(13, "toolkit/lib64").ask(CUDA_HOME=str(home))
    assert answer["runtime"] == str(home / "lib64/libcudart.so.13")


def test_a_loaded_library_is_not_doubled_and_optional_ones_are_loaded(machine):
    theirs = machine.put("torch", "libcudart.so.13")
    machine.put("site/nvidia/cu13/lib", "libnvrtc.so.13")
    answer = machine.ort(13).libraries(13).ask(loaded=[theirs])
    assert [path for path in answer["loaded"] if "cudart" in path] == ["torch/libcudart.so.13"]
    assert "site/nvidia/cu13/lib/libnvrtc.so.13" in answer["loaded"]


@pytest.mark.parametrize("card", [False, True])
def test_no_driver(machine, card):
    (machine.root / "system/libcuda.so.1").unlink()
    (machine.root / "pci").write_text(NVIDIA_ON_PCI if card else "10de\t808610de\t0\n")
    answer = machine.ort(13).ask()
    assert re.search("driver was not found.*--gpus all", answer["error"])
    assert answer["has_gpu"] == card
    assert [(d["device"], d["reasons"]) for d in answer["doctor"]] == [("cuda", [answer["error"]])]


def test_the_doctor_judges_each_gpu(machine):
    new, old = machine.ort(13).libraries(13).ask()["doctor"]
    assert [*new.values()] == ["cuda:0", "Card 10", "for CUDA 13.1", True, []]
    assert (old["device"], old["usable"]) == ("cuda:1", False)
    assert "no code for the Card 11" in old["reasons"][0]


@pytest.mark.parametrize(
    ("index", "settings", "has_gpu", "message"),
    [
        (2, {}, True, r"no cuda:2\..*cuda:0 \(Card 10\), cuda:1 \(Card 11\)"),
        (-1, {}, True, "no cuda:-1"),
        (0, {"FAKE_STATUS": "100"}, True, "lists no GPU.*nvidia-smi"),
        (0, {"FAKE_STATUS": "100", "CUDA_VISIBLE_DEVICES": "7"}, False, "DEVICES is '7'"),
        (0, {"FAKE_STATUS": "34"}, True, "stub"),
        (0, {"FAKE_STATUS": "803"}, True, r"803 \(a mismatch\).*reboot"),
        (0, {"FAKE_VERSION": "12040"}, True, r"CUDA 13.*CUDA 12\.4.*580.*kvdecode\[cuda12\]"),
        (0, {"FAKE_VERSION": "11080"}, True, r"CUDA 11\.8.*580 or newer\.$"),
        (1, {}, True, r"no code for the Card 11.* 6\.1, .*kvdecode\[cuda12\]"),
        (
            0,
            {"FAKE_CAPABILITY": "100"},
            True,
            r"10\.0, but only for 7\.5, .* 9\.0, 12\.0\. .*cuda12",
        ),
        (0, {"FAKE_CAPABILITY": "121"}, True, r"no code for the Card 10.* 12\.1, "),
        (0, {"FAKE_CAPABILITY": "52"}, True, r"no code.* 5\.2, .*Use device='cpu'\.$"),
    ],
)
def test_a_driver_that_cannot_serve(machine, index, settings, has_gpu, message):
    (machine.root / "pci").write_text(NVIDIA_ON_PCI)
    answer = machine.ort(13).libraries(13).ask(index, **settings)
    assert re.search(message, answer["error"])
    assert answer["has_gpu"] == has_gpu


@pytest.mark.parametrize(("major", "capability"), [(13, "87"), (13, "120"), (12, "100")])
def test_code_for_an_earlier_gpu_may_serve(machine, major, capability):
    assert "error" not in machine.ort(major).libraries(major).ask(FAKE_CAPABILITY=capability)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("", False), ("-1", False), ("none,0", False), ("0,-1", True), ("GPU-1f", True)],
)
def test_hidden_devices(monkeypatch, visible, expected):
    monkeypatch.setattr(
        cuda, "driver", lambda: cuda.Driver((13, 0), [cuda.NvidiaGpu("Card", (9, 0))])
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cuda.has_gpu() == expected


@pytest.mark.parametrize(("wanted", "present", "where"), [(13, 12, ()), (12, 13, ("system",))])
def test_libraries_of_another_version(machine, wanted, present, where):
    error = machine.ort(wanted).libraries(present, *where).ask()["error"]
    assert re.search(rf"needs CUDA {wanted}.*CUDA {present}'s.*kvdecode\[cuda{wanted}\]", error)


def test_every_missing_library_is_named(machine):
    machine.ort(12).libraries(12)
    for component in ("cufft", "cudnn"):
        shutil.rmtree(machine.root / "site/nvidia" / component)
    error = machine.ask()["error"]
    assert re.search(r"needs libcufft.so.11, libcudnn.so.9 of.*kvdecode\[cuda12\]", error)


def test_a_damaged_library_is_named(machine):
    path = machine.ort(13).libraries(13).root / "site/nvidia/cu13/lib/libcublas.so.13"
    path.write_text("not a library")
    assert f"{path} cannot be loaded" in machine.ask()["error"]


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        (PROVIDER, None, "has no CUDA"),
        ("build_and_package_info.py", 0, "last installed without CUDA"),
        (PROVIDER, 0, "is damaged"),
        (PROVIDER, 2000, "is damaged"),
    ],
)
def test_an_ort_without_a_working_provider(machine, name, kept, message):
    path = machine.ort(13).libraries(13).capi / name
    if kept is None:
        path.unlink()
    else:
        os.truncate(path, kept)
    error = machine.ask(FAKE_VERSION="13000")["error"]
    assert re.search(rf"{message}.*pip uninstall.*kvdecode\[cuda13\]", error)


def test_the_real_provider_is_read_as_readelf_reads_it():
    provider = library.find_library().with_name(PROVIDER)
    if not (provider.exists() and shutil.which("readelf")):
        pytest.skip("needs onnxruntime-gpu and readelf")
    listing = subprocess.check_output(["readelf", "--dynamic", provider], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", listing)
    facts = Provider.read(provider)
    assert facts.libraries == needed
    assert {Code((8, 0), False, False), Code((9, 0), False, True)} <= facts.codes
    assert f"libcudart.so.{cuda.wheel_major(provider.parent)}" in needed
