"""Weights that were quantised elsewhere keep their values, in a built folder and on the CPU."""

import json
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import tiny, tiny_llama
from quantised_rows import RandomlyQuantised, build_quantised, by_module

from kvdecode import LLM, ModelError
from kvdecode.files import locate
from kvdecode.weights import readers
from kvdecode.weights.formats import ASYMMETRIC_INT4, FOREIGN, FP8, IQ4_XS, Q2_K, Q4_K, Q5_0, Q6_K

IDS = list(range(3, 40))
ORDERED = replace(ASYMMETRIC_INT4, ordered=True)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP has a run and a half, and its other matrices part of a block."""
    folder = tmp_path_factory.mktemp("wide")
    tiny_llama(folder, hidden_size=48, intermediate_size=400, num_attention_heads=4)
    return folder


def assert_runs_as_its_floats(checkpoint, folder, format_of):
    """With a second pass, rounding the inputs hides no error."""

    def finely(name):
        format = format_of(name)
        return format and replace(format, passes=1 + format.is_integer)

    logits = []
    for precision in ("auto", "fp32"):
        with LLM(
            build_quantised(checkpoint, folder / precision, finely, precision), kv_dtype="fp32"
        ) as llm:
            logits.append(llm.logits(IDS))
    assert np.square(logits[0] - logits[1]).mean() ** 0.5 < 0.01 * logits[1].std()


@pytest.mark.parametrize("format", [*sorted(FOREIGN, key=repr), ORDERED], ids=str)
def test_a_built_folder_gives_back_every_value_and_runs_them(wide, tmp_path, format):
    format_of = by_module(format)
    given = RandomlyQuantised(readers.open_weights(locate(wide), "auto")[0], format_of, "auto")
    built, _ = readers.open_weights(
        locate(build_quantised(wide, tmp_path / "built", format_of)), "auto"
    )
    for name in ("layers.1.up.weight", "layers.0.down.weight"):
        assert built.format(name) == given.format(name)
        np.testing.assert_array_equal(*(it.rows(name, 3, 40).floats() for it in (built, given)))
    assert_runs_as_its_floats(wide, tmp_path, format_of)


@pytest.mark.parametrize(
    "formats",
    [
        {"value": Q6_K, "embedding": Q6_K, "down": Q5_0},
        {"key": None, "gate": IQ4_XS},
        {"query": ORDERED, "up": FP8, "head": Q2_K},
    ],
)
def test_matrices_that_are_usually_fused_may_differ(wide, tmp_path, formats):
    assert_runs_as_its_floats(wide, tmp_path, by_module(Q4_K, **formats))


@pytest.mark.parametrize("gate", [ORDERED, Q4_K])
def test_experts_are_quantised_and_their_router_is_widened(tmp_path, gate):
    tiny("qwen3_moe", tmp_path / "source")
    format_of = by_module(router=Q6_K, expert_gate=gate, expert_up=ORDERED, expert_down=ORDERED)
    assert_runs_as_its_floats(tmp_path / "source", tmp_path, format_of)


def test_only_another_precision_quantises_again(wide):
    floats, name = readers.open_weights(locate(wide), "auto")[0], "layers.0.up.weight"
    found = [
        RandomlyQuantised(floats, by_module(Q4_K, value=Q6_K), it)
        for it in ("auto", "int4", "int8")
    ]
    assert [(it.precision, it.format(name) == Q4_K) for it in found] == [
        ("int4", True),
        ("int4", True),
        ("int8", False),
    ]


@pytest.mark.parametrize("change", [{"bits": 7}, {"group": 0}, {"passes": 9}, {"minimum": False}])
def test_a_record_with_a_wrong_format_is_refused(wide, tmp_path, change):
    path = build_quantised(wide, tmp_path / "built", by_module(Q4_K)) / "kvdecode.json"
    record = json.loads(path.read_text())
    record["formats"]["layers.0.up.weight"] |= change
    path.write_text(json.dumps(record))
    with pytest.raises(ModelError, match="unknown format"):
        LLM(path.parent)
