"""What starting and building cost: `python -m benchmarks.startup`. It needs Linux."""

import argparse
import os
import subprocess
import sys
import tempfile
from math import prod
from statistics import median
from time import perf_counter

from safetensors import safe_open

from benchmarks.environments import VARIABLES
from benchmarks.processes import MODEL
from kvdecode.files import locate


def first_token(model: str, precision: str, cache: str) -> tuple[float, int]:
    """Seconds from starting `kvdecode generate` to its first byte, and its peak resident bytes."""
    command = [sys.executable, "-m", "kvdecode", "generate", model, "The capital of France is"]
    command += ["--precision", precision, "--device", "cpu", "--max-tokens", "1"]
    start = perf_counter()
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=VARIABLES | {"KVDECODE_CACHE": cache},
    ) as process:
        process.stdout.read(1)
        seconds = perf_counter() - start
        errors = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(errors)
    return seconds, 1024 * usage.ru_maxrss


def seconds_of(*arguments: str) -> float:
    start = perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=VARIABLES)
    return perf_counter() - start


def largest_tensor(model: str) -> int:
    """Its bytes as fp32."""
    sizes = []
    for path in locate(model).checkpoint().glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            sizes += [4 * prod(file.get_slice(name).get_shape()) for name in file.offset_keys()]
    return max(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    for arguments in [("-c", "import kvdecode"), ("-m", "kvdecode", "--help")]:
        seconds = median(seconds_of(*arguments) for _ in range(args.rounds))
        print(f"python {' '.join(arguments)}: {seconds:.2f} s")

    bound = 1e9 + 3 * largest_tensor(args.model)
    with tempfile.TemporaryDirectory() as cache:
        seconds, peak = first_token(args.model, args.precision, cache)
        print(f"With a build: {seconds:.2f} s, {peak / 1e6:.0f} MB of at most {bound / 1e6:.0f}")
        runs = [first_token(args.model, args.precision, cache) for _ in range(args.rounds)]
    times, peaks = zip(*runs, strict=True)
    spread = f"{min(times):.2f} to {max(times):.2f}"
    print(f"From the cache: {median(times):.2f} s ({spread}), {max(peaks) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
