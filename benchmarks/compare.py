"""Tokens per second beside other engines: `python -m benchmarks.compare`.

The engines take turns within one run, and the figure to quote is the median of the paired ratios.
Each row is saved as it ends and replaces the earlier one, so a run can be made in parts. With no
names after --work, it only writes the table and the plot again.

A peer's copy of the model is deleted after its rows: those of SmolLM2-1.7B take over 20 GB in all.
"""

import argparse
import json
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import report
from benchmarks.environments import STORE
from benchmarks.processes import MODEL, PEERS, Worker, discard, slug, start
from benchmarks.quality import quality
from benchmarks.work import WARM_UP, WORK, Streams, Work
from kvdecode.cli.bench.measure import ModelSizes
from kvdecode.cli.options import ModelOptions
from kvdecode.files.atomic import atomic_file
from kvdecode.runtime.bandwidth import memory_bandwidth
from kvdecode.runtime.diagnostics import examine
from kvdecode.runtime.machine import usable_cores
from kvdecode.runtime.runner import SLOTS_EACH


def take_turns(
    work: Work,
    workers: dict[str, Worker],
    rounds: int,
    after_ours: Callable[[], None] = lambda: None,
) -> dict[str, list[float]]:
    """Every other round is in reverse, so that a drift in the machine's speed favours nobody."""
    rates: dict[str, list[float]] = {name: [] for name in workers}
    for turn in range(work.rounds(rounds)):
        for name in list(workers)[:: -1 if turn % 2 else 1]:
            rates[name].append(work.rate(workers[name], turn))
            if name == "ours":
                after_ours()
    return rates


def _with_bandwidth(
    work: Work,
    workers: dict[str, Worker],
    footprint: ModelSizes,
    args: argparse.Namespace,
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """The rates, and for decoding, the bytes read for a token and each round's bandwidth."""
    if not isinstance(work, Streams) or work.tokens == 1:
        return take_turns(work, workers, args.rounds), {}
    bandwidths: list[float | None] = []
    rates = take_turns(
        work,
        workers,
        args.rounds,
        lambda: bandwidths.append(memory_bandwidth(args.device, args.threads)),
    )
    kv = (work.prompt + work.tokens / 2) * footprint.token_bytes
    token_bytes = footprint.weight_bytes / work.batch + kv
    return rates, {"token_bytes": token_bytes, "bandwidths": bandwidths}


def room_for(works: Collection[Work], sizes: ModelSizes) -> dict[str, int]:
    """By default our cache takes most of a GPU, which would leave the peer too little."""
    length = min(max(work.length for work in works) + 1, sizes.limits.max_length)
    # A last page is part full, and a captured batch takes one more.
    each = (length + 2 * sizes.limits.page_tokens) * sizes.token_bytes
    each += SLOTS_EACH * sizes.state_bytes
    return {
        "max_length": length,
        "kv_memory": min(max(work.batch for work in works), sizes.limits.max_batch) * each,
    }


def _measure(precision: str, names: list[str], args: argparse.Namespace, path: Path) -> None:
    """The rows of one precision, with each engine loaded once."""
    peers = [p for p in args.peers if precision in PEERS[p].precisions]
    engines = ["ours", *(p for p in peers if any(WORK[name].runs_on(p) for name in names))]
    setup = args.model, precision, args.threads, args.device
    qualities = {engine: quality(engine, *setup) for engine in engines}
    options = ModelOptions(precision=precision, device=args.device)
    footprint = ModelSizes.of(args.model, options)
    on_gpu = args.device != "cpu"
    room = room_for([WARM_UP, *(WORK[name] for name in names)], footprint) if on_gpu else {}

    with ExitStack() as stack:
        workers = {"ours": stack.enter_context(start("ours", *setup, **room))}
        workers |= {peer: stack.enter_context(start(peer, *setup)) for peer in engines[1:]}
        for worker in workers.values():
            WARM_UP.rate(worker, 0)
        for name in names:
            work = WORK[name]
            running = {e: w for e, w in workers.items() if e == "ours" or work.runs_on(e)}
            if on_gpu:  # A new shape is captured or tuned in its first round.
                for worker in running.values():
                    work.rate(worker, -1)
            rates, row = _with_bandwidth(work, running, footprint, args)
            row["engines"] = {
                engine: {"version": worker.version, "rates": rates[engine]} | qualities[engine]
                for engine, worker in running.items()
            }
            _save(path, args, name, row)
            print(f"{name}:", *(f"{e} {median(r):.0f}" for e, r in rates.items()), file=sys.stderr)


def _save(path: Path, args: argparse.Namespace, name: str, row: dict[str, Any]) -> None:
    if path.exists():
        results = json.loads(path.read_text())
    else:
        machine = examine()
        names = (d.name for d in machine.devices if d.device.startswith(args.device))
        results = {"model": args.model, "hardware": next(names), "threads": args.threads}
        results |= {"onnxruntime": machine.onnxruntime.version, "rows": {}}
    results["rows"][name] = row
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(results, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--work", nargs="*", default=list(WORK), choices=WORK)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, all that can run")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--keep", action="store_true", help="keep the peers' copies of the model")
    parser.add_argument("--output", type=Path, default=STORE / "results", help="a folder")
    args = parser.parse_args()
    possible = list(PEERS) if args.device == "cpu" else ["genai"]
    args.peers = possible if args.peers is None else args.peers
    if not set(args.peers) <= set(possible):
        parser.error("the only peer on cuda is genai")
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    path = args.output / f"{slug(args.model)}-{args.device}-{args.threads}.json"
    for precision in dict.fromkeys(WORK[name].precision for name in args.work):
        _measure(precision, [n for n in args.work if WORK[n].precision == precision], args, path)
        for peer in [] if args.keep else args.peers:
            if precision != "auto" or not PEERS[peer].requantises:
                discard(peer, args.model, precision, args.device)
    for peer in [] if args.keep else args.peers:
        discard(peer, args.model, "auto", args.device)
    if not path.exists():
        parser.error(f"{path} does not exist yet, so name some --work")
    results = json.loads(path.read_text())
    path.with_suffix(".md").write_text(table := report.table(results))
    report.draw(results, path.with_suffix(".png"))
    print(table)
    print(f"Saved as {path}, and as .md and .png", file=sys.stderr)


if __name__ == "__main__":
    main()
