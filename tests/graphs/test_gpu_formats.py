"""Weights that were quantised elsewhere, in the GPU graphs, on ONNX Runtime's CPU kernels."""

from dataclasses import replace

import numpy as np
import pytest
from checkpoints import GPU_LLAMA, tiny, tiny_llama
from quantised_rows import build_quantised, by_module
from test_gpu_graph import IDS, load, run, widened

from kvdecode import LLM
from kvdecode.weights.formats import ASYMMETRIC_INT4, FOREIGN, FP8, INT4, Q4_K, Q5_0, Q6_K

ORDERED = replace(ASYMMETRIC_INT4, ordered=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its MLP ends in part of a block."""
    tiny_llama(folder := tmp_path_factory.mktemp("source"), tie_word_embeddings=True, **GPU_LLAMA)
    return folder


def products_if_right(source, folder, format_of):
    graph = load(build_quantised(source, folder / "kept", format_of))
    with LLM(build_quantised(source, folder / "floats", format_of, "fp32")) as llm:
        expected = llm.logits(IDS[0].tolist())
    [outputs] = run(widened(graph), [(0, IDS.size, 0)])
    errors = np.square(outputs["logits"][0] - expected).mean(axis=1) ** 0.5
    assert np.median(errors) < 0.004 * expected.std()  # Scales and vectors are fp16.
    return sum(node.op_type == "MatMulNBits" for node in graph.graph.node)


@pytest.mark.parametrize(
    "format", [*sorted(FOREIGN, key=repr), ORDERED, replace(INT4, ordered=True)], ids=str
)
def test_each_format_keeps_its_values_and_stays_quantised(source, tmp_path, format):
    expected = 0 if format == FP8 else 7 if format.minimum or format.zero_point else 9
    assert products_if_right(source, tmp_path, by_module(format)) == expected


@pytest.mark.parametrize(("value", "products"), [(Q6_K, 7), (None, 5), (ORDERED, 5)])
def test_unlike_matrices_are_stacked(source, tmp_path, value, products):
    assert products_if_right(source, tmp_path, by_module(Q4_K, value=value, gate=Q5_0)) == products


@pytest.mark.parametrize(("down", "products"), [(Q6_K, 4), (Q4_K, 4), (ORDERED, 2)])
def test_experts(tmp_path, down, products):
    tiny("qwen3_moe", tmp_path / "source", moe_intermediate_size=64, **GPU_LLAMA)
    format_of = by_module(expert_gate=Q4_K, expert_up=Q4_K, expert_down=down)
    assert products_if_right(tmp_path / "source", tmp_path, format_of) == products
