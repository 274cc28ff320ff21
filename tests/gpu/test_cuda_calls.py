"""`device="cuda"` through ONNX Runtime's real CUDA provider, over a runtime that only keeps a log.

Streams, allocation, capture and the order of clean-up are real. No value is computed.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter, defaultdict, namedtuple
from pathlib import Path

import hollow_cuda
import numpy as np
import pytest
from checkpoints import GPU_LLAMA, VOCAB_SIZE, tiny_llama
from gpu_families import ALL

from kvdecode.runtime import library

PROVIDER = library.find_library().with_name("libonnxruntime_providers_cuda.so")
Call = namedtuple("Call", "name stream amount thread")

START = """
import ctypes, os, pathlib, sys
sys.modules["cupy"] = None if os.environ.get("NO_CUPY") else sys
for path in pathlib.Path(sys.argv[1]).glob("libcu*"):
    ctypes.CDLL(path)  # so that no real one is preferred
from kvdecode import LLM, DeviceError
from kvdecode.runtime import Row, cuda_kernels
cuda_kernels._image = lambda *_: b"kernels_on_cpu.cpp needs none"
"""
STEPS = """
from concurrent.futures import ThreadPoolExecutor
llm = LLM(sys.argv[2], precision=sys.argv[3], kv_memory="32MiB")
runner = llm._loop.runner
assert (runner.device, runner.kv_dtype) == ("cuda:0", sys.argv[3])

def step(phase, count, position):
    print(phase)
    rows = [Row([5] * count, position, [2 * row, 2 * row + 1], 1) for row in range(3)]
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(runner.step, rows).result()

step("prompt", 40, 0)
step("regroup", 1, 40)
step("decode", 1, 41)
print("pages")
runner.copy_page(0, 7, False)
print("close")
del runner
llm.close()
print("closed")
"""
EACH_MODEL = """
for folder in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    print("load")
    with LLM(folder, precision=folder.suffix[1:], kv_memory="32MiB") as llm:
        runner = llm._loop.runner
        for position in range(5):
            print(folder.name if position == 4 else f"{folder.name}.warm")
            slots = {"slot": position - 1, "saves": [(position + 1, position)]}
            runner.step([Row([5], position, [0], 1, **slots if runner.limits.slots else {})])
        print("close")
"""
GENERATE = """
import json
llm = LLM(sys.argv[2], max_batch=5)
for i in range(5):
    llm.engine.submit([5 + i] * (230 + i), max_tokens=300 + i, ignore_eos=True, seed=i, top_p=0.9,
                      repetition_penalty=1.2, logprobs=2)
done = []
while len(done) < 5:
    print(f"step{llm.stats().steps}")
    done += [delta.completion for delta in llm.engine.step() if delta.completion]
    llm._loop.runner.session.device.gpu.wait()
print("close")
llm.close()
json.dump([(it.token_id, it.logprob, *it.top) for each in done for it in each.logprobs], sys.stderr)
"""
LONG_PROMPT = """
llm = LLM(sys.argv[2])
print("prompt")
llm.logits([5] * 600)
print("close")
"""
SMALL_TRIAL = """
from kvdecode.runtime import DenseRunner
from kvdecode.runtime.runner import slot_bytes
from dataclasses import replace
start = DenseRunner.__init__

def announced(self, signature, sessions, options, identity):
    print("trial" if options.kv_memory else "kept")
    if options.kv_memory:
        options = replace(options, kv_memory=7 * slot_bytes(signature) + 50_000)
    start(self, signature, sessions, options, identity)

DenseRunner.__init__ = announced
LLM(sys.argv[2], max_batch=4)
"""
TOO_LARGE = """
try:
    LLM(sys.argv[2], device="cuda", kv_memory="8GiB")
except DeviceError as error:
    sys.stderr.write(f"DeviceError: {error}\\n")
