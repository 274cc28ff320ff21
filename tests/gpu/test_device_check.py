"""The check at first use, on a real device. tests/check has its faults and its ladder."""

import shutil

import pytest
from checkpoints import GPU_LLAMA, tiny_llama
from device_pairs import load

from kvdecode import DeviceError, loading, runtime
from kvdecode.graphs.manifest import WEIGHTS_FILE

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("KVDECODE_CHECK", "1")


def audited(folder, device):
    trials = []
    loaded = loading.load(folder, runtime.Options(device=device), audit=trials)
    loaded.runner.close()
    return loaded, trials


def test_a_wrong_build_gives_way_to_another_form(device, models, tmp_path):
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    loaded, (trial,) = audited(folder, device)
    assert (len(trial.phases), trial.fault) == (5, None)
    assert trial.replays >= 10

    path = loaded.files[0] / WEIGHTS_FILE
    with path.open("r+b") as weights:
        weights.write(bytes(path.stat().st_size // 2))
    with pytest.warns(UserWarning, match="in the shared form|without fused operators"):
        load(folder, device, max_batch=8).close()


def test_an_overflow_is_found_at_load(device, tmp_path):
    model = tiny_llama(tmp_path, **GPU_LLAMA)
    model.model.norm.weight *= 100
    model.lm_head.weight *= 1000
    model.save_pretrained(tmp_path)
    with pytest.raises(DeviceError, match="does not compute"):
        load(tmp_path, device, "shared", capture=False, precision="fp16")


def test_an_export_agrees(device, exports):
    _, (trial,) = audited(exports["multi-head"], device)
    assert (len(trial.phases), trial.fault) == (5, None)
