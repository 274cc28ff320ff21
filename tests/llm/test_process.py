"""What a model does to its process: memory, signals, the GIL and the environment."""

import os
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
from checkpoints import tiny_llama
from references import tokens

from kvdecode import LLM, _core
from kvdecode.runtime import Row

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets affinity")
RESIDENT = """
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


def command(code, folder):
    """A fresh interpreter, in which `folder` and `LLM` are defined."""
    start = "import os, sys\nfrom kvdecode import LLM\nfolder = sys.argv[1]\n"
    return [sys.executable, "-c", start + RESIDENT + textwrap.dedent(code), str(folder)]


def output_of(code, folder, **environment):
    result = subprocess.run(
        command(code, folder), env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    """A built model with 128k positions, whose full cache would take 256 MiB."""
    folder = tmp_path_factory.mktemp("long")
    tiny_llama(folder, max_position_embeddings=1 << 17, head_dim=64)
    LLM(folder).close()
    return folder


def test_the_cache_is_allocated_once_and_never_moves(llama):
    llm = LLM(llama[0], kv_memory="256KiB")

    def state():
        addresses = [llm._loop.runner.native.page(layer, 0).ctypes.data for layer in range(2)]
        return llm.stats().kv_allocations, llm.stats().kv_bytes, addresses

    before = state()
    assert before[:2] == (2, 256 << 10)
    llm.generate_batch([tokens(100, seed) for seed in range(8)], max_tokens=60, ignore_eos=True)
    llm.logits(tokens(512))
    assert state() == before


@on_linux
def test_a_long_context_costs_nothing_until_it_fills(long_context):
    code = """
        def work(llm):
            llm.generate([5] * 100, max_tokens=20)
            return resident()

        short = LLM(folder, max_length=128, kv_memory="256KiB")
        before = work(short)
        long = LLM(folder)
        print(work(long) - before, long.stats().max_length, long.stats().kv_bytes)
    """
    growth, length, reserved = map(int, output_of(code, long_context))
    assert (length, reserved >= 256 << 20) == (1 << 17, True)
    assert growth < 16 << 20


@on_linux
def test_memory_is_steady_over_steps_and_returns_on_close(long_context):
    code = """
        def work(llm, rounds):
            for i in range(rounds):
                llm.generate([5] * (300 - i), max_tokens=100, ignore_eos=True, top_p=0.9)
            return resident()

        llm = LLM(folder, prefix_cache=False, threads=1)
        warm = work(llm, 3)
        print(work(llm, 30) - warm)
        for page in range(1024):
            llm._loop.runner.native.page(0, page)[:] = 1
        full = resident()
        llm.close()
        print(full - resident())
    """
    growth, freed = map(int, output_of(code, long_context))
    assert growth < 1 << 20
    assert freed >= 30 << 20


@pytest.mark.parametrize(
    "call",
    ["llm.generate([5], ignore_eos=True)", "llm.score([5] * 130_000)"],
    ids=["decode", "prompt"],
)
def test_ctrl_c_stops_a_call_and_leaves_the_model_usable(long_context, call):
    code = f"""
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = LLM(folder)
        expected = llm.generate([5] * 40, max_tokens=9).token_ids

        def announce(steps):
            while llm.stats().steps < steps:
                time.sleep(0.001)
            print("running", flush=True)

        for _ in range(5):
            try:
                threading.Thread(target=announce, args=[llm.stats().steps + 3]).start()
                {call}
                sys.exit("The call ran to its end.")
            except KeyboardInterrupt:
                assert llm.generate([5] * 40, max_tokens=9).token_ids == expected
                stats = llm.stats()
                assert stats.running == stats.waiting == stats.pages_used == 0, stats
    """
    with subprocess.Popen(command(code, long_context), stdout=subprocess.PIPE) as child:
        signals = sum(child.send_signal(signal.SIGINT) is None for _ in child.stdout)
    assert (child.returncode, signals) == (0, 5)


def test_python_runs_while_a_step_does(long_context):
    """The last layer's cache is still empty after the first's is written only inside a step."""

    def seen_inside():
        native = LLM(long_context, threads=1)._loop.runner.native
        first, last = native.page(0, 0).data, native.page(1, 0).data
        step = threading.Thread(target=native.step, args=[[Row(tokens(2048), 0, [*range(64)], 1)]])
        empty, seen = bytes(len(first)), False
        step.start()
        while step.is_alive():
            seen |= first != empty and last == empty
        return seen

    assert any(seen_inside() for _ in range(20))  # A busy machine may not run us during one step.


def test_exit_is_clean_while_a_daemon_thread_generates(long_context):
    code = """
        import threading, time
        llm = LLM(folder)
        threading.Thread(target=lambda: llm.generate([5], ignore_eos=True), daemon=True).start()
        while llm.stats().steps < 3:
            time.sleep(0.001)
    """
    assert output_of(code, long_context) == []


@pytest.mark.parametrize("name", _core.instruction_sets())
def test_the_environment_chooses_the_instruction_set(long_context, name):
    code = """
        from kvdecode import _core
        LLM(folder).generate([5], max_tokens=2)
        print(_core.instruction_set(), *{"torch", "transformers", "onnxruntime"} & {*sys.modules})
    """
    assert output_of(code, long_context, KVDECODE_ISA=name) == [name]


def test_a_built_model_starts_without_the_slow_imports(long_context):
    LLM(long_context).close()
    code = """
        LLM(folder).generate([5], max_tokens=2)
        print("ran", *{"ml_dtypes", "onnx", "gguf", "huggingface_hub", "cupy"} & {*sys.modules})
    """
    assert output_of(code, long_context) == ["ran"]


def test_an_unknown_instruction_set_lists_the_known_ones(long_context):
    with pytest.raises(AssertionError, match=r"DeviceError: KVDECODE_ISA.*abacus.*portable"):
        output_of("LLM(folder)", long_context, KVDECODE_ISA="abacus")


@on_linux
def test_threads_follow_the_real_affinity(long_context):
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(LLM(folder).stats().threads)
    """
    assert output_of(code, long_context) == ["1"]
