"""An export whose results follow a run's length is right past its switch, or is held within it."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from switching_exports import LENGTHS, LIMIT, SHORT, SWITCHES, write

from kvdecode import LLM, ContextOverflowError, ModelError, RequestError, SamplingParams

LONGROPE = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8}

pytestmark = pytest.mark.filterwarnings("ignore:.*has no KV cache")


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(64, size=count).tolist()


def load(folder, **options):
    return LLM(folder, device="cpu", threads=1, **options)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=3e-3, rtol=0)


def assert_fresh(llm, whole, *lengths):
    """Each step of each sequence in one batch gives what a whole run on its ids gives."""
    prompts, seen = [ids(n, seed) for seed, n in enumerate(lengths)], [[] for _ in lengths]
    params = [
        SamplingParams(max_tokens=3, logits_processor=lambda _, row, s=s: s.append(row.copy()))
        for s in seen
    ]
    for prompt, done, rows in zip(prompts, llm.generate_batch(prompts, params), seen, strict=True):
        assert_close(rows, [whole(prompt + done.token_ids[:i])[-1] for i in range(3)])


def assert_followed(folder, whole):
    assert abs(whole(ids(SHORT + 1))[:SHORT] - whole(ids(SHORT))).max() > 1, "it must switch"
    with load(folder) as llm:
        assert llm.stats().max_length == LIMIT
        assert_fresh(llm, whole, 70, SHORT - 1, LIMIT - 9)
        assert_fresh(llm, whole, SHORT + 40, 90)  # These find the pages of the other side.


def assert_held(folder, whole, length=SHORT):
    with load(folder) as llm:
        assert llm.stats().max_length == length
        assert_fresh(llm, whole, length - 3, 70)
        with pytest.raises(ContextOverflowError, match=f"held to {length} tokens.*LongRoPE"):
            llm.generate(ids(length + 1))
    with pytest.raises(RequestError, match=f"held to {length} tokens.*LongRoPE.*checkpoint"):
        load(folder, max_length=length + 1)


@pytest.mark.parametrize(
    "switch",
    [
        "reversed",
        "if",
        "clip",
        "scaled",
        "computed bound",
        "table",
        "any position",
        "scale alone",
        "table of positions",
        "tail's size",
        "tail's sum",
    ],
)
def test_a_switch_in_any_form(tmp_path, switch):
    assert_followed(tmp_path, write(tmp_path, switch))


@pytest.mark.parametrize(
    "length",
    [
        "final position",
        "top position",
        "mask width",
        "mask sum",
        "whole mask's sum",
        "cache size",
        "new tokens",
        "input",
    ],
)
def test_a_switch_on_any_length(tmp_path, length):
    assert_followed(tmp_path, write(tmp_path, length=length))


@pytest.mark.parametrize("files", ["two", "merged", "uncached"])
def test_a_switch_in_any_decoder(tmp_path, files):
    assert_followed(tmp_path, write(tmp_path, "if", "mask width", files=files))


def test_a_switch_among_nodes_in_no_order(tmp_path):
    whole, model = write(tmp_path), onnx.load(tmp_path / "model.onnx")
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "model.onnx")
    assert_followed(tmp_path, whole)


def test_a_switch_inside_a_function(tmp_path):
    whole, model = write(tmp_path), onnx.load(tmp_path / "model.onnx")
    text = '<domain: "local", opset_import: ["": 17]> Over (a, b) => (c) { c = Greater(a, b) }'
    model.functions.append(onnx.parser.parse_function(text))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    test = next(node for node in model.graph.node if node.op_type == "Greater")
    test.op_type, test.domain = "Over", "local"
    onnx.save(model, tmp_path / "model.onnx")
    assert_followed(tmp_path, whole)


@pytest.mark.parametrize("files", ["one", "uncached"])
def test_scores_and_rewinds(tmp_path, files):
    whole, tokens = write(tmp_path, files=files), ids(SHORT + 20)
    with load(tmp_path) as llm, llm.context() as context:
        assert_close(llm.logits(tokens), whole(tokens))
        context.append(tokens)
        assert_close(context.logits(), whole(tokens)[-1])
        context.rewind(SHORT)
        assert_close(context.logits(), whole(tokens[:SHORT])[-1])


def test_a_switch_among_the_lengths_that_are_probed(tmp_path):
    whole = write(tmp_path, bound=12)
    with load(tmp_path) as llm:
        assert llm._loop.runner.signature.continues_with_many
        assert_fresh(llm, whole, 4, 11, LIMIT - 9)


def test_a_switch_beyond_the_default_length(tmp_path):
    whole = write(tmp_path, bound=4200, config=None)
    with load(tmp_path, max_length=4300) as llm:
        assert_close(llm.logits(ids(4201))[-1], whole(ids(4201))[-1])


@pytest.mark.parametrize(("length", "batches"), [("mask sum", True), ("whole mask's sum", False)])
def test_short_sequences_share_a_batch_unless_it_would_be_long(tmp_path, length, batches):
    whole = write(tmp_path, length=length)
    with load(tmp_path, max_length=SHORT) as llm:
        assert llm._loop.runner.signature.batches == batches
        assert_fresh(llm, whole, 200, 200, 200)


@pytest.mark.parametrize(
    "form",
    [
        {"switch": "dynamic"},
        {"switch": "dynamic", "length": "mask width", "files": "merged", "config": None},
        {"switch": "dynamic behind a test"},
        {"switch": "three sides"},
        {"switch": "a band"},
        {"files": "two", "then": "none"},
        {"files": "two", "then": "scale alone"},
        {"files": "two", "switch": "none", "then": "where"},
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_held(tmp_path, form):
    assert_held(tmp_path, write(tmp_path, **form))


def test_a_switch_that_no_whole_run_takes_is_held(tmp_path):
    assert_held(tmp_path, write(tmp_path, length="past alone"), SHORT + 1)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": LONGROPE, "original_max_position_embeddings": SHORT},
        {"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": SHORT}},
        {"rope_scaling": {"type": "dynamic"}, "max_position_embeddings": SHORT},
    ],
    ids=str,
)
def test_a_switch_that_was_lost_in_tracing_is_held(tmp_path, config):
    whole = write(tmp_path, "none", config=config)
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"context_length": LIMIT}}))
    assert_held(tmp_path, whole)


def test_a_switch_that_is_left_to_a_provider_is_held(tmp_path):
    options = {"provider_options": [{"webgpu": {"multiRotaryCacheConcatOffset": str(SHORT)}}]}
    config = {"model": {"decoder": {"session_options": options}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert_held(tmp_path, write(tmp_path, "none"))


def test_a_stated_switch_that_is_followed_is_not_held(tmp_path):
    config = {"rope_scaling": LONGROPE, "original_max_position_embeddings": SHORT}
    assert_followed(tmp_path, write(tmp_path, config=config | {"max_position_embeddings": LIMIT}))


@pytest.mark.parametrize(
    ("form", "words"),
    [({"switch": "drift"}, "every length"), ({"length": "sum of positions"}, "cannot be found")],
)
def test_what_has_no_safe_length_is_refused(tmp_path, form, words):
    write(tmp_path, **form)
    with pytest.raises(ModelError, match=f"as more are fed.*{words}"):
        load(tmp_path)


@pytest.mark.parametrize("switch", ["same on both sides", "head size", "window"])
def test_a_number_that_is_no_switch_costs_nothing(tmp_path, switch):
    yarn = {"rope_type": "yarn", "original_max_position_embeddings": 64}
    config = {"max_position_embeddings": LIMIT, "rope_scaling": yarn}
    whole = write(tmp_path, switch, config=config)
    with load(tmp_path) as llm:
        signature = llm._loop.runner.signature
        assert (signature.max_length, signature.switch, signature.batches) == (
            LIMIT,
            None,
            True,
        )
        assert_fresh(llm, whole, SHORT - 1, LIMIT - 9)


@settings(max_examples=15)
@given(
    st.sampled_from([name for name in SWITCHES if name != "drift"]),
    st.sampled_from([name for name in LENGTHS if name not in ("sum of positions", "past alone")]),
    st.sampled_from(["one", "two", "merged", "uncached"]),
    st.integers(20, 300).map(lambda half: 2 * half),
)
def test_whatever_length_is_allowed_is_right(tmp_path_factory, switch, length, files, bound):
    folder = tmp_path_factory.mktemp("export")
    whole = write(folder, switch, length, files=files, bound=bound)
    with load(folder) as llm:
        most = llm.stats().max_length
        assert most in (bound, LIMIT)
        assert_fresh(llm, whole, most - 3, min(bound - 1, most - 3), 9)
