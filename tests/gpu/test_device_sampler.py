"""The CUDA sampling kernel against the CPU's sampler: compiled for the CPU, and on a GPU."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samplers import sampler

from kvdecode import DeviceError, RequestError, _core
from kvdecode.runtime import NO_TOKEN, UNSOUND, cuda_kernels, library, logprobs
from kvdecode.runtime.sampler import BanAt, NoRepeat, PhraseBias

HERE = Path(__file__).parent
INF = math.inf
masks = st.lists(st.sampled_from([0, 255]) | st.integers(0, 255), min_size=1).map(np.uint8)


def natively(logits, samplers):
    return [
        one.draw(row) if row.min() < row.max() < INF else UNSOUND
        for row, one in zip(logits, samplers, strict=True)
    ]


@st.composite
def batches(draw):
    rows, vocab = draw(st.integers(1, 6)), draw(st.sampled_from([2, 5, 37, 300, 3000]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    logits = random.standard_normal((rows, vocab), np.float32) * draw(st.sampled_from([1, 5]))
    if draw(st.booleans()):
        logits = logits.round()
    logits[random.random(logits.shape) < draw(st.sampled_from([0, 0.3]))] = -INF
    token = st.integers(0, min(vocab - 1, 20))
    phrase = st.tuples(st.lists(token, min_size=1, max_size=2), st.sampled_from([-INF, 4]))
    rules = st.lists(
        st.builds(PhraseBias, st.lists(phrase))
        | st.builds(NoRepeat, st.integers(1, 3))
        | st.builds(BanAt, st.integers(0, 2), st.lists(token)),
        max_size=2,
    )
    optional = {
        "rules": rules,
        "yielding_rules": rules,
        "prompt": st.lists(token),
        "generated": st.lists(token),
        "temperature": st.sampled_from([0, 1e-40, 0.3, 1.7, 1e29]),
        "top_k": st.sampled_from([1, 2, 3, 20, vocab, 2**31]),
        "top_p": st.sampled_from([1e-9, 0.31, 0.5, 0.93]),
        "min_p": st.sampled_from([0.05, 0.5, 1]),
        "repetition_penalty": st.sampled_from([1e-29, 0.5, 1.3]),
        "presence_penalty": st.sampled_from([-1, 0.6]),
        "frequency_penalty": st.sampled_from([-0.3, 2]),
        "logit_bias": st.dictionaries(token, st.sampled_from([-INF, -2, 3, 1e29])),
        "min_tokens": st.integers(0, 5),
        "stop_ids": st.lists(token),
        "mask": masks,
        "logprobs": st.sampled_from([0, 1, 4, 1500]),
    }
    chosen = st.fixed_dictionaries({}, optional=optional)
    return logits, [sampler(seed=int(random.integers(2**63)), **draw(chosen)) for _ in range(rows)]


def crowd(rows=64, vocab=5000):
    """Coarse logits, as a 16-bit model gives, so that most cuts fall among equal tokens."""
    logits = (np.random.default_rng(0).standard_normal((rows, vocab), np.float32) * 4).round()
    kinds = [
        {"temperature": 0},
        {"temperature": 3},
        {"temperature": 9, "top_k": 40},
        {"temperature": 3, "top_p": 0.4},
        {"temperature": 3, "min_p": 0.2},
        {"prompt": range(0, vocab, 2), "repetition_penalty": 2},
    ]
    return logits, [sampler(seed=row, **kinds[row % len(kinds)]) for row in range(rows)]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """A device whose runtime and driver are stand-ins, which run the kernels' source on the CPU."""
    built = tmp_path_factory.mktemp("lazy") / "lazy_cuda.so"
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    sources = [HERE / "kernels_on_cpu.cpp", HERE / "lazy_cuda.cpp"]
    subprocess.run(
        ["c++", *flags, "-I", HERE.parents[1] / "csrc", *sources, "-o", built], check=True
    )
    library.start()
    return lambda: _core.cuda_gpu(0, built, built)


@pytest.fixture(scope="module", params=["cpu", "cupy"])
def gpu(request):
    if request.param == "cpu":
        device = request.getfixturevalue("emulated")()
        device.load_kernels(b"any")
        return device
    try:
        cuda_kernels.cuda.prepare_alone()
    except DeviceError as error:
        pytest.skip(str(error))
    pytest.importorskip("cupy", reason="CuPy comes with the cuda12 and cuda13 extras")
    return cuda_kernels.open_alone()


def assert_as_native(gpu, logits, samplers):
    on_device = _core.GpuLogits(gpu, logits)
    expected = natively(logits, samplers)
    for _ in range(2):  # A draw leaves the logits as they were.
        assert on_device.draw(samplers) == expected
    for row, one, token in zip(logits, samplers, expected, strict=True):
        if (drawn := one.drawn_logprobs) and token >= 0:
            logprob, best = logprobs(row, token, len(drawn) - 1)
            assert drawn[0] == (token, pytest.approx(logprob, abs=1e-5))
            assert dict(drawn[1:]) == pytest.approx(dict(best), abs=1e-5)
            values = [value for _, value in drawn[1:]]
            assert values == sorted(values, reverse=True)


@settings(max_examples=200)
@given(batches())
def test_it_draws_the_native_tokens(gpu, batch):
    assert_as_native(gpu, *batch)


