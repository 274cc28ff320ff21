"""However a graph misdescribes itself, loading it works or raises a KVDecodeError."""

import copy
from contextlib import suppress

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_exports import Interface, export

from kvdecode import LLM, KVDecodeError, ModelError

TYPES = st.sampled_from([0, 1, 2, 6, 7, 8, 9, 10, 11, 14, 16, 17, 22, 99])
NAMES = ["input_ids", "attention_mask", "position_ids", "logits", "past.0", "use_cache_branch", ""]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path, found = tmp_path_factory.mktemp("sound") / "model.onnx", []
    for face in (Interface(), Interface(static=True, present="written"), Interface(cache=None)):
        export(face, path)
        found.append(onnx.load(path))
    return found


def pick(draw, items):
    return items[draw(st.integers(0, len(items) - 1))]


def port(draw, graph):
    return pick(draw, [*graph.input, *graph.output])


def resize(draw, graph):
    if dims := port(draw, graph).type.tensor_type.shape.dim:
        size = draw(st.sampled_from([-1, 0, 1, 2, 7, 2**31, 2**62, "", "batch", "past + 1"]))
        setattr(pick(draw, dims), "dim_param" if isinstance(size, str) else "dim_value", size)


def change_rank(draw, graph):
    tensor = port(draw, graph).type.tensor_type
    del tensor.shape.dim[draw(st.integers(0, 4)) :]
    for _ in range(draw(st.integers(0, 3))):
        tensor.shape.dim.add()


def forget_shape(draw, graph):
    port(draw, graph).type.tensor_type.ClearField("shape")


def retype(draw, graph):
    port(draw, graph).type.tensor_type.elem_type = draw(TYPES)


def rename(draw, graph):
    value, new = port(draw, graph), draw(st.sampled_from(NAMES))
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [new if name == value.name else name for name in names]
    value.name = new


def drop_port(draw, graph):
    if ports := pick(draw, [graph.input, graph.output]):
        ports.remove(pick(draw, ports))


def add_input(draw, graph):
    name = draw(st.sampled_from([*NAMES, "past_key_values.9.key", "seqlens_k", "x"]))
    shape = draw(st.lists(st.sampled_from([None, 1, 3, "batch", 2**40]), max_size=5))
    graph.input.append(onnx.helper.make_tensor_value_info(name, draw(TYPES), shape))


def add_output(draw, graph):
    if names := [*pick(draw, graph.node).output, *pick(draw, graph.node).input]:
        graph.output.append(onnx.helper.make_tensor_value_info(pick(draw, names), 1, None))


def strip_node(draw, graph):
    kind = draw(st.sampled_from(sorted({node.op_type for node in graph.node})))
    node = pick(draw, [node for node in graph.node if node.op_type == kind])
    node.ClearField(draw(st.sampled_from(["input", "output", "attribute", "op_type"])))


def loop_node(draw, graph):
    node = pick(draw, graph.node)
    node.op_type, node.input[:] = draw(st.sampled_from([node.op_type, "Identity"])), node.output


def change_weight(draw, graph):
    weight = pick(draw, graph.initializer)
    weight.data_type = draw(TYPES)
    del weight.dims[draw(st.integers(0, 2)) :]


CHANGES = [resize, change_rank, forget_shape, retype, rename, drop_port, add_input, add_output]
CHANGES += [strip_node, loop_node, change_weight]


@settings(max_examples=60)
@given(st.data())
def test_any_interface(models, tmp_path_factory, data):
    model = copy.deepcopy(pick(data.draw, models))
    for change in data.draw(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=2)):
        change(data.draw, model.graph)
    path = tmp_path_factory.mktemp("fuzzed") / "model.onnx"
    path.write_bytes(model.SerializeToString())
    with suppress(KVDecodeError), LLM(path, device="cpu", threads=1) as llm:
        assert len(llm.generate([3, 4, 5], max_tokens=2).token_ids) == 2


def first(graph, kind):
    return next(node for node in graph.node if node.op_type == kind)


def embed_from_a_loop(graph):
    graph.node.append(onnx.helper.make_node("Identity", ["loop"], ["loop"]))
    next(node for node in graph.node if "input_ids" in node.input[1:]).input[0] = "loop"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda graph: first(graph, "Constant").ClearField("output"), "incomplete"),
        (lambda graph: first(graph, "Constant").ClearField("attribute"), "incomplete"),
        (lambda graph: first(graph, "Gather").ClearField("input"), "incomplete"),
        (lambda graph: setattr(graph.input[0].type.tensor_type, "elem_type", 99), "unknown type"),
        (lambda graph: graph.input[0].type.tensor_type.shape.dim.add(dim_value=2**31), "an axis"),
        (embed_from_a_loop, "'loop' is computed from itself"),
    ],
)
def test_damage_is_named(models, tmp_path, change, words):
    change((model := copy.deepcopy(models[0])).graph)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=f"model.onnx is damaged: .*{words}"):
        LLM(tmp_path)
