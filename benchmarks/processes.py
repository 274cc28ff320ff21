"""Starting each engine in its own process, and each peer in its own environment."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
STORE = ROOT / "build" / "benchmarks"

QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

# A peer brings its own ONNX Runtime or transformers, which would overwrite ours.
REQUIREMENTS = {
    "genai": ["onnxruntime-genai", "torch==2.13.0", "transformers", "onnx", "onnx-ir", "tqdm"],
}


def python_of(module: str) -> Path:
    """The interpreter for an engine's module. A peer's is set up on first use."""
    if module not in REQUIREMENTS:
        return Path(sys.executable)
    home = STORE / "environments" / module
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS[module]], check=True)
        (home / "ready").touch()
    return python


class Worker:
    """It is stopped between jobs, so that its spinning threads cannot slow the next engine."""

    def __init__(self, module: str, **settings: Any) -> None:
        STORE.mkdir(parents=True, exist_ok=True)
        self._log = STORE / f"{module}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python_of(module), "-m", "benchmarks.worker", module, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=ROOT,
                env=os.environ | QUIET,
            )
        self._reply()

    def call(self, job: str, **arguments: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([job, arguments]), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"An engine failed:\n{self._log.read_text()[-2000:]}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)
