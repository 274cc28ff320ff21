"""Default threads and memory, on a made-up machine."""

import os
import subprocess
import sys

import pytest

from kvdecode import LLM, platforms
from kvdecode.runtime import machine


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Eight cores of two threads each. The result writes files below the cgroup root."""
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(platforms, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({f"cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)})
    return write


V1 = {"membership": "5:memory:/job\n4:cpu,cpuacct:/job", "cpu/job/cpu.cfs_period_us": 100000}
V2 = {"membership": "0::/pod/job"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (V2 | {"pod/job/cpu.max": "max 100000"}, 8),
        (V2 | {"pod/job/cpu.max": "250000 100000"}, 3),
        (V2 | {"pod/job/cpu.max": "1000 100000"}, 1),
        (V2 | {"pod/job/cpu.max": "6400000 100000"}, 8),
        (V2 | {"pod/job/cpu.max": "400000 100000", "pod/cpu.max": "200000 100000"}, 2),
        (V2 | {"cpu.max": "200000 100000"}, 2),
        (V1 | {"cpu/job/cpu.cfs_quota_us": -1}, 8),
        (V1 | {"cpu/job/cpu.cfs_quota_us": 300000}, 3),
    ],
)
def test_threads_keep_to_the_cgroup_quota(host, llama, files, cores):
    host(files)
    assert LLM(llama[0]).stats().threads == cores


@pytest.mark.parametrize(
    ("cpus", "cores"), [({3}, 1), ({3, 11}, 1), ({3, 4, 11}, 2), ({20, 21}, 2)]
)
def test_threads_are_the_physical_cores_within_the_affinity(host, llama, monkeypatch, cpus, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    assert LLM(llama[0]).stats().threads == cores
    assert LLM(llama[0], threads=3).stats().threads == 3


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"pod/job/memory.max": "max", "pod/memory.max": 1 << 18},
        V1 | {"memory/job/memory.limit_in_bytes": 1 << 18},
    ],
)
def test_the_default_cache_and_length_keep_to_the_memory_limit(host, llama, files):
    host(files)
    stats = LLM(llama[0], precision="int8", kv_dtype="fp32").stats()
    assert (stats.kv_bytes, stats.max_length) == (1 << 17, 256)


def test_a_step_that_gets_no_memory_fails_and_the_model_goes_on(llama):
    script = """if True:
        import re, resource, sys
        from kvdecode import LLM, DeviceError

        llm = LLM(sys.argv[1], kv_memory="4GiB", kv_dtype="fp32", threads=1)
        first = llm.generate([3] * 500, max_tokens=2, temperature=0).token_ids
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        usual = resource.getrlimit(resource.RLIMIT_DATA)
        pages = llm._loop.pool.pages
        pages._free, pages._untouched = [], pages.count - 100
        resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 28), usual[1]))
        try:
            llm.generate([4] * 100, max_tokens=2)
        except DeviceError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_DATA, usual)
        assert llm.generate([3] * 500, max_tokens=2, temperature=0).token_ids == first
    """
    said = subprocess.check_output([sys.executable, "-c", script, llama[0]], text=True)
    assert said.startswith("The system has no more memory to give.")
