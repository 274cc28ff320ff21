"""Graphs of fused operators, against ONNX Runtime on the same files."""

import numpy as np
import pytest
from fused import original_logits, write
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rewrites import divergence, ids, note, rewritten

from kvdecode import runtime
from kvdecode.graphs.manifest import Manifest
from kvdecode.loading import load

GREEDY = {"ignore_eos": True, "temperature": 0}


def assert_alike(llm, folder, tokens, tolerance=1e-3):
    expected = original_logits(folder, tokens)
    np.testing.assert_allclose(llm.logits(tokens), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("bits", [4, 8])
def test_values_and_scales_are_unchanged(bits, block, zero_points, tmp_path):
    """Scales rounded to 16 bits would be several times as far off."""
    folder = write(tmp_path, bits=bits, block=block, zero_points=zero_points, windows=(-1,))
    with rewritten(folder) as llm:
        assert llm.stats().precision == f"int{bits}"
        expected = original_logits(folder, ids(40))
        assert np.std(llm.logits(ids(40)) - expected) < 2e-4 * expected.std()


@settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {
            "bits": st.sampled_from([4, 8]),
            "block": st.sampled_from([16, 32, 128]),
            "zero_points": st.booleans(),
            "scales": st.sampled_from([np.float16, np.float32]),
            "packed": st.booleans(),
            "width": st.integers(5, 16).map(lambda n: 8 * n),
            "mlp_width": st.integers(33, 150),
            "vocab_size": st.integers(200, 250),
        }
    )
)
@example({"bits": 4, "tied": True, "width": 64})
@example({"bits": 8, "tied": True, "width": 64, "zero_points": True})
def test_rounded_inputs_cost_at_most_twice_as_much(tmp_path_factory, form):
    folder, tokens = write(tmp_path_factory.mktemp("export"), accuracy_level=4, **form), ids(200)
    exact = original_logits(folder, tokens)
    own = divergence(exact, original_logits(folder, tokens, exact=False))
    with rewritten(folder) as llm:
        assert divergence(exact, llm.logits(tokens)) <= max(2 * own, 1e-6)


@pytest.mark.parametrize("bits", [0, 4])
def test_sixteen_bits(bits, tmp_path):
    with rewritten(folder := write(tmp_path, bits=bits, dtype=np.float16)) as llm:
        assert_alike(llm, folder, ids(200), 3e-2)


def test_scales_are_narrowed_only_if_that_is_exact(tmp_path):
    def size(scales):
        folder = write(tmp_path / scales.__name__, bits=4, scales=scales)
        return Manifest.read(load(folder, runtime.Options(device="cpu")).files[-1]).weight_bytes

    assert size(np.float16) < 0.95 * size(np.float32)


@pytest.mark.parametrize("packed", [True, False])
def test_windows_that_the_probe_cannot_see(packed, tmp_path):
    folder = write(tmp_path, windows=(2047, -1, 130), length=4096, cap=3.0, packed=packed)
    with rewritten(folder) as llm:
        assert_alike(llm, folder, ids(2100))


@pytest.mark.parametrize("packed", [True, False])
def test_longrope_that_the_probe_cannot_see(packed, tmp_path):
    folder = write(tmp_path, bits=4, switch=160, length=131072, packed=packed)
    with rewritten(folder, max_length=512) as llm:
        assert llm.stats().precision == "int4", "the rotary tables are not weights"
        for length in (160, 161, 300):
            assert_alike(llm, folder, ids(length))
        tokens = ids(157)
        for token in llm.generate(tokens, max_tokens=6, **GREEDY).token_ids:
            assert token == original_logits(folder, tokens)[-1].argmax()
            tokens.append(token)


def test_other_bits_are_left_as_they_are(tmp_path):
    assert "have 2 bits" in note(write(tmp_path, bits=2))
