"""Faults are injected into a stand-in for a GPU, which is the CPU's runner under another name."""

import json
import shutil
import warnings
from contextlib import closing
from dataclasses import asdict, replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from checkpoints import add_tokenizer, tiny_llama
from gpu_families import ALL

from kvdecode import LLM, DeviceError, ModelError, loading, runtime
from kvdecode.check import ladder, numpy_reference
from kvdecode.cli import model_check
from kvdecode.cli.options import ModelOptions
from kvdecode.files import locate
from kvdecode.files.cache import forget
from kvdecode.graphs import prepare
from kvdecode.graphs.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def garble(logits):
    logits[:] = np.roll(logits, 1, axis=-1)


def overflow(rows, logits, seen):
    logits[-1, 100] = np.inf


def not_a_number(rows, logits, seen):
    if len(rows) > 1:
        logits[0, 7] = np.nan


def stale_replay(rows, logits, seen):
    if all(len(row.tokens) == 1 for row in rows):
        logits[:] = seen.setdefault(len(rows), logits.copy())


def stale_pages(rows, logits, seen):
    if len(rows) == len(logits) == 1 and seen.setdefault(1, rows[0].pages[0]) != rows[0].pages[0]:
        garble(logits)


def wrong_in_batch(rows, logits, seen):
    if len(rows) == len(logits) > 1:
        logits[-1] = logits[0]


def wrong_from_32(rows, logits, seen):
    if len(rows[0].tokens) >= 32:
        logits += np.random.default_rng(0).normal(0, 0.15 * logits.std(), logits.shape)


def wrong_at_a_page(rows, logits, seen):
    if rows[0].position == 32 or (len(rows) == 3 and rows[2].position == 32):
        garble(logits[0 if rows[0].position == 32 else 2])


def failing_step(rows, logits, seen):
    if len(rows) > 1:
        raise ModelError("an illegal memory access")


class StandIn:
    """It has a `fault` with all settings but those that are `cured`."""

    def __init__(self, folder, patch):
        self.folder, self.fault, self.cured = folder, None, lambda _: False
        self.opened, self.runners, self.steps, self.references = [], [], 0, 0
        self.versions = {"driver": "1"}
        self.device = runtime.Device("cuda:0", SimpleNamespace(free_memory=lambda: None), True)
        self._open_built, self._reference = runtime.open_built, numpy_reference.reference
        patch.setattr(runtime, "open_built", self._open)
        patch.setattr(numpy_reference, "reference", self._count)
        patch.setattr(ladder, "versions", lambda _: self.versions)
        patch.setattr(model_check, "versions", lambda _: self.versions)
        patch.setattr(model_check, "rated_bandwidth", lambda _: 1e11)
        patch.setattr(
            runtime, "open_device", lambda name: runtime.Device() if name == "cpu" else self.device
        )

    def load(self, device="cuda", **arguments):
        self.opened, self.steps = [], 0
        with LLM(self.folder, device=device, threads=1, speculate=None, **arguments) as llm:
            return llm.stats()

    def _count(self, *arguments):
        self.references += 1
        return self._reference(*arguments)

    def _open(self, folder, options, device, **_):
        assert not any(hasattr(runner, "native") for runner in self.runners), "two at once"
        built = prepare(locate(self.folder), "auto")
        runner = self._open_built(built, replace(options, kv_dtype="auto"))
        if device.gpu is None:
            return runner
        self.opened.append(device.settings)
        self.runners.append(runner)
        runner.device, runner.precision = device.name, Manifest.read(folder).precision
        step, seen = runner.step, {}

        def faulty(rows):
            self.steps += 1
            tokens, logits = step(rows), runner.logits[: sum(row.results for row in rows)]
            logits[:] = logits.astype(ml_dtypes.bfloat16)
            if self.fault and not self.cured(device):
                self.fault(rows, logits, seen)
            return tokens

        runner.step = faulty
        return runner


