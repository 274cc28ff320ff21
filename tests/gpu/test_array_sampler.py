"""Sampling over the array API, against the native sampler."""

import contextlib
import ctypes
import math
import sys
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvdecode import DeviceError, RequestError
from kvdecode.runtime import NO_TOKEN, UNSOUND, Sampler, array_sampler, cuda
from kvdecode.runtime.array_sampler import cupy_sampler, draw
from kvdecode.runtime.sampler import BanAt, NoRepeat, PhraseBias

NEUTRAL = {
    "prompt": [],
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": {},
    "min_tokens": 0,
    "stop_ids": [],
    "seed": 0,
}
INF = math.inf
masks = st.lists(st.sampled_from([0, 255]) | st.integers(0, 255), min_size=1).map(np.uint8)


def sampler(generated=(), mask=None, **chosen):
    result = Sampler(**NEUTRAL | chosen)
    result.allow(mask)
    for token in generated:
        result.accept(token)
    return result


def natively(logits, samplers):
    return [
        one.draw(row) if row.min() < row.max() < INF else UNSOUND
        for row, one in zip(logits, samplers, strict=True)
    ]


@st.composite
def batches(draw):
    rows, vocab = draw(st.integers(1, 6)), draw(st.sampled_from([2, 5, 37, 300]))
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


@settings(max_examples=300)
@given(batches())
def test_numpy_draws_the_native_tokens(batch):
    logits, samplers = batch
    logits.flags.writeable = False
    assert draw(np, logits, samplers) == natively(logits, samplers)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(batches())
def test_only_the_standard_is_used_and_only_ids_are_read(monkeypatch, batch):
    """But for the two additions that the module names."""
    read = []

    def tolist(array):
        read.append(array.shape)
        return np.from_dlpack(array).tolist()

    def assign(array, key, value):
        key = key if isinstance(key, slice) else np.from_dlpack(key)
        array._array[key] = np.from_dlpack(value)

    kind = type(array_api_strict.asarray(0))
    monkeypatch.setattr(kind, "tolist", tolist, raising=False)
    monkeypatch.setattr(kind, "__setitem__", assign)
    for name in ("__bool__", "__int__", "__float__", "__index__", "__iter__"):
        monkeypatch.setattr(kind, name, lambda _: pytest.fail("a value was read"))
    logits, samplers = batch
    tokens = draw(array_api_strict, array_api_strict.asarray(logits), samplers)
    assert tokens == natively(logits, samplers)
    assert read == [(len(samplers),)]


@pytest.mark.parametrize("slab", [1, 25_000, 1 << 23])
def test_a_large_batch_in_slabs(monkeypatch, slab):
    monkeypatch.setattr(array_sampler, "_SLAB", slab)
    logits, samplers = crowd()
    assert draw(np, logits, samplers) == natively(logits, samplers)


@pytest.mark.parametrize("chosen", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.1}])
def test_a_bad_row_spoils_only_itself(chosen):
    rows = [[0, np.nan, 1], [0, INF, 1], [2, 2, 2], [-INF] * 3, [0, 1, -INF], [0, 1, -INF]]
    samplers = [sampler(**chosen) for _ in rows]
    samplers[4] = sampler(logit_bias={0: -INF}, min_tokens=1, stop_ids=[1], **chosen)
    assert draw(np, np.array(rows, np.float32), samplers) == [*[UNSOUND] * 4, NO_TOKEN, 1]


@given(batches(), masks)
def test_a_mask_is_a_bias_of_minus_infinity(batch, mask):
    """It may be shorter or longer than the vocabulary, as a draft model's can differ."""
    row = batch[0][0]
    allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
    bias = dict.fromkeys(set(range(len(row))) - set(allowed), -INF)
    for chosen in ({"temperature": 0}, {"top_k": 3}, {"top_p": 0.8}):
        assert sampler(mask=mask, **chosen).draw(row) == sampler(logit_bias=bias, **chosen).draw(
            row
        )


def test_an_edit_cannot_reach_the_next_row():
    with pytest.raises(RequestError, match="no token 3"):
        draw(np, np.eye(3, dtype=np.float32), [sampler(logit_bias={3: 1.0})] * 3)


