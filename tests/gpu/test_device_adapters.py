"""A batch on the device mixes adapters, and gives peft's logits."""

from dataclasses import replace

import pytest
from checkpoints import GPU_LLAMA, tiny_llama
from device_pairs import TOLERANCE, Recording, distance, ids, load
from request_adapters import folders, tune_each
from samplers import sampler

from kvdecode import DeviceError
from kvdecode.graphs import gpu_adapters
from kvdecode.runtime import Row


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    return folder / "base", tune_each(tiny_llama(folder / "base", **GPU_LLAMA), folder)


@pytest.mark.parametrize("form", ["paged", "shared"])
def test_a_batch_mixes_adapters(device, tuned, form):
    base, each = tuned
    recordings = {name: Recording(ids(5 + 11 * i, 0), 4 + i) for i, name in enumerate(each)}
    params = [replace(r.params, adapter=name) for name, r in recordings.items()]
    with load(base, device, form, adapters=folders(each)) as llm:
        llm.generate_batch([r.prompt for r in recordings.values()], params)
        session = llm._loop.runner.session
        assert session.operators_on_cpu() == set()
        assert session.captured_runs > 0 or not session.captures
    for name, r in recordings.items():
        expected = each[name].logits(r.prompt + r.tokens[:-1])[len(r.prompt) - 1 :]
        assert distance(r.rows, expected) < TOLERANCE


def test_one_adapter_is_merged_and_checked_at_first_use(device, tuned, monkeypatch):
    monkeypatch.setenv("KVDECODE_CHECK", "1")
    (base, each), prompt = tuned, ids(40, 0)
    with load(each["all"].folder, device, base=base) as llm:
        assert distance(llm.logits(prompt), each["all"].logits(prompt)) < TOLERANCE


def test_a_step_that_ran_ahead_serves_only_its_adapter(device, tuned):
    base, each = tuned
    with load(base, device, "paged", adapters=folders(each)) as llm:
        runner, greedy = llm._loop.runner, sampler(temperature=0)
        for adapter in (1, 2):
            (token,) = runner.step_ahead([Row([7], 0, [0], 1, greedy, adapter=1)])
            assert runner.is_ahead
            row = Row([token], 1, [0], 1, adapter=adapter)
            runner.step([row])
            ahead = runner.logits[:1].copy()
            runner.step([row])
            assert distance(ahead, runner.logits[:1]) < 1e-3


def test_the_first_use_check_covers_adapters(device, tuned, monkeypatch):
    base, each = tuned
    monkeypatch.setenv("KVDECODE_CHECK", "1")
    load(base, device, adapters=folders(each)).close()
    right = gpu_adapters._side_by_side

    def without_gains(*given):
        *rest, gains = right(*given)
        return *rest, gains**0

    monkeypatch.setattr(gpu_adapters, "_side_by_side", without_gains)
    with pytest.raises(DeviceError, match="rightly"):
        load(base, device, "shared", capture=False, adapters={"dora": each["dora"].folder})
