import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode.builder.matrix import FLOATS, all_finite
from kvdecode.builder.quantise import convert


@settings(derandomize=True, deadline=None)
@given(
    format=st.sampled_from(["int8", "int4"]),
    inputs=st.integers(1, 100),
    magnitude=st.integers(-40, 15),
    seed=st.integers(0, 99),
)
def test_each_value_takes_the_nearest_step_of_the_stored_scale(format, inputs, magnitude, seed):
    values = np.random.default_rng(seed).normal(0, 2.0**magnitude, (5, inputs)).astype(np.float32)
    values[0] = 0
    before = values.copy()
    rows = convert(values, format)
    np.testing.assert_array_equal(values, before)
    assert (rows.values.dtype, rows.scales.dtype) == (np.int8, np.float16)

    levels = np.arange(-127, 128) if format == "int8" else np.arange(-8, 8)
    assert np.isin(rows.values, levels).all()
    scales = rows.scales.astype(np.float64).repeat(32, axis=1)[:, :inputs]
    error = abs(rows.values * scales - values)
    least = abs(levels * scales[..., None] - values[..., None]).min(axis=-1)
    assert (error <= least + 1e-4 * abs(scales)).all()
    # No scale is so small that it clips, beyond int4's missing +8.
    assert (error <= abs(scales) * np.where(rows.values == 7, 1.5, 0.5001)).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("format", "steps"), [("int8", 127), ("int4", 8)])
def test_the_largest_magnitude_takes_the_end_of_the_range(format, steps, sign):
    rows = convert(sign * np.array([[steps / 4, -0.5, 0.25]], np.float32), format)
    direction = sign if format == "int8" else -1
    assert rows.values.tolist() == [[direction * steps, direction * -2, direction]]
    assert rows.scales.tolist() == [[sign * direction / 4]]


@pytest.mark.parametrize(("format", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_floats_round_as_in_torch(format, dtype):
    values = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    ours = convert(values.numpy(), format).values.astype(np.float32)
    np.testing.assert_array_equal(ours, values.to(dtype).float())


@pytest.mark.parametrize(
    ("format", "value"), [("fp16", 7e4), ("bf16", 3.4e38), ("int8", 1e7), ("int4", -6e5)]
)
def test_overflow_is_an_error(format, value):
    with pytest.raises(OverflowError):
        convert(np.array([[1, value]], np.float32), format)


@pytest.mark.parametrize("dtype", FLOATS.values())
def test_all_finite(dtype):
    assert all_finite(np.array([0, -65000, 1e-7], dtype))
    for value in (np.inf, -np.inf, np.nan):
        assert not all_finite(np.array([1, value], dtype))