def test_a_greedy_batch_takes_only_reductions():
    xp = SimpleNamespace(max=np.max, min=np.min, argmax=np.argmax, where=np.where)
    assert draw(xp, np.eye(3, dtype=np.float32), [sampler(temperature=0, top_k=2)] * 3) == [0, 1, 2]


class StandIn:
    """CuPy's names over numpy and host memory. It works only on device 1 and stream 77."""

    def __init__(self):
        self.current, self.views, self.failure = [], [], None
        self.cuda = SimpleNamespace(
            Device=lambda device: Scope(self.current, ("device", device)),
            UnownedMemory=lambda ptr, size, owner, device_id: (ptr, size, device_id),
            MemoryPointer=lambda memory, offset: (*memory, offset),
            Stream=SimpleNamespace(from_external=lambda it: self.stream(it.__cuda_stream__(), 1)),
        )

    def stream(self, handle, device):
        assert self.current == [("device", device)]
        return Scope(self.current, ("stream", handle))

    def ndarray(self, shape, dtype, memptr):
        address, size, device, offset = memptr
        assert device == 1
        memory = (ctypes.c_char * size).from_address(address)
        self.views.append(np.ndarray(shape, dtype, memory, offset))
        return self.views[-1]

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        assert self.current == [("device", 1), ("stream", (0, 77))]
        if self.failure:
            raise self.failure
        return getattr(np, name)


class Scope(contextlib.AbstractContextManager):
    def __init__(self, stack, entry):
        self.stack, self.entry = stack, entry

    def __enter__(self):
        self.stack.append(self.entry)

    def __exit__(self, *_):
        self.stack.pop()


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", StandIn())
    return sys.modules["cupy"]


def test_the_logits_are_wrapped_in_place_on_the_stream(stand_in):
    logits, samplers = crowd(12)
    sample = cupy_sampler(1, 77)
    assert sample(logits.ctypes.data, 5000, samplers) == natively(logits, samplers)
    assert np.shares_memory(stand_in.views[-1], logits)
    assert sample(0, 5000, []) == []
    assert stand_in.current == []


@pytest.mark.parametrize(
    ("failure", "message"), [(MemoryError(), "kv_memory"), (RuntimeError("bad address"), "address")]
)
def test_a_failure_on_the_device_is_a_device_error(stand_in, failure, message):
    logits, samplers = crowd(1)
    sample = cupy_sampler(1, 77)
    stand_in.failure = failure
    with pytest.raises(DeviceError, match=f"cuda:1.*{message}"):
        sample(logits.ctypes.data, 5000, samplers)


def test_a_broken_cupy_is_not_used(stand_in):
    stand_in.failure = OSError("no libnvrtc")
    with pytest.warns(UserWarning, match="no libnvrtc"):
        assert cupy_sampler(1, 77) is None
    stand_in.failure, stand_in.exp = None, np.zeros_like
    with pytest.warns(UserWarning, match="other tokens"):
        assert cupy_sampler(1, 77) is None


@pytest.mark.filterwarnings("error")
def test_no_cupy_is_no_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert cupy_sampler(0, 0) is None


@pytest.fixture(scope="module")
def on_gpu():
    if not cuda.has_gpu():
        pytest.skip("there is no NVIDIA GPU")
    cuda.prepare(0)
    cupy = pytest.importorskip("cupy", reason="CuPy comes with the cuda12 and cuda13 extras")
    stream = cupy.cuda.Stream(non_blocking=True)
    sample = cupy_sampler(0, stream.ptr)
    assert sample is not None

    def run(logits, samplers):
        with stream:
            array = cupy.asarray(logits)
        return sample(array.data.ptr, logits.shape[1], samplers)

    return run


@given(batches())
def test_cupy_draws_the_native_tokens(on_gpu, batch):
    assert on_gpu(*batch) == natively(*batch)


def test_cupy_on_a_large_batch_with_bad_rows(on_gpu):
    logits, samplers = crowd()
    logits[2, 4321], logits[3, 17], logits[4] = np.nan, INF, 0
    assert on_gpu(logits, samplers) == natively(logits, samplers)
