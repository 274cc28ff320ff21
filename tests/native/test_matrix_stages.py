"""The stages over packed matrices, against numpy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from quantised_rows import random_rows
from scipy.linalg import hadamard
from scipy.special import expit, ndtr
from small_graphs import STEP, load, lookup, matrix, run

from kvdecode import _core
from kvdecode.graphs.cpu_packing import fuse
from kvdecode.weights.formats import (
    ASYMMETRIC_INT4,
    FOREIGN,
    FP8,
    FP32,
    INT4,
    INT6,
    INT8,
    INT16,
    MXFP4,
    PRECISIONS,
    ROTATED_INT8,
)
from kvdecode.weights.quantise import LONGEST_OCTET, convert
from kvdecode.weights.rows import Rows, combined, padded

OWN = [*PRECISIONS.values(), INT8, INT16]
FORMATS = [format for format in OWN if format.is_float] + sorted(FOREIGN - {FP8, MXFP4}, key=repr)
FORMATS += [replace(format, ordered=True) for format in (INT4, ASYMMETRIC_INT4)]
ACTIVATIONS = {
    "none": lambda x: x,
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}
EPSILON = 1e-2
ROTATION = hadamard(64) * [(-1) ** bin(i & i >> 3).count("1") for i in range(64)] / 8


def stored(values, format):
    """Rows of about these values' size. Foreign formats take every integer and zero point."""
    if format in OWN:
        return convert(values, format)
    return random_rows(format, values.shape, abs(values).mean(), values.view("u4")[0])


def widened(rows):
    if not rows.format.rotated:
        return rows.floats().astype(np.float64)
    values = rows.values * rows.scales.astype(np.float64).repeat(64, axis=1)
    return (values.reshape(-1, 64) @ ROTATION).reshape(values.shape)


def as_int8_blocks(x, format):
    """What quantised kernels see of their input. csrc/kernels/prepared.h gives the rule."""
    blocks = padded(x, 1, format.group).reshape(len(x), -1, format.group)
    is_limited = (format.bits > 4 or format.grid == "nl4") and _core.instruction_set() == "avx2"
    pairs = [blocks[..., 0::2] + blocks[..., 1::2]] if is_limited else []
    sizes = abs(np.concatenate([blocks, *pairs], axis=2))
    peaks = np.maximum(sizes.max(axis=2, keepdims=True), np.float32(1e-30))
    levels = np.rint(blocks * (np.float32(127) / peaks))
    return (levels * peaks.astype(np.float64) / 127).reshape(len(x), -1)[:, : x.shape[1]]


def linear(path, x, parts, *, threads=1, residual=None, **fields):
    """A runner that projects the rows of `x`. Two `parts` are a gate and an up."""
    gated, outputs = len(parts) == 2, len(parts[0].values)
    stages = [lookup(x)]
    if residual is not None:
        stages, fields = [*stages, lookup(residual)], fields | {"residual": -2}
    fields |= matrix(combined(parts, lambda arrays: fuse(arrays, gated))) | {"outputs": outputs}
    stages.append({"kind": "project", "input": -1, "epsilon": EPSILON, "gated": gated, **fields})
    return load(path / "linear.onnx", stages, outputs, len(x), threads)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 300), st.integers(1, 200)),
    activation=st.sampled_from(list(ACTIVATIONS)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    threads=st.integers(1, 3),
)
def test_linear_matches_numpy_and_rows_ignore_their_neighbours(
    tmp_path, isa, format, sizes, activation, flags, threads
):
    (count, inputs, outputs), (gated, biased, adds) = sizes, flags
    rng = np.random.default_rng(sizes)
    x = normal(rng, count, inputs)
    parts = [stored(normal(rng, outputs, inputs) / inputs**0.5, format) for _ in range(1 + gated)]
    biases = [normal(rng, outputs) * biased for _ in parts]
    residual = normal(rng, count, outputs) if adds else None

    order = parts[0].order if format.ordered else np.arange(inputs)
    seen = as_int8_blocks(x[:, order], format)[:, np.argsort(order)] if format.is_integer else x
    sums = [seen @ widened(part).T + b for part, b in zip(parts, biases, strict=True)]
    expected = ACTIVATIONS[activation](sums[0]) * (sums[1] if gated else 1)
    expected += residual if adds else 0

    vectors = {"bias": padded(fuse(biases, gated), 16)} if biased else {}
    given = {"threads": threads, "residual": residual, **vectors}
    runner = linear(tmp_path, x, parts, activation=activation, **given)
    result = run(runner, range(count))
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    for height in range(1, min(count, 8)):
        np.testing.assert_array_equal(run(runner, range(count)[-height:]), result[-height:])


@pytest.mark.parametrize(
    ("format", "noise"), [(INT16, 2e-4), (ROTATED_INT8, 0.012), (INT6, 0.009)], ids=str
)
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(st.integers(1, 110), st.integers(1, 2600), st.integers(16, 150)),
    threads=st.integers(1, 3),
)
def test_wide_blocks_match_numpy_and_rows_ignore_their_neighbours(
    tmp_path, isa, format, noise, sizes, threads
):
    """`noise` is for rounding the inputs, one of which is an outlier, beside their length."""
    (count, inputs, outputs), rng = sizes, np.random.default_rng(sizes)
    inputs += -inputs % (format.group or 1)
    x, rows = normal(rng, count, inputs), stored(normal(rng, outputs, inputs), format)
    x[:, 0] *= 30
    runner = linear(tmp_path, x, [rows], threads=threads)
    result = run(runner, range(count))
    errors = (result - x @ widened(rows).T) / np.linalg.norm(x, axis=1, keepdims=True)
    assert np.sqrt(np.square(errors).mean()) < noise
    for height in range(1, min(count, 11)):
        np.testing.assert_array_equal(run(runner, range(count)[-height:]), result[-height:])


