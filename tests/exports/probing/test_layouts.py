"""Interfaces that no common exporter writes, each checked against the model that it came from."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from made_exports import HIDDEN, POSITIONS, VOCAB, WINDOW, Interface, edit, export

from kvdecode import LLM, ModelError, runtime
from kvdecode.loading import load

# Each has the interface, its runner, and whether it batches.
LAYOUTS = {
    "usual": (Interface(), "alternating", True),
    "int32, token types": (Interface(int32=True, token_types=True), "alternating", True),
    "sequence first": (Interface(tokens="sb", cache="tbhd"), "alternating", True),
    "unbatched": (Interface(tokens="s", cache="htd", mask=None), "alternating", False),
    "ids alone": (Interface(positions=None, mask=None), "alternating", False),
    "no positions": (Interface(positions=None, rotary=True), "alternating", False),
    "flat positions": (Interface(positions="flat", mask="bool3"), "alternating", False),
    "past length": (Interface(positions="scalar", mask=None), "alternating", False),
    "total length": (Interface(positions="total", rotary=True), "alternating", False),
    "inverted mask": (Interface(mask="inverted", cache="bthd"), "alternating", True),
    "float mask": (Interface(mask="float", cache="bhdt,bhtd"), "alternating", True),
    "blocking mask": (Interface(mask="blocked4", packing="stacked"), "alternating", True),
    "additive mask": (Interface(mask="additive4", packing="one"), "alternating", True),
    "open sizes": (Interface(open_sizes=True, cache="hbtd"), "alternating", True),
    "new columns only": (Interface(present="new", rotary=True), "alternating", True),
    "last row only": (Interface(last_only=True), "alternating", True),
    "extra outputs": (Interface(extras=True), "alternating", True),
    "no empty past": (Interface(needs_past=True), "alternating", True),
    "no causal mask": (Interface(causal=False), "alternating", True),
    "wrong over a past": (Interface(causal_over_past=False), "alternating", True),
    "wrong over a past, last row only": (
        Interface(causal_over_past=False, last_only=True),
        "alternating",
        True,
    ),
    "rolling": (Interface(static=True), "static", False),
    "rolling, shifted": (
        Interface(static=True, present="shifted", mask="blocked4"),
        "static",
        False,
    ),
    "rolling chunks": (
        Interface(static=True, present="new", fixed_tokens=4, mask="additive4"),
        "static",
        False,
    ),
    "scattered": (Interface(static=True, present="written"), "static", False),
    "scattered by length": (
        Interface(static=True, present="written", positions="scalar", mask=None),
        "static",
        False,
    ),
    "scattered, any size": (Interface(present="written", mask="additive4"), "static", True),
    "no cache": (Interface(cache=None), "recompute", False),
    "no cache, fixed": (Interface(cache=None, fixed_tokens=WINDOW), "recompute", False),
    "no cache, last row": (Interface(cache=None, last_only=True, tokens="sb"), "recompute", False),
}


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, count).tolist()


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("opaque", [False, True], ids=["named", "opaque"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_the_models_results(name, opaque, path):
    interface, runner, batches = LAYOUTS[name]
    model = export(replace(interface, opaque=opaque), path)
    signature = load(path, runtime.Options(), rewrite=False).signature
    assert (signature.runner, signature.batches) == (runner, batches)

    with LLM(path, rewrite=False) as llm:
        prompts = [ids(count, seed=count) for count in (9, 1, 35)]
        completions = llm.generate_batch(prompts, max_tokens=6)
        for prompt, completion in zip(prompts, completions, strict=True):
            expected = model.reference(prompt + completion.token_ids)[len(prompt) - 1 : -1]
            assert completion.token_ids == expected.argmax(-1).tolist()
        assert_close(llm.logits(ids(20)), model.reference(ids(20)))
        with llm.context() as context:
            for turn in (ids(7, seed=1), ids(2, seed=2), ids(30, seed=3)):
                context.append(turn)
                assert_close(context.logits(), model.reference(context.token_ids)[-1])


@pytest.mark.parametrize("opaque", [False, True], ids=["named", "opaque"])
@pytest.mark.parametrize(
    "interface",
    [
        Interface(hidden=True, width=HIDDEN, mask="additive4"),
        Interface(hidden=True, tokens="sb", cache="tbhd", packing="stacked", extras=True),
        Interface(hidden=True, tokens="s", cache="thd", mask=None, present="new", rotary=True),
        Interface(hidden=True, open_sizes=True),
    ],
    ids=["batch first", "sequence first", "unbatched", "open sizes"],
)
def test_hidden_states_in(interface, opaque, path):
    model = export(replace(interface, opaque=opaque), path)
    rows = np.random.default_rng(0).standard_normal((20, HIDDEN), np.float32)
    with LLM(path, rewrite=False) as llm, llm.context() as context:
        got = [context.append_embeddings(part) for part in np.split(rows, [8, 9, 10])]
    assert_close(np.concatenate(got), model.reference(rows))


def export_two_files(interface, folder):
    model = export(interface, folder / "decoder_with_past_model.onnx")
    export(Interface(), start := folder / "decoder_model.onnx")

    def drop_pasts(graph):
        for value in [value for value in graph.input if value.name.startswith("past")]:
            graph.input.remove(value)
            empty = np.zeros((1, 3, 0, 12), np.float32)
            graph.initializer.append(onnx.numpy_helper.from_array(empty, value.name))
        for number, value in enumerate(graph.output[1:]):
            graph.node.append(onnx.helper.make_node("Identity", [value.name], [f"out{number}"]))
            value.name = f"out{number}"

    edit(start, lambda edited: drop_pasts(edited.graph))
    return model


@pytest.mark.parametrize("present", ["whole", "new"])
def test_two_files_may_name_their_presents_differently(present, tmp_path):
    model = export_two_files(Interface(present=present), tmp_path)
    with LLM(tmp_path, rewrite=False) as llm, llm.context() as context:
        for count in (6, 7, 9):
            context.append(ids(9)[len(context.token_ids) : count])
            assert_close(context.logits(), model.reference(ids(9))[count - 1])


@pytest.mark.parametrize("present", ["whole", "written"])
def test_two_files_with_a_fixed_cache_are_refused_and_the_cure_works(present, tmp_path):
    model = export_two_files(Interface(static=True, present=present), tmp_path)
    with pytest.raises(ModelError, match=r"past_model\.onnx .* fixed size.*Move decoder_model"):
        LLM(tmp_path, rewrite=False, threads=1)
    (tmp_path / "decoder_model.onnx").unlink()
    with LLM(tmp_path, rewrite=False) as llm:
        assert_close(llm.logits(ids(9)), model.reference(ids(9)))


def test_a_first_file_without_presents_is_named(tmp_path):
    export(Interface(), tmp_path / "decoder_with_past_model.onnx")
    export(Interface(cache=None), tmp_path / "decoder_model.onnx")
    with pytest.raises(ModelError, match=r"outputs of decoder_model\.onnx do not begin"):
        LLM(tmp_path, rewrite=False, threads=1)


def test_two_files_with_unrelated_names(tmp_path):
    model = export_two_files(Interface(present="new"), tmp_path)
    with LLM(tmp_path, rewrite=False) as llm, llm.context() as context:
        for turn in (ids(7), ids(1), ids(5)):
            context.append(turn)
            assert_close(context.logits(), model.reference(context.token_ids)[-1])


@pytest.mark.parametrize(
    ("more", "window"),
    [
        ({}, 6),
        ({"use_sliding_window": False}, POSITIONS),
        ({"layer_types": ["sliding_attention", "full_attention"]}, POSITIONS),
    ],
)
def test_a_sliding_window_that_all_layers_have_goes_into_the_mask(more, window, path):
    model = export(Interface(mask="additive4"), path)
    path.with_name("config.json").write_text(json.dumps({"sliding_window": 6} | more))
    with LLM(path, rewrite=False) as llm:
        assert_close(llm.logits(ids(20)), model.reference(ids(20), sliding_window=window))


@pytest.mark.parametrize(
    ("interface", "configured", "expected"),
    [
        (Interface(), None, POSITIONS),
        (Interface(positions=None), 1000, POSITIONS),
        (Interface(), 50, 50),
        (Interface(rotary=True), None, 4096),
        (Interface(static=True), 1000, WINDOW + 1),
        (Interface(static=True, present="written"), None, WINDOW),
    ],
)
def test_max_length(interface, configured, expected, path):
    export(interface, path)
    path.with_name("config.json").write_text(json.dumps({"max_position_embeddings": configured}))
    assert load(path, runtime.Options(), rewrite=False).signature.max_length == expected


def test_only_a_default_length_can_be_raised(path):
    export(Interface(rotary=True), path)
    assert (
        load(path, runtime.Options(max_length=5000), rewrite=False).runner.limits.max_length == 5000
    )
    export(Interface(), path)
    with pytest.raises(ValueError, match=f"only {POSITIONS} positions"):
        LLM(path, rewrite=False, max_length=5000)


@pytest.mark.parametrize("interface", [Interface(), Interface(cache=None)], ids=["cache", "none"])
def test_dynamic_int8_is_not_taken_for_a_fault(interface, path):
    from onnxruntime.quantization import quantize_dynamic

    model = export(interface, path)
    quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    loaded = load(path, runtime.Options(), rewrite=False)
    assert (loaded.runner.precision, loaded.signature.batches) == ("int8", False)
    assert "first_result" in [given.role for given in loaded.signature.call.inputs]
    with LLM(path, rewrite=False) as llm:
        expected = model.reference(ids(20))
        assert np.std(llm.logits(ids(20)) - expected) < 0.1 * np.std(expected)
    with pytest.warns(UserWarning, match="speculate is ignored"):
        LLM(path, rewrite=False, speculate="ngram")


@pytest.mark.parametrize("rotary", [False, True], ids=["learned", "rotary"])
def test_a_fault_is_not_taken_for_dynamic_int8(rotary, path):
    from onnxruntime.quantization import quantize_dynamic

    export(Interface(positions=None, forgets_past_length=True, rotary=rotary), path)
    quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    with pytest.raises(ModelError, match="with the cache differ"):
        LLM(path, rewrite=False, threads=1)


@pytest.mark.parametrize("opaque", [False, True], ids=["named", "opaque"])
@pytest.mark.parametrize(
    ("interface", "message"),
    [
        (Interface(cache=None, causal=False), "is an encoder, like BERT"),
        (Interface(cache=None, causal=False, width=HIDDEN), "is an encoder, or a model without"),
        (Interface(cache=None, last_only=True, width=3, token_types=True), "is a classifier"),
        (Interface(width=5), "is a classifier"),
        (Interface(cache=None, hidden=True, last_only=True), "is a classifier"),
        (Interface(positions=None, forgets_past_length=True), "with the cache differ"),
    ],
)
def test_refusals(interface, message, opaque, path):
    export(replace(interface, opaque=opaque), path)
    with pytest.raises(ModelError, match=message) as raised:
        LLM(path, rewrite=False)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("encoder_hidden_states", "encoder-decoder"), ("pixels", "could not be run as a decoder")],
)
def test_an_input_that_cannot_be_filled_is_named(name, message, path):
    def add_input(model):
        given = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 3, 4, 5, 3])
        model.graph.input.append(given)

    export(Interface(), path)
    edit(path, add_input)
    with pytest.raises(ModelError, match=f"{message}.*{name}"):
        LLM(path, rewrite=False)


@pytest.mark.parametrize(
    "interface",
    [
        Interface(positions=None, mask=None),
        Interface(static=True, opaque=True),
        Interface(cache=None, tokens="sb", positions=None, mask=None),
    ],
    ids=["growing", "static", "sequence first"],
)
def test_a_fixed_batch_size_is_named(interface, path):
    def fix_batch(model):
        for value in model.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_param == "batch" or (interface.static and axis == 0):
                    dim.dim_value = 2

    export(interface, path)
    edit(path, fix_batch)
    with pytest.raises(ModelError, match=r"model\.onnx has a fixed batch size of 2.*Export"):
        LLM(path, rewrite=False, threads=1)
