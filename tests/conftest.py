"""What every suite shares: no usage reports, a cache of its own, and two tiny models."""

import os
import shutil

import pytest
from hypothesis import settings

from kvdecode import _core
from kvdecode.runtime import library

# Set on import, because libraries read these as soon as a test module loads them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["KVDECODE_CHECK"] = "0"  # It would hide a GPU's faults behind safer settings.
# On a busy machine, spinning makes the references in torch many times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or torch takes a page fault every 4 KB

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--wheel-build", help="the wheel's CMake folder, made with KVD_CHECKS")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Builds never touch the user's cache, and no earlier run's build can hide a fault."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVDECODE_CACHE", str(folder))
        yield folder
    # Real models fill gigabytes, and pytest keeps its last three runs.
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama without a tokenizer, as (folder, transformers model). Change neither."""
    from checkpoints import tiny_llama

    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_llama(folder)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A tiny GPT-2 without a tokenizer, as (folder, transformers model). Change neither."""
    from checkpoints import tiny_gpt2

    folder = tmp_path_factory.mktemp("gpt2")
    return folder, tiny_gpt2(folder)


@pytest.fixture(params=_core.instruction_sets())
def isa(request):
    """Run a test on each instruction set that this CPU has."""
    library.start()
    before = _core.instruction_set()
    _core.choose_instruction_set(request.param)
    yield request.param
    _core.choose_instruction_set(before)