@pytest.mark.parametrize(
    ("format", "tolerance"), [(INT16, 1e-3), (ROTATED_INT8, 0.03), (INT6, 0.03)], ids=str
)
def test_inputs_that_line_up_with_the_weights_do_not_overflow(tmp_path, isa, format, tolerance):
    rng = np.random.default_rng(0)
    values = np.sign(normal(rng, 64, 1024)) * (rng.random((64, 1024)) < rng.random((64, 1)) + 0.1)
    values[:2] = [[1], [-1]]
    if format.rotated:
        values = (values.reshape(-1, 64) @ ROTATION).reshape(values.shape)
    rows = stored(values.astype(np.float32), format)
    x = widened(rows).astype(np.float32)
    result = run(linear(tmp_path, x, [rows]), range(len(x)))
    np.testing.assert_allclose(result.diagonal(), np.square(x).sum(axis=1), rtol=tolerance)
    if format == ROTATED_INT8:
        octets = np.square(rows.values, dtype=float).reshape(-1, 4, 8, 2).sum(axis=(1, 3))
        assert 0.95 * LONGEST_OCTET < np.sqrt(octets.max()) <= LONGEST_OCTET


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("width", [2, 16, 45, 96])
def test_norms_match_numpy(tmp_path, isa, norm, width):
    rng = np.random.default_rng(width)
    x = normal(rng, 7, width) + 3
    x[0] = 0
    vectors = {"norm_weight": normal(rng, width), "norm_bias": normal(rng, width)}
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64) * (norm == "layer")
    scaled = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + EPSILON)

    identity = [Rows(FP32, np.eye(width, dtype=np.float32))]
    runner = linear(tmp_path, x, identity, norm=norm, **vectors)
    expected = scaled * vectors["norm_weight"] + vectors["norm_bias"]
    np.testing.assert_allclose(run(runner, range(7)), expected, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(tmp_path, isa, activation):
    x = np.geomspace(1e-6, 1e12, 300, dtype=np.float32)
    x = np.concatenate([-x, np.zeros(1, np.float32), x])[:, None]
    runner = linear(tmp_path, x, [Rows(FP32, np.ones((1, 1), np.float32))], activation=activation)
    expected = ACTIVATIONS[activation](x.astype(np.float64))
    np.testing.assert_allclose(run(runner, range(len(x))), expected, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize(("format", "ends"), [(INT8, (-127, 127)), (INT4, (-8, 7))])
def test_the_largest_integers_do_not_saturate(tmp_path, isa, format, ends):
    pairs = [[63.5, 63.5], [-63.5, -63.5], [127, -127], [127, 0], [0, -127]]
    x = np.tile(np.array(pairs, np.float32), 32)
    values = np.array([[ends[0]] * 64, [ends[1]] * 64, ends * 32], np.int8)
    runner = linear(tmp_path, x, [Rows(format, values, np.ones((3, 2), np.float16))])
    expected = as_int8_blocks(x, format) @ values.T
    np.testing.assert_allclose(run(runner, range(5)), expected, rtol=1e-6)


@pytest.mark.parametrize("format", [*FORMATS[3:], ROTATED_INT8, INT6], ids=str)
def test_a_second_pass_all_but_keeps_the_inputs(tmp_path, isa, format):
    rng = np.random.default_rng(0)
    inputs = 64 if format.rotated else 83
    x, rows = normal(rng, 15, inputs), stored(normal(rng, 50, inputs) / 9, format)
    runner = linear(tmp_path, x, [replace(rows, format=replace(format, passes=2))])
    result = run(runner, range(15))
    np.testing.assert_allclose(result, x @ widened(rows).T, atol=3e-4 if format.rotated else 2e-4)
    np.testing.assert_array_equal(run(runner, [3]), result[3:4])


@pytest.mark.parametrize("format", [*OWN, FORMATS[-1]], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_reaches_its_own_row_and_no_other(tmp_path, isa, format, activation):
    rng = np.random.default_rng(0)
    inputs = 64 if format.rotated else 40
    x = normal(rng, 40, inputs)
    np.fill_diagonal(x[1:], np.nan)
    parts = [stored(normal(rng, 20, inputs), format)]
    result = run(linear(tmp_path, x, parts, activation=activation), range(40))
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1:]).all()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_embed_gives_the_stored_rows(tmp_path, format):
    rows = stored(normal(np.random.default_rng(0), 37, 70), format)
    embed = {"kind": "embed", "ids": STEP["ids"], **matrix(rows)}
    runner = load(tmp_path / "embed.onnx", [embed], 70, 37, 2)
    np.testing.assert_array_equal(run(runner, range(37)), rows.floats())


@pytest.mark.parametrize("format", [INT16, ROTATED_INT8, INT6], ids=str)
def test_embed_undoes_wide_scales_and_rotations(tmp_path, format):
    rows = stored(normal(np.random.default_rng(0), 37, 128), format)
    embed = {"kind": "embed", "ids": STEP["ids"], **matrix(rows)}
    result = run(load(tmp_path / "embed.onnx", [embed], 128, 37, 2), range(37))
    np.testing.assert_allclose(result, widened(rows), atol=1e-6)
    np.testing.assert_allclose(rows.floats(), widened(rows), atol=1e-6)