def test_a_large_batch_with_bad_rows(gpu):
    logits, samplers = crowd()
    logits[2, 4321], logits[3, 17], logits[4] = np.nan, INF, 0
    assert_as_native(gpu, logits, samplers)


@pytest.mark.parametrize("spread", [1e-4, 0.02, 3, 100])
@pytest.mark.parametrize("is_coarse", [False, True])
def test_a_real_vocabulary(gpu, spread, is_coarse):
    """Logits that nearly or exactly tie take the selection through each of its digits."""
    kinds = [
        {"top_k": 50, "top_p": 0.9, "logprobs": 20},
        {"top_k": 70_000},
        {"top_p": 0.5},
        {"top_k": 5000, "top_p": 0.01, "mask": np.full(17_000, 0b1010, np.uint8)},
        {"temperature": 50, "top_p": 0.95, "min_p": 0.01},
    ]
    logits = np.random.default_rng(1).standard_normal((len(kinds), 150_001), np.float32)
    logits = (logits.round() if is_coarse else logits) * np.float32(spread)
    assert_as_native(gpu, logits, [sampler(seed=i, **kind) for i, kind in enumerate(kinds)])


@pytest.mark.parametrize("chosen", [{"top_k": 3}, {"top_p": 2.5 / 3000}])
def test_the_cut_is_exact_among_equal_tokens(gpu, chosen):
    logits = np.zeros((60, 3001), np.float32)
    logits[:, 0], logits[:, 2] = -INF, -0.0
    samplers = [sampler(seed=seed, **chosen) for seed in range(len(logits))]
    assert set(_core.GpuLogits(gpu, logits).draw(samplers)) == {1, 2, 3}


@pytest.mark.parametrize("chosen", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.1}])
def test_a_bad_row_spoils_only_itself(gpu, chosen):
    rows = [[0, np.nan, 1], [0, INF, 1], [2, 2, 2], [-INF] * 3, [0, 1, -INF], [0, 1, -INF]]
    samplers = [sampler(**chosen) for _ in rows]
    samplers[4] = sampler(logit_bias={0: -INF}, min_tokens=1, stop_ids=[1], **chosen)
    tokens = _core.GpuLogits(gpu, np.array(rows, np.float32)).draw(samplers)
    assert tokens == [*[UNSOUND] * 4, NO_TOKEN, 1]


def test_only_the_results_come_to_the_host(gpu):
    logits = _core.GpuLogits(gpu, crowd(3)[0])
    samplers, before = [sampler(), sampler(logprobs=2), sampler(logprobs=0)], gpu.downloaded
    logits.draw(samplers)
    assert gpu.downloaded - before == 5 * 8
    assert [len(one.drawn_logprobs) for one in samplers] == [0, 3, 1]
    samplers[1].accept(0)
    assert samplers[1].drawn_logprobs == []


@given(batches(), masks)
def test_a_mask_is_a_bias_of_minus_infinity(batch, mask):
    """It may be shorter or longer than the vocabulary, as a draft model's can differ."""
    row = batch[0][0]
    allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
    bias = dict.fromkeys(set(range(len(row))) - set(allowed), -INF)
    for chosen in ({"temperature": 0}, {"top_k": 3}, {"top_p": 0.8}):
        masked, biased = sampler(mask=mask, **chosen), sampler(logit_bias=bias, **chosen)
        assert masked.draw(row) == biased.draw(row)


def test_an_edit_cannot_reach_the_next_row(gpu):
    with pytest.raises(RequestError, match="no token 3"):
        _core.GpuLogits(gpu, np.eye(3, dtype=np.float32)).draw([sampler(logit_bias={3: 1.0})] * 3)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_nvrtc_compiles_it(capability):
    pytest.importorskip("cupy")
    image = cuda_kernels.compiled(capability)
    assert image.startswith(b"\x7fELF")
    assert all(name in image for name in (b".text.sample_rows", b".text.copy_runs"))


@pytest.fixture
def loading(emulated, monkeypatch, tmp_path):
    """Loads the kernels onto a new device, and counts the times that they were compiled."""
    compiles = []
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "cupy", np)
    monkeypatch.setattr(cuda_kernels, "compiled", lambda it: compiles.append(it) or b"image")

    def load(capability=(9, 0)):
        cuda_kernels.load(device := emulated(), capability, "libcudart.so.13")
        return device.has_kernels, len(compiles)

    return load


@pytest.mark.filterwarnings("error")
def test_it_is_compiled_once_for_each_kind_of_gpu(loading, monkeypatch):
    assert [loading(), loading(), loading((8, 6))] == [(True, 1), (True, 1), (True, 2)]
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert loading() == (False, 2)


def test_a_kernel_that_fails_or_is_wrong_is_not_used(loading, monkeypatch):
    real = _core.GpuLogits
    monkeypatch.setattr(_core, "GpuLogits", lambda gpu, rows: real(gpu, rows[:, ::-1].copy()))
    with pytest.warns(UserWarning, match="other tokens than the CPU"):
        assert not loading()[0]
    monkeypatch.setattr(cuda_kernels, "compiled", lambda _: Path("no libnvrtc").read_bytes())
    with pytest.warns(UserWarning, match="no libnvrtc"):
        assert not loading((8, 0))[0]
