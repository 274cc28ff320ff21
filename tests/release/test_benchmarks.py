"""The benchmarks still fit the engine, and time only what they claim to."""

import importlib
import re
from pathlib import Path

import pytest

from kvdecode import LLM
from kvdecode.cli.bench.measure import ModelSizes
from kvdecode.cli.options import ModelOptions

ROOT = Path(__file__).parents[2]
SMALL = {"vocab_size": 30_000, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def model(script, tmp_path):
    shapes = script("shapes")
    shapes.write_checkpoint(tmp_path, shapes.SHAPES["Llama-3.2-1B"] | SMALL)
    return str(tmp_path)


def test_the_stopwatch_can_stand_in_for_the_runner(script, model):
    engine = script("engine")
    with LLM(model, device="cpu") as llm:
        assert 0 < engine.python_percent(llm, llm.generate) < 100
        native = llm._loop.runner.native
        assert engine.Stopwatch(native).kv_allocations == native.kv_allocations


def test_each_size_of_batch_has_run_before_requests_are_timed(script, model, monkeypatch):
    ours, sizes, clock = script("peers.ours"), [], []
    engine = ours.Engine(model=model, device="cpu")
    runner = type(engine.llm._loop.runner)
    step = runner.step
    monkeypatch.setattr(runner, "step", lambda r, rows: sizes.append(len(rows)) or step(r, rows))
    monkeypatch.setattr(ours, "perf_counter", lambda: clock.append(len(sizes)) or len(sizes))
    steps = engine.serve(list(range(100, 164)), [[5], [6], [7], [8]], [2, 4, 6, 8])
    assert {1, 2, 3} <= set(sizes[-steps:]) <= set(sizes[: clock[0]])


def test_the_room_on_a_shared_gpu_holds_the_work_and_little_more(script, model):
    works = script("work").WORK
    sizes = ModelSizes.of(model, ModelOptions(device="cpu"))
    room = script("compare").room_for(works.values(), sizes)
    within = ModelSizes.of(model, ModelOptions(device="cpu", **room))
    assert within.obstacle(1, works["long"].prompt, works["long"].tokens) is None
    assert within.obstacle(works["requests"].batch, works["requests"].system + 40, 40) is None
    assert within.limits.pages < sizes.limits.pages / 10


def test_the_table_of_threads(script, model, capsys, monkeypatch):
    monkeypatch.setattr(threads := script("threads"), "memory_bandwidth", lambda *_: 1e10)
    threads.table(model, "int8", [1, 2], rounds=1)
    *_, first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("| 1 |") and first.count("(1.00x)") == 3
    assert re.fullmatch(r"\| 2 \|( [\d.]+ \([\d.]+x\) \|){3} 10 \| \d+% \|", second)
