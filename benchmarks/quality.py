"""How far each engine's predictions are from fp32's: `python -m benchmarks.quality`.

The figures are the mean KL divergence on English prose, and how often the top token is the same.
The reference is kvdecode at fp32, which the tests hold to transformers.
"""

import argparse
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.environments import ROOT, STORE
from benchmarks.processes import MODEL, PEERS, PRECISIONS, converted, slug, start
from kvdecode import LLM
from kvdecode.files.atomic import atomic_file
from kvdecode.runtime.machine import usable_cores

TOKENS = 512


def quality(
    engine: str,
    model: str,
    precision: str,
    threads: int,
    device: str = "cpu",
    tokens: int = TOKENS,
    **settings: Any,
) -> dict[str, float]:
    """A peer's figures are kept beside its model. Ours change with the code, so they are not."""
    if engine == "ours":
        return _measure(engine, model, precision, threads, device, tokens, settings)
    kept = converted(engine, model, precision, device) / f"quality-{tokens}.json"
    if not kept.exists():
        kept.write_text(json.dumps(_measure(engine, model, precision, threads, device, tokens, {})))
    return json.loads(kept.read_text())


def _measure(
    engine: str, model: str, precision: str, threads: int, device: str, tokens: int, settings: dict
) -> dict[str, float]:
    ids, exact = _reference(model, threads, tokens)
    with (
        start(engine, model, precision, threads, device, **settings) as worker,
        tempfile.TemporaryDirectory() as scratch,
    ):
        worker.call("logits", ids=ids, path=(path := Path(scratch, "logits.npy")))
        given = _log_softmax(np.load(path))
    divergence = (np.exp(exact) * (exact - given)).sum(axis=1, dtype=np.float64).mean()
    same = (exact.argmax(axis=1) == given.argmax(axis=1)).mean()
    return {"kl": max(float(divergence), 0.0), "same_top": float(same)}


@cache
def _reference(model: str, threads: int, tokens: int) -> tuple[list[int], np.ndarray]:
    path = STORE / f"reference-{slug(model)}-{tokens}.npz"
    if not path.exists():
        with LLM(model, precision="fp32", device="cpu", threads=threads) as llm:
            ids = llm.tokenize((ROOT / "tests" / "llm" / "prose.txt").read_text())[:tokens]
            with atomic_file(path) as draft, draft.open("wb") as file:
                np.savez(file, ids=ids, logprobs=_log_softmax(llm.logits(ids)))
    with np.load(path) as saved:
        return saved["ids"].tolist(), saved["logprobs"]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--also",
        nargs="+",
        default=[],
        metavar="NAME=VALUE",
        help="run kvdecode again with each of these arguments, such as calibration=self",
    )
    args = parser.parse_args()

    print("| Precision | Engine | KL from fp32 | Same top token |\n|---|---|---|---|")
    for precision in args.precision:
        runs = [("kvdecode", "ours", {})]
        runs += [(f"kvdecode, {a}", "ours", dict([a.partition("=")[::2]])) for a in args.also]
        runs += [(PEERS[p].label, p, {}) for p in args.peers if precision in PEERS[p].precisions]
        for label, engine, settings in runs:
            found = quality(
                engine, args.model, precision, args.threads, tokens=args.tokens, **settings
            )
            row = f"| {precision} | {label} | {found['kl']:.2g} | {found['same_top']:.1%} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
