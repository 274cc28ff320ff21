"""CUDA's warm-up, with the CPU's kernels: each kind of export takes it, and is none the worse."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kvdecode import LLM
from kvdecode.runtime import DenseRunner, Device, Options, Runner, warmed_up

DATA = Path(__file__).parents[1] / "exports" / "data"
EXPORTS = [
    "genai-phi4-longrope",
    "genai03-phi3-mha",
    "optimum-merged-gpt2",
    "optimum1-bloom",
    "static-cache",
]


@pytest.fixture
def steps(monkeypatch):
    """The rows of each step."""
    seen, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, rows: seen.append(rows) or step(self, rows))
    return seen


@pytest.mark.parametrize("sizes", [{}, {"max_length": 9, "max_batch": 1}])
@pytest.mark.parametrize("name", EXPORTS)
def test_it_leaves_no_trace(monkeypatch, steps, name, sizes):
    def logits():
        with LLM(DATA / name, device="cpu", rewrite=False, threads=1, **sizes) as llm:
            warm_up = steps.copy()
            return llm.logits([3, 4, 5, 6, 7]), warm_up

    expected, _ = logits()
    steps.clear()
    monkeypatch.setattr(Device, "is_cuda", True)
    found, warm_up = logits()
    assert [len(rows) for rows in warm_up] == [sizes.get("max_batch", 16)] * 2
    np.testing.assert_array_equal(found, expected)


def test_an_export_that_cannot_take_chunks_gets_neither_a_long_prompt_nor_many_runs(steps):
    with LLM(DATA / "optimum-llama-fp16", device="cpu", rewrite=False, threads=1) as llm:
        runner = llm._loop.runner
        signature = replace(runner.signature, max_length=4096, continues_with_many=False)
        signature = replace(signature, call=replace(signature.call, last_only=True))
        steps.clear()
        warmed_up(
            lambda options: DenseRunner(signature, [runner.session], options, ("", "")),
            Options(max_length=600, max_batch=1),
            Device("cuda:0"),
        )
    assert [(len(row.tokens), row.results) for [row] in steps] == [(512, 1)] * 2
