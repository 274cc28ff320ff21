"""The ops over packed matrices, against numpy in float64."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtr
from small_graphs import load, lookup, node, run

from kvdecode.builder.matrix import Rows, padded
from kvdecode.builder.packing import fuse, pack
from kvdecode.builder.quantise import convert

FORMATS = ["fp32", "fp16", "bf16", "int8", "int4"]
ACTIVATIONS = {
    "none": lambda x: x,
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}
EPSILON = 1e-2


def widened(rows):
    values = rows.values.astype(np.float64)
    if rows.scales is None:
        return values
    return values * np.repeat(rows.scales.astype(np.float64), 32, axis=1)[:, : values.shape[1]]


def as_int8_blocks(x):
    """What quantised kernels see of their input. csrc/kernels/linear.h gives the rule."""
    blocks = padded(x, 1, 32).reshape(len(x), -1, 32)
    sizes = abs(np.concatenate([blocks, blocks[..., 0::2] + blocks[..., 1::2]], axis=2))
    peaks = np.maximum(sizes.max(axis=2, keepdims=True), np.float32(1e-30))
    levels = np.rint(blocks * (np.float32(127) / peaks))
    return (levels * peaks.astype(np.float64) / 127).reshape(len(x), -1)[:, : x.shape[1]]


def linear(path, x, parts, format, *, threads=1, residual=None, vectors=None, **attributes):
    """A runner that applies one Linear to the rows of `x`. Two `parts` are a gate and an up."""
    gated, (outputs, inputs) = len(parts) == 2, parts[0].values.shape
    scales = None if parts[0].scales is None else fuse([part.scales for part in parts], gated)
    weights = pack(Rows(fuse([part.values for part in parts], gated), scales), format)
    embed, constants = lookup("x", x)
    nodes, constants = [embed], constants | {"weights": weights} | (vectors or {})
    names = [name if name in constants else "" for name in ("bias", "gain", "shift")]
    if residual is not None:
        embed, table = lookup("residual", residual)
        nodes, constants, names = [*nodes, embed], constants | table, [*names, "residual"]
    fields = {"norm": "none", "activation": "none", "epsilon": EPSILON, "gated": int(gated)}
    fields |= {"format": format, "inputs": inputs, "outputs": outputs, **attributes}
    nodes.append(node("Linear", ["x", "weights", *names], ["logits"], **fields))
    return load(path / "linear.onnx", nodes, constants, outputs, len(x), threads)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 130), st.integers(1, 200)),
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
    parts = [convert(normal(rng, outputs, inputs) / inputs**0.5, format) for _ in range(1 + gated)]
    biases = [normal(rng, outputs) * biased for _ in parts]
    residual = normal(rng, count, outputs) if adds else None

    seen = as_int8_blocks(x) if format.startswith("int") else x
    sums = [seen @ widened(part).T + bias for part, bias in zip(parts, biases, strict=True)]
    expected = ACTIVATIONS[activation](sums[0]) * (sums[1] if gated else 1)
    expected += residual if adds else 0

    vectors = {"bias": padded(fuse(biases, gated), 16)} if biased else {}
    given = {"threads": threads, "residual": residual, "vectors": vectors}
    runner = linear(tmp_path, x, parts, format, activation=activation, **given)
    result = run(runner, range(count))
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    for height in range(1, min(count, 8)):
        np.testing.assert_array_equal(run(runner, range(count)[-height:]), result[-height:])


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("width", [2, 16, 45, 96])
def test_norms_match_numpy(tmp_path, isa, norm, width):
    rng = np.random.default_rng(width)
    x = normal(rng, 7, width) + 3
    x[0] = 0
    vectors = {"gain": normal(rng, width), "shift": normal(rng, width)}
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64) * (norm == "layer")
    scaled = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + EPSILON)

    identity = [Rows(np.eye(width, dtype=np.float32))]
    runner = linear(tmp_path, x, identity, "fp32", vectors=vectors, norm=norm)
    expected = scaled * vectors["gain"] + vectors["shift"]
    np.testing.assert_allclose(run(runner, range(7)), expected, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(tmp_path, isa, activation):
    x = np.geomspace(1e-6, 1e12, 300, dtype=np.float32)
    x = np.concatenate([-x, np.zeros(1, np.float32), x])[:, None]
    runner = linear(tmp_path, x, [Rows(np.ones((1, 1), np.float32))], "fp32", activation=activation)
    expected = ACTIVATIONS[activation](x.astype(np.float64))
    np.testing.assert_allclose(run(runner, range(len(x))), expected, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize(("format", "ends"), [("int8", (-127, 127)), ("int4", (-8, 7))])
def test_the_largest_integers_do_not_saturate(tmp_path, isa, format, ends):
    pairs = [[63.5, 63.5], [-63.5, -63.5], [127, -127], [127, 0], [0, -127]]
    x = np.tile(np.array(pairs, np.float32), 32)
    values = np.array([[ends[0]] * 64, [ends[1]] * 64, ends * 32], np.int8)
    runner = linear(tmp_path, x, [Rows(values, np.ones((3, 2), np.float16))], format)
    np.testing.assert_allclose(run(runner, range(5)), as_int8_blocks(x) @ values.T, rtol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_reaches_its_own_row_and_no_other(tmp_path, isa, format, activation):
    rng = np.random.default_rng(0)
    x = normal(rng, 40, 40)
    np.fill_diagonal(x[1:], np.nan)
    parts = [convert(normal(rng, 20, 40), format)]
    result = run(linear(tmp_path, x, parts, format, activation=activation), range(40))
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1:]).all()


@pytest.mark.parametrize("format", FORMATS)
def test_embed_gives_the_stored_rows(tmp_path, format):
    rows = convert(normal(np.random.default_rng(0), 37, 70), format)
    embed = node("Embed", ["input_ids", "table"], ["logits"], format=format, inputs=70, outputs=37)
    runner = load(tmp_path / "embed.onnx", [embed], {"table": pack(rows, format)}, 70, 37, 2)
    np.testing.assert_array_equal(run(runner, range(37)), widened(rows))
