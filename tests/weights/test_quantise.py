import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode.weights.formats import (
    BF16,
    FLOATS,
    FP16,
    INT4,
    INT6,
    INT8,
    INT16,
    ROTATED_INT8,
    Format,
)
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Rows, all_finite


@settings(derandomize=True, deadline=None)
@given(
    format=st.sampled_from([INT8, INT4]),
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

    levels = np.arange(-127, 128) if format == INT8 else np.arange(-8, 8)
    assert np.isin(rows.values, levels).all()
    scales = rows.scales.astype(np.float64).repeat(32, axis=1)[:, :inputs]
    error = abs(rows.values * scales - values)
    least = abs(levels * scales[..., None] - values[..., None]).min(axis=-1)
    assert (error <= least + 1e-4 * abs(scales)).all()
    # Only int4 clips, where it pays, and never because float16 made the scale too small.
    clipped = np.isin(rows.values, (-8, 7)) & (format == INT4)
    assert (error <= abs(scales) * np.where(clipped, 2.6, 0.5001)).all()


@given(seed=st.integers(0, 99), spread=st.sampled_from([0, 1, 3]))
def test_no_int4_block_is_worse_than_with_its_peak_at_the_end_of_the_range(seed, spread):
    random = np.random.default_rng(seed)
    values = random.standard_t(5, (50, 32)).astype(np.float32)
    gains = random.lognormal(0, spread, 32).astype(np.float32)
    costs = gains**2 + 0.01 * (gains**2).mean()
    step = np.take_along_axis(values, abs(values).argmax(1, keepdims=True), 1) / -8
    usual = np.square((values / step).round().clip(-8, 7) * step - values) @ costs
    ours = np.square(convert(values, INT4, gains).floats() - values) @ costs
    rounded_scale = 2.0**-11 * np.sqrt(np.square(values) @ costs)  # it is stored in float16
    assert (np.sqrt(ours) <= np.sqrt(usual) + rounded_scale).all()
    assert ours.sum() < 0.97 * usual.sum()


@pytest.mark.parametrize(
    ("format", "noise"), [(INT16, 2e-4), (ROTATED_INT8, 0.007), (INT6, 0.024)], ids=str
)
@given(seed=st.integers(0, 99), magnitude=st.integers(-6, 12), offset=st.sampled_from([0, 5]))
def test_an_outlier_or_an_offset_costs_wide_blocks_nothing(format, noise, seed, magnitude, offset):
    values = np.random.default_rng(seed).normal(offset, 1, (20, 320)) * 2.0**magnitude
    values[:, ::64] *= 1 if offset else 20
    values[0] = 0
    found = convert(values.astype(np.float32), format).floats()
    assert not found[0].any()
    assert np.linalg.norm(found - values) < noise * np.linalg.norm(values)


@pytest.mark.parametrize("gains", [[0, 0, 0], [0, 0, 1e38], [1e-44, 0, -1e-44]])
def test_extreme_gains_lose_no_input(gains):
    values = np.array([[2, -0.5, 0.25]], np.float32)
    rows = convert(values, INT4, np.array(gains, np.float32))
    np.testing.assert_array_equal(rows.floats(), values)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("format", "steps"), [(INT8, 127), (INT4, 8)])
def test_the_largest_magnitude_takes_the_end_of_the_range(format, steps, sign):
    rows = convert(sign * np.array([[steps / 4, -0.5, 0.25]], np.float32), format)
    direction = sign if format == INT8 else -1
    assert rows.values.tolist() == [[direction * steps, direction * -2, direction]]
    assert rows.scales.tolist() == [[sign * direction / 4]]


@pytest.mark.parametrize(("format", "dtype"), [(FP16, torch.half), (BF16, torch.bfloat16)])
def test_floats_round_as_in_torch(format, dtype):
    values = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    ours = convert(values.numpy(), format).values.astype(np.float32)
    np.testing.assert_array_equal(ours, values.to(dtype).float())


@pytest.mark.parametrize(
    ("format", "value"),
    [(FP16, 7e4), (BF16, 3.4e38), (INT8, 1e7), (INT4, -6e5), (ROTATED_INT8, 3e38), (INT6, 3e38)],
)
def test_overflow_is_an_error(format, value):
    with pytest.raises(OverflowError):
        convert(np.tile(np.float32([1, value]), (1, 32)), format)


@pytest.mark.parametrize("dtype", [format.dtype for format in FLOATS])
def test_all_finite(dtype):
    assert all_finite(np.array([0, -65000, 1e-7], dtype))
    for value in (np.inf, -np.inf, np.nan):
        assert not all_finite(np.array([1, value], dtype))


def test_floats_take_off_each_groups_zero_point():
    format = Format("integer", 4, group=2, scale_bits=32, zero_point=True)
    rows = Rows(
        format, np.int8([[1, 2, 3, 4, 5]]), np.float32([[1, 10, 0.5]]), np.int8([[1, -1, 7]])
    )
    assert rows.floats().tolist() == [[0, 1, 40, 50, -1]]
