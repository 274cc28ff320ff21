"""What int4 costs in accuracy, beside onnxruntime-genai's default: `python -m benchmarks.int4`.

It fails unless plain int4 is no worse than that peer's, and calibrated int4 has at most half of
its divergence at no more than 5.5 bits a weight.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.environments import ROOT, STORE
from benchmarks.processes import MODEL, converted, slug
from kvdecode import LLM
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.graphs.manifest import Manifest
from kvdecode.runtime.machine import usable_cores
from kvdecode.weights.built_folder import WEIGHTS_FILE

PROSE = ROOT / "tests" / "llm" / "prose.txt"
WINDOW = 512


def log_probabilities(llm: LLM, ids: list[int]) -> np.ndarray:
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]
    logits = np.concatenate([llm.logits(window) for window in windows])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def build(model: str, output: Path, *options: str) -> str:
    """Run `kvdecode build` with an empty cache, and say what it took."""
    command = [sys.executable, "-m", "kvdecode", "build", model, "--precision", "int4", *options]
    with tempfile.TemporaryDirectory(dir=STORE) as cache:
        start = time.perf_counter()
        # A child inherits its parent's peak memory, so builds run before any model is loaded here.
        child = subprocess.Popen(
            [*command, "-o", output], env=os.environ | {"KVDECODE_CACHE": cache}
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The build failed.")
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"built in {seconds:.0f} s ({cpu:.0f} s of CPU), peak {usage.ru_maxrss >> 10} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--calibration", default="self")
    parser.add_argument("--export", type=Path, help="The peer's int4 export, if you have one.")
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    STORE.mkdir(parents=True, exist_ok=True)
    name, export = slug(args.model), args.export or converted("genai", args.model, "int4")
    plain, calibrated = STORE / f"plain-{name}", STORE / f"calibrated-{name}"
    options = ["--calibration", args.calibration, "--threads", str(args.threads)]
    rows = [
        ("onnxruntime-genai", export, "model.onnx.data", ""),
        ("plain", plain, WEIGHTS_FILE, build(args.model, plain)),
        ("calibrated", calibrated, WEIGHTS_FILE, build(args.model, calibrated, *options)),
    ]

    parameters = Manifest.read(prepare(locate(args.model), "fp32")).parameters
    with LLM(args.model, precision="fp32", device="cpu", threads=args.threads) as llm:
        ids = llm.tokenize(PROSE.read_text(encoding="utf-8"))
        exact = log_probabilities(llm, ids)
    divergences = []
    for label, folder, weights, cost in rows:
        with LLM(folder, device="cpu", threads=args.threads, rewrite=False) as llm:
            found = log_probabilities(llm, ids)
        divergences.append((np.exp(exact) * (exact - found)).sum(axis=1).mean())
        same = (exact.argmax(axis=1) == found.argmax(axis=1)).mean()
        bits = 8 * (folder / weights).stat().st_size / parameters
        print(f"{label:17}  KL {divergences[-1]:.3f}  same top {same:.0%}  {bits:.2f} bits  {cost}")
    peer, ours_plain, ours_calibrated = divergences
    if ours_plain > peer or ours_calibrated > peer / 2 or bits > 5.5:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
