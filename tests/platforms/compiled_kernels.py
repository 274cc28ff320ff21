"""Runs the program that KVD_CHECKS builds. Only suite.txt names this, since only it has one."""

import platform
import subprocess
from pathlib import Path

from kvdecode import _core


def test_each_instruction_set_agrees_with_the_portable_one():
    (program,) = Path(__file__).parents[1].glob("kernels/compare_kernels*")
    sets = _core.instruction_sets()
    said = subprocess.check_output([program, *sets], text=True)
    assert said.splitlines() == [f"{name}: ok" for name in sets]


def test_the_fast_kernels_were_built_and_are_found():
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    assert {"portable", "neon_dot" if is_arm else "avx2"} <= set(_core.instruction_sets())
