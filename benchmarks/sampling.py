"""Times the sampling kernel on an NVIDIA GPU: `python -m benchmarks.sampling`.

A time is the median of whole calls from Python, so it includes the upload, the launch and the wait.
"""

import statistics
import sys
import timeit
from typing import Any

import ml_dtypes
import numpy as np

from kvdecode import DeviceError, _core
from kvdecode.runtime import cuda_kernels

VOCAB = 150_000
NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": {},
    "min_tokens": 0,
    "stop_ids": [],
}
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9, repetition penalty": {"top_p": 0.9, "repetition_penalty": 1.1},
    "top-p 0.9, 5 logprobs": {"top_p": 0.9, "logprobs": 5},
}


def milliseconds(gpu: _core.Gpu, rows: int, settings: dict[str, Any]) -> float:
    random = np.random.default_rng(0)
    values = 3 * random.standard_normal((rows, VOCAB), np.float32)
    logits = _core.GpuLogits(gpu, values.astype(ml_dtypes.bfloat16).astype(np.float32))
    samplers = [
        _core.Sampler(random.integers(VOCAB, size=200), seed=seed, **NEUTRAL | settings)
        for seed in range(rows)
    ]
    return 1e3 * statistics.median(
        timeit.repeat(lambda: logits.draw(samplers), number=1, repeat=50)
    )


def main() -> None:
    try:
        gpu = cuda_kernels.open_alone()
    except DeviceError as error:
        sys.exit(str(error))
    batches = (1, 16, 256)
    print(f"| {VOCAB:,} tokens |", *(f"{rows} rows, ms |" for rows in batches))
    print("|---" * (1 + len(batches)) + "|")
    for name, settings in SETTINGS.items():
        print(f"| {name} |", *(f"{milliseconds(gpu, rows, settings):.3f} |" for rows in batches))


if __name__ == "__main__":
    main()
