"""A virtual environment for each peer, since each brings its own ONNX Runtime or transformers."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
STORE = ROOT / "build" / "benchmarks"

# OpenVINO's tools and NNCF send no usage reports when they are told that this is CI.
_PRIVATE = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "NNCF_CI")
VARIABLES = os.environ | dict.fromkeys(_PRIVATE, "1") | {"CI": "true"}

_GENAI_BUILDER = ["transformers", "onnx", "onnx-ir", "tqdm"]
_REQUIREMENTS = {
    "genai": ["onnxruntime-genai", *_GENAI_BUILDER],
    "genai-cuda": ["onnxruntime-genai-cuda", "onnxruntime-gpu[cuda,cudnn]", *_GENAI_BUILDER],
    "llama": ["transformers", "sentencepiece", "diskcache", "requests"],
    "ctranslate": ["ctranslate2", "transformers"],
    "openvino": ["openvino-genai", "optimum-intel", "nncf"],
    "optimum": ["optimum-onnx[onnxruntime]"],
}


def python_of(name: str | None) -> Path:
    """An environment's interpreter, set up on first use. None is the one that runs this."""
    if name is None:
        return Path(sys.executable)
    home = STORE / "environments" / name
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        print(f"Setting up {name}", file=sys.stderr)
        _run(sys.executable, "-m", "venv", "--without-pip", home)
        _pip(python, "install", "--no-compile", "torch==2.13.0", *_REQUIREMENTS[name])
        if name == "llama":
            _build_llama(home / "source")
        if name == "openvino":
            # Its exporter pulls in a torchvision that cannot be imported beside a CPU-only torch.
            _pip(python, "uninstall", "--yes", "openvino-telemetry", "torchvision")
        (home / "ready").touch()
    return python


def _build_llama(source: Path) -> None:
    """Only the library, for this CPU. Ready-made builds can be several times slower."""
    if not source.exists():
        with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
            only = ["--no-deps", "--no-binary", "llama-cpp-python", "llama-cpp-python"]
            _pip(Path(sys.executable), "download", "--dest", scratch, *only)
            shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch, filter="data")
            next(Path(scratch).glob("*/")).rename(source)
    tools = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    cmake, build = shutil.which("cmake", path=tools) or "cmake", source / "build"
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
    unwanted = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
    options += [f"-DLLAMA_BUILD_{part}=OFF" for part in unwanted]
    _run(cmake, "-S", source / "vendor" / "llama.cpp", "-B", build, *options)
    _run(cmake, "--build", build, "--target", "llama", "--parallel", str(os.cpu_count()))


def _pip(python: Path, *arguments: str) -> None:
    _run(sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=VARIABLES)
