"""Check a plain install, with its own Python. An argument is the ORT version to expect."""

import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import kvdecode
from kvdecode.runtime.cuda_kernels import sources
from kvdecode.runtime.library import start

CLONE = Path(__file__).resolve().parents[1]
ASK = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]
OPTIONS = ["--chat", "--precision", "int8", "--max-tokens", "16"]

installed = Path(kvdecode.__file__).parent
assert installed.is_relative_to(sys.prefix), f"kvdecode came from {installed}"
for name in ("torch", "transformers"):
    assert importlib.util.find_spec(name) is None, f"{name} was installed"

source = CLONE / "kvdecode"
for path in [source / "py.typed", *source.rglob("*.pyi"), *source.rglob("*.py")]:
    assert (installed / path.relative_to(source)).exists(), f"{path} is not shipped"

assert "cuda/kernels.cu" in sources(), "the CUDA kernels are not shipped"

version = start()
print(f"Python {sys.version.split()[0]}, ONNX Runtime {version}", flush=True)
assert sys.argv[1:] in ([], [version]), f"expected {sys.argv[1]}"

# Inside the clone, `python -m` takes the sources there, which have no compiled modules.
with tempfile.TemporaryDirectory() as outside:
    example = re.findall(
        r"```python\n(.*?)```", (CLONE / "README.md").read_text("utf-8"), re.DOTALL
    )[0]
    story = subprocess.check_output([sys.executable, "-c", example], cwd=outside, text=True)
    assert len(story.split()) > 4, f"the README's example printed {story!r}"
    for command, folder in (
        ([shutil.which("kvdecode", path=sysconfig.get_path("scripts"))], outside),
        ([sys.executable, "-m", "kvdecode"], CLONE),
    ):
        answer = subprocess.check_output([*command, *ASK, *OPTIONS], cwd=folder, text=True)
        assert "Paris" in answer, f"in {folder}, the answer was {answer!r}"
