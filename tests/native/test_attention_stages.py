"""Paged attention with rotary positions, against numpy in float64."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.special import softmax
from small_graphs import PAST, STEP, load, lookup, run

TOKENS = 290
PAGES = [7, 2, 11, 0, 5, 9, 3, 10, 1, 8]


def rotated(x, frequencies):
    """Turn [tokens, heads, size], whose first and second runs of dimensions make the pairs."""
    pairs = len(frequencies)
    angles = np.arange(len(x), dtype=np.float32)[:, None, None] * frequencies
    turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles.astype(float))
    return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], axis=-1)


def reference(qkv, heads, kv_heads, scale, frequencies, dtype, window=TOKENS, score_cap=None):
    q, k, v = np.split(qkv.reshape(len(qkv), heads + 2 * kv_heads, -1), [heads, -kv_heads], axis=1)
    q, k = rotated(q, frequencies), rotated(k, frequencies)
    k, v = (np.repeat(x.astype(dtype), heads // kv_heads, axis=1).astype(float) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    if score_cap:
        scores = score_cap * np.tanh(scores / score_cap)
    seen = np.tri(len(qkv), dtype=bool) & ~np.tri(len(qkv), k=-window, dtype=bool)
    weights = softmax(np.where(seen, scores, -np.inf), axis=-1)
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(qkv), -1)


def attention(path, qkv, heads, kv_heads, size, scale, frequencies, dtype, **fields):
    rotary = {"ids": STEP["positions"], "first_ids": np.zeros(1, np.int32)}
    fields |= {"heads": heads, "kv_heads": kv_heads, "head_size": size, "scale": scale}
    fields |= {name: STEP[name] for name in ("row_starts", "page_table")}
    fields |= {"past_lengths": STEP["past_length"], "past": PAST, "present": 1}
    stages = [
        lookup(qkv),
        {"kind": "rotary", "frequencies": frequencies[None], **rotary},
        {"kind": "attend", "qkv": -1, "angles": -2, **fields},
    ]
    cache = (
        dtype,
        12,
        (kv_heads, 2, 32 * (size + -size % 16 + {"int16": 2, "int8": 4}.get(dtype, 0))),
    )
    runner = load(path / "attention.onnx", stages, heads * size, len(qkv), 2, cache)
    for page in range(12):
        runner.page(0, page)[:] = 0xFF  # NaN as any float
    return runner


def in_any_pieces(runner):
    cuts = [0, 1, 31, 32, 33, 127, 128, 129, 135, 163, 166, 250, 255, 257, 258, TOKENS]
    pieces = [run(runner, range(a, b), a, PAGES) for a, b in pairwise(cuts)]
    whole = run(runner, range(TOKENS), 0, PAGES)
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    return whole


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "scale"),
    [
        (1, 1, 1, 0, 1.0),
        (6, 2, 18, 9, 0.3),
        (7, 1, 64, 8, 0.125),
        (50, 1, 8, 4, 0.4),
        (2, 2, 80, 0, 5.0),
        (1, 1, 512, 256, 0.05),
    ],
)
def test_attention_matches_numpy_in_any_pieces(
    tmp_path, isa, dtype, heads, kv_heads, size, pairs, scale
):
    rng = np.random.default_rng(size)
    qkv = rng.standard_normal((TOKENS, (heads + 2 * kv_heads) * size), np.float32)
    frequencies = rng.random(pairs, np.float32)
    runner = attention(tmp_path, qkv, heads, kv_heads, size, scale, frequencies, dtype)

    whole = in_any_pieces(runner)
    # A rotated key that falls near a tie may round to the other neighbour in 16 bits.
    tolerance = 5e-4 if dtype == "float16" and pairs else 1e-4
    expected = reference(qkv, heads, kv_heads, scale, frequencies, dtype)
    np.testing.assert_allclose(whole, expected, atol=tolerance)
    for page in set(range(12)) - set(PAGES):
        assert np.isnan(runner.page(0, page).view(dtype)).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [("int16", 1e-3), ("int8", 0.06)])
@pytest.mark.parametrize(
    ("heads", "size", "fields"),
    [(1, 1, {}), (3, 18, {"window": 37}), (7, 64, {}), (2, 80, {"score_cap": 1.5}), (1, 512, {})],
)
def test_a_cache_of_integers_matches_numpy_in_any_pieces(
    tmp_path, isa, dtype, tolerance, heads, size, fields
):
    rng = np.random.default_rng(size)
    qkv = rng.standard_normal((TOKENS, (heads + 2) * size), np.float32)
    common = size**-0.5, rng.random(size // 4, np.float32)
    gains = np.exp2(rng.integers(0, 2, (1, size))).astype(np.float32)
    runner = attention(tmp_path, qkv, heads, 1, size, *common, dtype, key_gains=gains, **fields)
    expected = reference(qkv, heads, 1, *common, "float64", **fields)
    np.testing.assert_allclose(in_any_pieces(runner), expected, atol=tolerance)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_equal_values_do_not_overflow_a_sum_of_integers(tmp_path, isa, dtype):
    qkv = np.zeros((TOKENS, 3, 256), np.float32)
    qkv[:, :2], qkv[:, 2, 0] = 1, 7
    runner = attention(tmp_path, qkv.reshape(TOKENS, -1), 1, 1, 256, 1.0, np.zeros(0, "f4"), dtype)
    np.testing.assert_allclose(in_any_pieces(runner), qkv[:, 2], rtol=3e-3)


@pytest.mark.parametrize("window", [1, 2, 5, 16, 37, 128, 129, 257])
@pytest.mark.parametrize(("heads", "fields"), [(1, {}), (5, {"score_cap": 1.5})])
def test_a_window_and_a_cap_match_numpy_in_any_pieces(tmp_path, isa, window, heads, fields):
    rng = np.random.default_rng(window)
    qkv = rng.standard_normal((TOKENS, (heads + 2) * 24), np.float32)
    common = 0.4, rng.random(4, np.float32), "float32"
    runner = attention(tmp_path, qkv, heads, 1, 24, *common, window=window, **fields)
    expected = reference(qkv, heads, 1, *common, window, **fields)
    np.testing.assert_allclose(in_any_pieces(runner), expected, atol=1e-4)


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_what_has_left_the_window_has_no_effect(tmp_path, isa, spoilt, dtype):
    qkv = np.random.default_rng(0).standard_normal((TOKENS, 4 * 16), np.float32)
    arguments = 2, 1, 16, 0.3, np.zeros(0, np.float32), dtype
    expected = in_any_pieces(attention(tmp_path, qkv, *arguments, window=37))
    qkv[:130] = spoilt
    actual = in_any_pieces(attention(tmp_path, qkv, *arguments, window=37))
    np.testing.assert_array_equal(actual[166:], expected[166:])
    assert not np.isfinite(actual[165]).any()
