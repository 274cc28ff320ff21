"""A graph that was altered is either understood with its alteration, or runs as it is."""

import shutil

import numpy as np
import pytest
from fused import original_logits, write
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from rewrites import Editor, ids, note
from traced import export

from kvdecode import LLM
from kvdecode.exports.rewriting import building

_AFTER_200_TOKENS = """
    late = Constant<value = int64 {200}>()
    total = Size(attention_mask)
    is_late = Greater(total, late)
"""


def assert_faithful(folder, length=230):
    """Returns the runner's name."""
    tokens = ids(length)
    expected = original_logits(folder, tokens)
    with LLM(folder, device="cpu", threads=1) as llm:
        np.testing.assert_allclose(llm.logits(tokens), expected, atol=2e-3, rtol=0)
        return llm.stats().runner


def clipped(editor):
    # No token of the probe comes near this bound.
    editor.append(editor.nodes("MatMul")[2], "m = Constant<value = float {-50}>() y = Max(x, m)")


def steered(editor):
    values = ", ".join(["0"] * 71 + ["0.5"])
    editor.append(
        editor.nodes("MatMul")[4], f"v = Constant<value = float[72] {{{values}}}>() y = Add(x, v)"
    )


def one_token_is_special(editor):
    editor.append(
        editor.nodes("Gather")[1],
        """id = Constant<value = int64 {202}>() axes = Constant<value = int64[1] {2}>()
        is = Equal(input_ids, id) where = Unsqueeze(is, axes)
        other = Neg(x) y = Where(where, other, x)""",
    )


def scaled_in_long_sequences(editor):
    text = """one = Constant<value = float {1}>() two = Constant<value = float {2}>()
        factor = Where(is_late, two, one) y = Mul(x, factor)"""
    editor.append(editor.nodes("MatMul")[-1], _AFTER_200_TOKENS + text)


def one_late_position_turns_otherwise(editor):
    def flip(table):
        return table * np.where(np.arange(len(table)) == 210, -1, 1)[:, None]

    editor.change(editor.nodes("GroupQueryAttention")[0].input[8], flip)


def interleaved(editor):
    editor.set(editor.nodes("GroupQueryAttention")[1], rotary_interleaved=1)


def smoothed(editor):
    editor.set(editor.nodes("GroupQueryAttention")[0], smooth_softmax=1)


def another_epsilon(editor):
    editor.set(editor.nodes("SkipSimplifiedLayerNormalization")[1], epsilon=1e-6)


def biased_head(editor):
    values = ", ".join(["0"] * 202 + ["-9"])
    editor.append(
        editor.nodes("MatMul")[-1], f"v = Constant<value = float[203] {{{values}}}>() y = Add(x, v)"
    )


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (clipped, "Max node"),
        (one_token_is_special, "Equal node"),
        (scaled_in_long_sequences, "a scale or a slice in its layers changes"),
        (one_late_position_turns_otherwise, "rotary angles of layer 0"),
        (interleaved, "turns neighbouring dimensions"),
        (smoothed, "softmax is smoothed"),
        (another_epsilon, "different epsilons"),
        (biased_head, "without a bias"),
    ],
)
def test_what_is_not_understood_runs_as_it_is(alter, reason, tmp_path):
    with Editor(folder := write(tmp_path)) as editor:
        alter(editor)
    assert (text := note(folder)).startswith("Not rewritten: ") and reason in text
    assert assert_faithful(folder) != "paged"


def test_an_added_vector_is_a_bias(tmp_path):
    with Editor(folder := write(tmp_path)) as editor:
        steered(editor)
    assert assert_faithful(folder) == "paged"


@pytest.mark.parametrize("form", [{}, {"bits": 4}, {"bits": 4, "accuracy_level": 4}])
def test_the_probe_catches_a_wrong_reading(form, tmp_path, monkeypatch):
    def misread(program):
        decoder = recover(program)
        decoder.vectors["layers.1.mlp_norm.weight"] *= 1.05
        return decoder

    recover = building.recover
    monkeypatch.setattr(building, "recover", misread)
    measure = "a KL divergence of" if "accuracy_level" in form else "logits that differ by"
    assert note(write(tmp_path, **form)).startswith(f"Not rewritten: the probe showed {measure}")


@pytest.fixture(scope="module")
def traced(llama, tmp_path_factory):
    return export(llama[1], tmp_path_factory.mktemp("traced"))


_CHANGES = [
    "y = Neg(x)",
    "y = Abs(x)",
    "c = Constant<value = float {1.0001}>() y = Mul(x, c)",
    "c = Constant<value = float {0.5}>() y = Mul(x, c)",
    "c = Constant<value = float {0.1}>() y = Add(x, c)",
    "y = Add(x, x)",
    "y = Tanh(x)",
]


@settings(max_examples=12)
@given(st.data())
def test_any_change_is_kept_without_help_from_the_probe(traced, tmp_path_factory, data):
    folder = shutil.copytree(traced, tmp_path_factory.mktemp("altered"), dirs_exist_ok=True)
    with Editor(folder) as editor:
        kinds = ("MatMul", "Sigmoid", "Neg", "Sqrt", "Softmax", "Cos", "Sin")
        nodes = editor.nodes(data.draw(st.sampled_from(kinds)))
        node = nodes[data.draw(st.integers(0, len(nodes) - 1))]
        editor.append(node, data.draw(st.sampled_from(_CHANGES)))
    assume(np.isfinite(original_logits(folder, ids(230))).all())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building.Probe, "compare", lambda *_: (True, "nothing"))
        assert_faithful(folder)