assert LLM(sys.argv[2], device="cuda").stats().kv_bytes < 1 << 30
"""

pytestmark = pytest.mark.skipif(
    not (PROVIDER.exists() and shutil.which("cc") and shutil.which("readelf")),
    reason="needs onnxruntime-gpu on Linux, cc and readelf",
)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Runs a script, and returns the calls after each line that it printed, and its stderr."""
    folder = tmp_path_factory.mktemp("traced")
    hollow_cuda.build(PROVIDER, folder)
    source = Path(__file__).with_name("traced_cuda.c")
    subprocess.run(["cc", "-c", "-fPIC", source], cwd=folder, check=True)
    kernels, csrc = source.with_name("kernels_on_cpu.cpp"), Path(__file__).parents[2] / "csrc"
    command = ["c++", "-std=c++20", "-O1", "-c", "-fPIC", "-I", csrc, kernels]
    subprocess.run(command, cwd=folder, check=True)
    for name in ["libcuda.so.1", *(path.name for path in folder.glob("libcudart.*"))]:
        flags = f"-Wl,-soname,{name},--default-symver,--allow-multiple-definition"
        objects = ["traced_cuda.o", "kernels_on_cpu.o", "hollow_cuda.o", "rest.o"]
        subprocess.run(["c++", "-shared", flags, "-o", name, *objects], cwd=folder, check=True)

    def run(script, *arguments, **settings):
        command = [sys.executable, "-u", "-c", START + script, folder, *arguments]
        settings |= {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"}
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        phases, phase = defaultdict(list), "load"
        for name, *numbers in map(str.split, done.stdout.splitlines()):
            if numbers:
                phases[phase].append(Call(name, *map(int, numbers)))
            else:
                phase = name
        return phases, done.stderr

    return run


def counts(calls):
    return Counter(call.name for call in calls)


def total(calls, name):
    return sum(call.amount for call in calls if call.name == name)


@pytest.mark.parametrize(("form", "precision"), [("", "bf16"), ("shared", "fp16")])
def test_a_decode_step_is_one_replay_on_our_stream(trace, models, form, precision):
    phases, _ = trace(STEPS, models["llama"], precision, KVDECODE_GPU_RUNNER=form)
    calls = [call for each in phases.values() for call in each]
    names = Counter(call.name for call in calls)
    assert (names["create"], names["illegal"]) == (1, 0)
    # Each size of batch, and for `shared` in each of two banks.
    assert names["capture"] == counts(phases["load"])["capture"] == (10 if form else 7)
    assert {
        call.stream for call in calls if call.name in ("kernel", "ours", "replay", "memset")
    } == {1}
    assert len({call.thread for call in calls}) == 1

    assert counts(phases["decode"]) == {"upload": 1, "replay": 1, "download": 1, "wait": 1}
    assert counts(phases["regroup"])["wait"] == 1
    assert total(phases["decode"], "download") == 3 * VOCAB_SIZE * 4
    assert total(phases["decode"], "upload") < 2000

    # A page is copied in place: neither through the host, nor with the rest of its buffer.
    page_bytes = (32 if form else 256) * 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, size, bytes
    assert [call.amount for call in phases["pages"] if call.name == "copy"][-4:] == [
        page_bytes // 4
    ] * 4
    assert {call.name for call in phases["pages"]} == {"copy"}

    assert total(calls, "free") == total(calls, "malloc") < 48 << 20
    assert (phases["close"][-1].name, phases["closed"]) == ("destroy", [])


def test_each_kind_of_layer_is_replayed_without_the_host(trace, tmp_path):
    states = {  # Each is copied from one slot, and to another.
        ("qwen3_5_moe_text", "fp16"): 4,
        ("granitemoehybrid", "bf16"): 4,
        ("even lfm2_moe", "int4"): 2,
        ("even gpt_oss", "bf16"): 0,
        ("gpt_oss", "int8"): 0,
        ("gemma4_text", "bf16"): 0,
        ("wide gemma4", "bf16"): 0,
        ("ministral3", "fp16"): 0,
    }
    states = {(name, f"{name}.{kind}".replace(" ", "_")): n for (name, kind), n in states.items()}
    for name, folder in states:
        ALL[name](tmp_path / folder)
    phases, _ = trace(EACH_MODEL, tmp_path)
    assert [phase for phase, calls in phases.items() if "illegal" in {c.name for c in calls}] == []
    for (_, folder), count in states.items():
        decode = counts(phases[folder])
        assert decode.keys() - {"copy"} == {"upload", "replay", "download", "wait"}, folder
        assert (decode["replay"], decode["copy"]) == (1, 2 * count), folder


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    tiny_llama(folder := tmp_path_factory.mktemp("long"), max_position_embeddings=600, **GPU_LLAMA)
    return folder


def test_a_sampled_step_is_two_launches_and_one_wait_and_then_starts_the_next(trace, long_model):
    phases, drawn = trace(GENERATE, long_model)
    assert counts(phases["load"])["capture"] == 4 * 2  # sizes of batch, and ranges of lengths
    for step in range(2, 303):  # Rows cross pages and ranges, and end.
        calls = phases[f"step{step}"]
        assert [call.name for call in calls] == [
            *("upload", "ours", "download", "wait"),
            *("upload", "replay"),
        ]
        assert total(calls, "download") <= 5 * 3 * 8
    assert len({call.thread for calls in phases.values() for call in calls}) == 1

    phases, on_host = trace(GENERATE, long_model, NO_CUPY="1")
    assert total(phases["step2"], "download") == 5 * 4 * VOCAB_SIZE
    np.testing.assert_allclose(json.loads(drawn), json.loads(on_host), atol=1e-5)


def test_the_cache_is_sized_after_the_largest_step(trace, long_model):
    phases, _ = trace(LONG_PROMPT, long_model)
    names = [call.name for call in phases["load"]]
    assert "kernel" in names[: len(names) - names[::-1].index("measure")]
    assert {"malloc", "capture"}.isdisjoint(counts(phases["prompt"]))


def test_a_capture_that_fails_is_warned_of(trace, models):
    phases, errors = trace(STEPS, models["llama"], "bf16", REFUSE_CAPTURE="1")
    assert errors.count("cuda:0 could not capture a step") == 1
    assert counts(phases["decode"])["kernel"] > 0


def test_running_out_of_memory_says_what_to_lower_and_frees_it(trace, models):
    _, errors = trace(TOO_LARGE, models["llama"])
    assert "DeviceError: cuda:0 is out of memory. Lower kv_memory, max_length" in errors


def test_attention_on_the_cpu_is_warned_of(trace, exports):
    _, errors = trace("LLM(sys.argv[2], device='cuda', rewrite=False)", exports["shared"])
    assert "cuda:0 cannot run the GroupQueryAttention" in errors


def test_no_capture_outlives_the_buffers_of_the_trial_runner(trace, tmp_path):
    ALL["granitemoehybrid"](tmp_path)
    phases, _ = trace(SMALL_TRIAL, tmp_path)
    assert counts(phases["trial"])["capture"] > 0  # Its few slots made it decode in turns.
    kept, _ = trace("LLM(sys.argv[2], max_batch=4, kv_memory='32MiB')", tmp_path)
    assert counts(phases["kept"])["capture"] == counts(kept["load"])["capture"]
