"""The kernels as a wheel's own compiler made them. For this machine's, see tests/kernels/run."""

import platform
import subprocess
from pathlib import Path

import pytest
from portable import IS_WINDOWS

from kvdecode import _core


@pytest.fixture
def build(request):
    if (folder := request.config.getoption("--wheel-build")) is None:
        pytest.skip("it needs --wheel-build")
    return Path(folder)


def test_each_instruction_set_agrees_with_the_portable_one(build):
    program, sets = build / f"compare_kernels{'.exe' * IS_WINDOWS}", _core.instruction_sets()
    said = subprocess.check_output([program, *sets], text=True)
    assert said.splitlines() == [f"{name}: ok" for name in sets]


def test_the_fast_kernels_were_built_and_are_found(build):
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    assert {"portable", "neon_dot" if is_arm else "avx2"} <= set(_core.instruction_sets())
