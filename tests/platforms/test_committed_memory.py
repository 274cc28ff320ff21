"""Windows counts memory that may be touched against one limit for all programs."""

import ctypes
import struct
import sys
from pathlib import Path

import pytest
from portable import IS_WINDOWS, STORED

from kvdecode import LLM

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="it keeps no such count")


def committed():
    if not IS_WINDOWS:
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [span.split("-") for span, access, *_ in maps if access.startswith("rw")]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)
    total, address, region = 0, 0, ctypes.create_string_buffer(48)  # MEMORY_BASIC_INFORMATION
    while ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, len(region)):
        size, state = struct.unpack_from("24xQI", region)
        total, address = total + size * (state == 0x1000), address + size
    return total


@pytest.mark.parametrize("name", ["bf16", "layers-qwen3_next", "export"])
def test_kv_memory_is_committed_only_as_it_is_used(name):
    options = {"rewrite": False, "threads": 1}
    LLM(STORED / name, **options).close()
    before = committed()
    with LLM(STORED / name, kv_memory="4GiB", **options) as llm:
        assert len(llm.generate([3] * 100, max_tokens=40, ignore_eos=True).token_ids) == 40
        assert llm.stats().kv_bytes > 3 << 30
        assert committed() - before < 1 << 28
