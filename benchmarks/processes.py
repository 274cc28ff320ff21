"""The engines, and running each in a process of its own."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.environments import ROOT, STORE, VARIABLES, python_of
from kvdecode.files import locate
from kvdecode.files.atomic import atomic_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = ("auto", "int8", "int4")


@dataclass(frozen=True)
class Peer:
    label: str
    precisions: tuple[str, ...] = PRECISIONS
    """At `auto` it runs its fastest form that is not quantised."""
    requantises: bool = False
    """Its quantised models are made from its `auto` one, and not from the checkpoint."""


PEERS = {
    "genai": Peer("onnxruntime-genai"),
    "llama": Peer("llama.cpp", requantises=True),
    "openvino": Peer("OpenVINO GenAI", requantises=True),
    "ctranslate": Peer("CTranslate2", ("auto", "int8")),
    "optimum": Peer("plain ORT loop", ("auto",)),
}


class Worker:
    """It is stopped between jobs, so that its spinning threads cannot slow the next engine."""

    version: str

    def __init__(self, module: str, device: str = "cpu") -> None:
        environment = module if device == "cpu" else f"{module}-{device}"
        python = python_of(None if module == "ours" else environment)
        STORE.mkdir(parents=True, exist_ok=True)
        self._log = STORE / f"{module}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.worker", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=ROOT,
                env=VARIABLES,
            )

    def call(self, job: str, **arguments: Any) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([job, arguments], default=str), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"The job {job} failed. {self._log}:\n{self._log.read_text()[-2000:]}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._process.kill()
        self._process.wait()


def slug(model: str | Path) -> str:
    return "-".join(Path(model).parts[-2:]).strip("/")


def located(model: str) -> str:
    """A name that means the same to a worker, which has another working folder."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def _folder(peer: str, model: str, precision: str, device: str) -> Path:
    return STORE / "-".join([peer, slug(model), precision, *[device] * (device != "cpu")])


def discard(peer: str, model: str, precision: str, device: str) -> None:
    shutil.rmtree(_folder(peer, model, precision, device), ignore_errors=True)


def converted(peer: str, model: str, precision: str, device: str = "cpu") -> Path:
    """The folder of a model in a peer's format, made on first use."""
    on_gpu = {} if device == "cpu" else {"device": device}
    folder = _folder(peer, model, precision, device)
    if not folder.exists():
        if PEERS[peer].requantises and precision != "auto":
            source = converted(peer, model, "auto")
        else:
            source = locate(model).checkpoint()
        with Worker(peer, device) as worker, atomic_folder(folder) as draft:
            print(f"Converting {folder.name}", file=sys.stderr)
            worker.call("convert", source=source, precision=precision, folder=draft, **on_gpu)
    return folder


def start(
    engine: str, model: str, precision: str, threads: int, device: str = "cpu", **settings: Any
) -> Worker:
    """A worker with the model loaded. `engine` is "ours" or a peer."""
    if engine == "ours":
        settings |= {"model": located(model), "precision": precision, "device": device}
    else:
        settings |= {"folder": converted(engine, model, precision, device)}
    worker = Worker(engine, device)
    worker.version = worker.call("load", threads=threads, **settings)
    return worker