@pytest.fixture
def gpu(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    return StandIn(shutil.copytree(llama[0], tmp_path / "model"), monkeypatch)


def test_decoding_that_is_wrong_only_in_a_long_context_is_found(gpu):
    def wrong_when_split(rows, logits, seen):
        if len(rows[0].tokens) == 1 and rows[0].position >= 512:
            garble(logits)

    tiny_llama(gpu.folder, max_position_embeddings=1024)
    gpu.fault, gpu.cured = wrong_when_split, lambda device: not device.fused
    with pytest.warns(UserWarning, match="without fused operators, because.*long context"):
        gpu.load()


def test_a_sound_device_is_checked_once_and_shows_no_trace(gpu):
    checked = gpu.load()
    assert (gpu.opened, gpu.references) == ([runtime.GpuSettings()], 1)
    assert gpu.steps > 10
    assert asdict(gpu.load()) == asdict(checked)
    assert gpu.steps == 0

    gpu.versions = {"driver": "2"}
    gpu.load()
    assert (gpu.steps > 10, gpu.references) == (True, 1)


def test_other_weights_are_checked_again(gpu):
    gpu.load()
    ALL["llama"](gpu.folder, seed=1)
    gpu.load()
    assert (gpu.steps > 10, gpu.references) == (True, 2)


@pytest.mark.parametrize(
    ("fault", "cure", "said"),
    [
        (stale_replay, {"capture": False}, "without capture.*cached steps"),
        (stale_pages, {"capture": False}, "without capture.*repeated steps"),
        (not_a_number, {"fused": False}, "without fused operators.*NaN"),
        (failing_step, {"fused": False}, "without fused operators.*illegal memory"),
        (wrong_in_batch, {"form": "shared"}, "in the shared form.*ragged batch"),
        (wrong_at_a_page, {"form": "shared"}, "in the shared form.*one token's"),
        (overflow, {"dtype": "bf16"}, "in bf16.*infinity"),
        (
            wrong_from_32,
            {"capture": False, "fused": False, "form": "shared"},
            r"without capture and without fused operators and in the shared form.*\(prompt",
        ),
    ],
)
def test_a_fault_leads_to_the_setting_that_cures_it(gpu, fault, cure, said):
    gpu.fault, gpu.cured = fault, lambda it: all(getattr(it, k) == v for k, v in cure.items())
    with pytest.warns(UserWarning, match=said):
        assert gpu.load().device == "cuda:0"
    assert (gpu.opened[-1], gpu.references) == (runtime.GpuSettings(**cure), 1)
    if fault is overflow:
        assert len(gpu.opened) == 2
    with pytest.warns(UserWarning, match=said):
        gpu.load()
    assert (gpu.opened, gpu.steps) == ([runtime.GpuSettings(**cure)], 0)


def test_a_graph_that_does_not_load_is_a_fault_but_lack_of_memory_is_not(gpu, monkeypatch):
    def refuse(folder, options, device, **_):
        if device.fused:
            raise (DeviceError if "memory" in cause else ModelError)(cause)
        return gpu._open(folder, options, device)

    monkeypatch.setattr(runtime, "open_built", refuse)
    cause = "cuda:0 is out of memory."
    with pytest.raises(DeviceError, match=f"^{cause}"):
        gpu.load()
    cause = "no such kernel"
    with pytest.warns(UserWarning, match=f"without fused operators.*{cause}"):
        gpu.load()


@pytest.mark.parametrize("explicit", [{"precision": "fp16"}, {"kv_dtype": "fp16"}])
def test_a_type_that_was_asked_for_is_kept(gpu, explicit):
    gpu.fault, gpu.cured = overflow, lambda device: device.dtype == "bf16"
    with pytest.raises(DeviceError, match="prompt: the logits hold NaN or infinity"):
        gpu.load(**explicit)


def test_a_device_that_nothing_cures_is_left_and_tried_again(gpu):
    gpu.fault = wrong_in_batch
    with pytest.raises(DeviceError, match=r"ragged batch.*also wrong.*without capture"):
        gpu.load()
    with pytest.warns(UserWarning, match="ragged batch.*Running on the CPU"):
        assert gpu.load("auto").device == "cpu"
    gpu.fault = None
    assert gpu.load("auto").device == "cuda:0"


def test_the_check_can_be_turned_off(gpu):
    gpu.fault, gpu.device = overflow, replace(gpu.device, checks=False)
    assert (gpu.load().device, gpu.steps) == ("cuda:0", 0)


def test_a_pass_in_a_small_cache_does_not_vouch_for_a_large_one(gpu):
    gpu.fault = wrong_from_32
    gpu.load(max_length=20)
    with pytest.raises(DeviceError, match="prompt"):
        gpu.load()


@pytest.mark.parametrize(
    "sizes", [{"max_length": 1}, {"max_length": 33}, {"max_batch": 1}, {"kv_memory": 40_000}]
)
def test_it_keeps_to_the_runners_limits(gpu, sizes):
    gpu.load(**sizes)
    assert gpu.steps


@pytest.mark.parametrize("damage", ["cut", "altered"])
def test_damaged_notes_are_made_again(gpu, tmp_path, damage):
    gpu.load()
    for path in (tmp_path / "cache").glob("*.note"):
        note = json.loads(path.read_text())
        if "logits" in note:
            note["logits"] = note["logits"][400:] + note["logits"][:400]
        elif "settings" in note:
            note["settings"]["form"] = "static"
        path.write_text(json.dumps(note)[: 20 if damage == "cut" else None])
    gpu.load()
    assert (gpu.opened, gpu.references) == ([runtime.GpuSettings()], 2)


def test_without_a_reference_it_runs_and_says_so(gpu, monkeypatch):
    def short(*_):
        raise MemoryError

    monkeypatch.setattr(numpy_reference, "reference", short)
    for _ in range(2):
        with pytest.warns(UserWarning, match="no memory. It runs on cuda:0 unchecked"):
            gpu.load()


@pytest.mark.parametrize("by_doctor", [True, False])
def test_a_verdict_can_be_cleared(gpu, by_doctor):
    gpu.fault, gpu.cured = stale_replay, lambda device: not device.capture
    with pytest.warns(UserWarning, match="without capture"):
        gpu.load()
    gpu.fault = None
    if by_doctor:
        assert model_check.run(str(gpu.folder), ModelOptions(device="cuda"))["passed"]
    else:
        forget(str(gpu.folder.resolve()))
    gpu.load()
    assert gpu.opened == [runtime.GpuSettings()]


def test_the_doctor_distrusts_an_earlier_pass(gpu):
    gpu.load()
    gpu.fault, gpu.cured = stale_replay, lambda device: not device.capture
    facts = model_check.run(str(gpu.folder), ModelOptions(device="cuda"))
    assert not facts["passed"]
    assert model_check.lines(facts)["Result"] == [
        "FAILED as asked, but right on cuda:0 without capture"
    ]

    gpu.cured = lambda _: False
    facts = model_check.run(str(gpu.folder), ModelOptions(device="cuda"))
    assert (facts["speed"], model_check.lines(facts)["Result"]) == (None, ["FAILED"])
    with pytest.raises(DeviceError, match="cached steps"):
        gpu.load()


def test_the_doctor_sees_a_leak(gpu):
    free = iter(range(1 << 40, 0, -(1 << 24)))
    gpu.device.gpu.free_memory = lambda: next(free)
    facts = model_check.run(str(gpu.folder), ModelOptions(device="cuda"))
    assert (facts["memory"]["flat"], facts["memory"]["device_growth_bytes"]) == (False, 3 << 24)


def audit(folder, **arguments):
    trials, options = [], runtime.Options(device="cpu", threads=1)
    with warnings.catch_warnings(action="ignore"):
        loaded = loading.load(folder, options, audit=trials, **arguments)
    with closing(loaded.runner):
        (trial,) = trials
    assert len(trial.phases) == 5
    return max(each.worst for each in trial.phases)


@pytest.mark.parametrize(
    "name", ["gpt2", "gemma4_text", "granitemoehybrid", "qwen3_next", "partial longrope"]
)
def test_the_reference_is_what_the_cpu_computes(name, tmp_path):
    ALL[name](tmp_path)
    add_tokenizer(tmp_path)
    assert audit(tmp_path) < 2e-3
    audit(tmp_path, precision="int4")


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("genai-phi3-int4", True),
        ("optimum-merged-gpt2", True),
        ("optimum-llama-fp16", False),
        ("genai-phi4-longrope", False),
        ("static-cache", False),
        ("stacked-kv-misdeclared", False),
    ],
)
def test_an_export_has_a_reference(request, name, rewrite):
    assert audit(request.config.rootpath / "tests/exports/data" / name, rewrite=rewrite) < 0.1
