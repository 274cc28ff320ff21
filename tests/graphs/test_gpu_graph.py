"""The GPU graphs' values against transformers, from ONNX Runtime's CPU kernels.

Those have no PagedAttention, so values are checked in the shared form, and the paged form is
checked to differ from it only in attention.
"""

import copy
import shutil
from functools import partial

import gpu_families
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from checkpoints import GPU_LLAMA, MAX_LENGTH, VOCAB_SIZE, gains_of, tiny, tiny_gpt2, tiny_llama
from onnx import TensorProto, helper, numpy_helper

from kvdecode.errors import DeviceError, ModelError
from kvdecode.files import locate
from kvdecode.graphs import gpu_weights, prepare, stored_dtype
from kvdecode.graphs.manifest import GpuTarget, Manifest, graph_file
from kvdecode.graphs.writer import GraphWriter
from kvdecode.weights import build, readers
from kvdecode.weights.formats import FP32, INT4, INT8
from kvdecode.weights.quantise import convert

IDS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(1, 60), dtype=np.int32)
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
MODELS = {
    "llama": partial(tiny_llama, **GPU_LLAMA),
    "odd llama": partial(
        tiny_llama, hidden_act="gelu", attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    ),
    "odd gpt2": partial(tiny_gpt2, scale_attn_by_inverse_layer_idx=True),
}


def target(**changes):
    return GpuTarget(**{"provider": "cuda", "dtype": "fp16", "form": "shared"} | changes)


def load(folder, precision="auto", **changes):
    entry = prepare(locate(folder), precision, target(**changes))
    (dtype,) = Manifest.read(entry).graphs
    return onnx.load(graph_file(entry, dtype))


def widened(model):
    """The same values, computed on in float32, so that rounding cannot hide a mistake."""
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type in HALVES:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        if node.op_type == "Cast" and node.attribute[0].i in HALVES:
            node.attribute[0].i = TensorProto.FLOAT
    return model


def for_the_cpu(model):
    """Only CUDA has com.microsoft's SwiGLU. It is spelled out here as its schema defines it."""
    nodes = []
    for node in model.graph.node:
        if node.op_type != "SwiGLU":
            nodes.append(node)
            continue
        (both,), (y,) = node.input, node.output
        assert [(field.name, field.f) for field in node.attribute] == [("activation_alpha", 1)]
        nodes += [
            helper.make_node("Split", [both], [f"{y}.gate", f"{y}.up"], axis=-1, num_outputs=2),
            helper.make_node("Sigmoid", [f"{y}.gate"], [f"{y}.share"]),
            helper.make_node("Mul", [f"{y}.gate", f"{y}.share"], [f"{y}.opened"]),
            helper.make_node("Mul", [f"{y}.opened", f"{y}.up"], [y]),
        ]
    model = copy.deepcopy(model)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def without_rounding(monkeypatch):
    external = GraphWriter.external

    def as_float32(graph, name, dtype, *rest):
        return external(graph, name, dtype if dtype == np.uint8 else np.dtype(np.float32), *rest)

    monkeypatch.setattr(GraphWriter, "external", as_float32)
    monkeypatch.setattr(gpu_weights, "convert", lambda values, _: convert(values, FP32))


def run(model, chunks, shift=0):
    """Feed IDS as (start, stop, first result) chunks, and yield each step's outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        for_the_cpu(model).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    caches = {}
    for each in session.get_inputs():
        if each.name.startswith("past."):
            dtype = np.float16 if each.type == "tensor(float16)" else np.float32
            shape = [{"batch": 1, "cache_tokens": 64}.get(size, size) for size in each.shape]
            caches[each.name] = np.zeros(shape, dtype)
    for start, stop, first in chunks:
        step = {
            "input_ids": IDS[:, start:stop],
            "position_ids": [range(start + shift, stop + shift)],
            "last_positions": [stop - 1],
            "capacity": [64],
            "first_result": [first],
        }
        values = session.run(None, caches | {k: np.array(v, np.int32) for k, v in step.items()})
        outputs = dict(zip([each.name for each in session.get_outputs()], values, strict=True))
        caches = {name: outputs[name.replace("past", "present")] for name in caches}
        yield outputs


def check_logits(model, reference, tolerance, length=41, shift=0):
    expected = reference.float()(torch.tensor(IDS[:, :length])).logits.numpy()
    chunks = [(0, 25, 0), (25, length - 1, 12), (length - 1, length, 0)]
    for (start, stop, first), outputs in zip(chunks, run(model, chunks, shift), strict=True):
        wanted = expected[:, start + first : stop]
        np.testing.assert_allclose(outputs["logits"], wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("provider", "dtype", "stored", "tolerance"),
    [  # Only the rotary tables are rounded.
        ("cuda", "fp16", torch.float16, 0.005),
        ("webgpu", "fp16", torch.float16, 0.005),
        ("cuda", "bf16", torch.bfloat16, 0.04),
    ],
)
def test_logits_match_transformers(tmp_path, name, provider, dtype, stored, tolerance):
    reference = MODELS[name](tmp_path, dtype=stored)
    check_logits(widened(load(tmp_path, provider=provider, dtype=dtype)), reference, tolerance)


@pytest.mark.parametrize("name", [name for name in gpu_families.ALL if name != "mxfp4"])
def test_each_family_matches_transformers(tmp_path, monkeypatch, name):
    without_rounding(monkeypatch)
    reference = gpu_families.ALL[name](tmp_path)
    old = (1, 27) if name == "wide gemma4" else (1, 26)
    for changes in ({}, {"dtype": "bf16"}, {"dtype": "bf16", "runtime": old}):
        model = widened(load(tmp_path, **changes))
        check_logits(model, reference, 2e-4, gpu_families.SHORT_LENGTH)
        if "longrope" in name:
            check_logits(model, reference, 2e-4, 60, shift=gpu_families.SHORT_LENGTH)


@pytest.mark.parametrize("name", ["llama", "odd gpt2", "gemma3_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("runtime", [(1, 26), (1, 27)])
def test_what_cuda_computes_badly_in_bf16_gets_float32(tmp_path, name, runtime):
    (gpu_families.MODELS | MODELS)[name](tmp_path)
    model = load(tmp_path, dtype="bf16", runtime=runtime)
    types, seen = {tensor.name: tensor.data_type for tensor in model.graph.initializer}, set()
    for node in model.graph.node:
        given = node.attribute[0].i if node.op_type == "Cast" else types.get(node.input[0])
        types |= dict.fromkeys(node.output, given)
        seen.add((node.op_type, given))
    activations = {given for op, given in seen if op in ("QuickGelu", "FastGelu", "Sigmoid")}
    assert activations == {TensorProto.FLOAT}
    norms = {given for op, given in seen if op.startswith("Skip")}
    assert norms == {TensorProto.FLOAT if runtime == (1, 26) else TensorProto.BFLOAT16}


@pytest.mark.parametrize(("name", "strips"), [("gemma4_text", [10] * 4), ("gpt2", [9] * 6)])
def test_a_large_table_is_cut_unless_it_is_the_head(tmp_path, monkeypatch, name, strips):
    monkeypatch.setattr(gpu_weights, "_TABLE_VALUES", 5000)
    reference = gpu_families.MODELS[name](tmp_path, dtype=torch.float16)
    model = widened(load(tmp_path))
    assert [t.dims[1] for t in model.graph.initializer if ".weight." in t.name] == strips
    check_logits(model, reference, 0.02)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_weights_have_the_documented_values(tmp_path, name, precision):
    def round_trip(weight, format):
        gains = gains_of(reference, key.removesuffix(".weight"))
        return torch.tensor(
            convert(weight.numpy(), INT8 if format == "int8" else INT4, gains).floats()
        )

    reference = MODELS[name](tmp_path, dtype=torch.float16).float()
    reference.lm_head = copy.deepcopy(reference.lm_head)
    for key, weight in reference.named_parameters():
        if "gpt2" in name and ".h." in key and weight.ndim == 2:
            weight.copy_(round_trip(weight.T.contiguous(), precision).T)
        elif "embed_tokens" in key:
            weight.copy_(round_trip(weight, "int8").half())
        elif "llama" in name and weight.ndim == 2:
            weight.copy_(round_trip(weight, "int8" if "lm_head" in key else precision))
    check_logits(widened(load(tmp_path, precision)), reference, 0.005)


@pytest.mark.parametrize("name", ["gemma2", "gpt_neox", "granite"])
def test_multipliers_reach_quantised_products(tmp_path, name):
    reference = gpu_families.MODELS[name](tmp_path)
    for weight in reference.parameters():
        if weight.ndim == 2:  # Every block gets the same scale, which holds its values exactly.
            weight.copy_((weight * 256).round().clamp(-127, 127) / 256)
            weight[:, ::32] = 127 / 256
    reference.save_pretrained(tmp_path)
    check_logits(widened(load(tmp_path, "int8")), reference, 0.01)


@pytest.mark.parametrize(
    ("name", "precision", "changes", "operator"),
    [
        ("even gpt_oss", "auto", {}, "MoE"),
        ("even gpt_oss", "auto", {"provider": "webgpu"}, None),
        ("even gpt_oss", "int4", {}, "QMoE"),
        ("even lfm2_moe", "int8", {}, "QMoE"),
        ("even lfm2_moe", "int8", {"provider": "webgpu"}, None),
        ("even qwen3_moe", "int4", {"provider": "webgpu"}, "QMoE"),
        ("gpt_oss", "int4", {}, None),
        ("mxfp4", "auto", {}, "QMoE"),
        ("mxfp4", "auto", {"runtime": (1, 26)}, None),
    ],
)
def test_each_form_of_experts(tmp_path, monkeypatch, name, precision, changes, operator):
    reference = gpu_families.exact_at(precision, name, tmp_path)
    without_rounding(monkeypatch)
    model = widened(load(tmp_path, precision, **changes))
    assert {node.op_type for node in model.graph.node} & {"MoE", "QMoE"} == {operator} - {None}
    rounds_inputs = operator == "QMoE" and precision != "int4"  # as the CPU's 8-bit kernel does
    check_logits(model, reference, 0.06 if rounds_inputs else 0.002)


@pytest.mark.parametrize("provider", ["cuda", "webgpu"])
def test_a_residual_stream_beyond_fp16_does_not_overflow(tmp_path, provider):
    reference = MODELS["llama"](tmp_path)
    for layer in reference.model.layers:
        layer.mlp.down_proj.weight *= 40_000
    reference.save_pretrained(tmp_path)
    states = reference(torch.tensor(IDS), output_hidden_states=True).hidden_states
    assert states[1].abs().max() > 4 * 65504

    check_nothing_overflows(load(tmp_path, provider=provider), reference)


@pytest.mark.parametrize("provider", ["cuda", "webgpu"])
def test_gemmas_large_activations_do_not_overflow(tmp_path, provider):
    reference, largest = tiny("gemma3_text", tmp_path), []
    for layer in reference.model.layers:
        layer.pre_feedforward_layernorm.weight += 150
        layer.post_feedforward_layernorm.weight += 100_000
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: largest.append(x[0].abs().max()))
    reference.save_pretrained(tmp_path)
    states = reference(torch.tensor(IDS[:, :41]), output_hidden_states=True).hidden_states
    assert min(states[1].abs().max(), *largest) > 2 * 65504
    check_nothing_overflows(load(tmp_path, provider=provider), reference)


def check_nothing_overflows(model, reference):
    # The CPU computes fp16 nodes in float32, and rounds only the values that leave the graph.
    inner = [node.output[0] for node in model.graph.node[:-1]]
    inner += [node.output[3] for node in model.graph.node if len(node.output) == 4]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    (outputs,) = run(model, [(0, 41, 0)])
    assert [name for name, values in outputs.items() if not np.isfinite(values).all()] == []
    check_logits(model, reference, 0.05)


@pytest.mark.parametrize("name", [*MODELS, *gpu_families.PAGED])
def test_the_forms_differ_only_in_attention_and_in_choosing_rows(tmp_path, name):
    (MODELS | gpu_families.MODELS)[name](tmp_path)
    shared = load(tmp_path, fused=False).graph
    paged = load(tmp_path, form="paged", bounds=True, fused=False).graph
    differences = set()
    for ours, theirs in zip(paged.node, shared.node, strict=True):
        if ours != theirs:
            differences.add((ours.op_type, theirs.op_type))
            assert (ours.input[0], ours.output) == (theirs.input[0], theirs.output)
        if ours.op_type == "PagedAttention":
            assert (ours.attribute, ours.input[:5]) == (theirs.attribute, theirs.input[:5])
            waves_and_sinks = [*filter(None, ours.input[8:16])]
            assert waves_and_sinks == [*filter(None, theirs.input[7:])]
    differences.discard(("Transpose", "Transpose"))  # The router's has one axis fewer.
    assert differences == {("PagedAttention", "GroupQueryAttention"), ("Gather", "Slice")}


@pytest.mark.parametrize(
    ("name", "changes", "inside"),
    [
        ("qwen3", {"head_dim": 16}, [0, 1]),
        ("qwen3", {"head_dim": 24}, []),  # It is rotated after its norms, outside.
        ("gemma3_text", {"head_dim": 16}, [0, 1]),
        ("gemma4_text", {"head_dim": 16, "global_head_dim": 32}, []),  # Its keys are lent.
        ("gemma4_unified_text", {"head_dim": 16, "num_kv_shared_layers": 0}, [0, 2]),
    ],
)
def test_attention_takes_over_the_norms_that_come_just_before_it(tmp_path, name, changes, inside):
    def attentions(graph):
        """The sources of each one's query, key and value, and the norms of the first two."""
        makers = {output: node for node in graph.node for output in node.output}
        for node in (node for node in graph.node if node.op_type == "PagedAttention"):
            fields = {field.name: field.f for field in node.attribute}
            norms = [(weight, fields["qk_norm_epsilon"]) for weight in node.input[12:14] if weight]
            steps = []
            for value in filter(None, node.input[:2]):
                while (maker := makers[value]).op_type != "FusedMatMul":
                    if maker.op_type == "SimplifiedLayerNormalization":
                        norms.append((maker.input[1], helper.get_node_attr_value(maker, "epsilon")))
                    elif maker.op_type not in ("Reshape", "Split"):
                        steps.append(maker.op_type)
                    value = maker.input[0]
            yield bool(node.input[12]), (norms, steps)

    tiny(name, tmp_path, **GPU_LLAMA | changes)
    plain, fused = (
        [*attentions(load(tmp_path, form="paged", bounds=True, fused=fused).graph)]
        for fused in (False, True)
    )
    assert [layer for layer, (has_norms, _) in enumerate(fused) if has_norms] == inside
    assert [work for _, work in fused] == [work for _, work in plain]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"runtime": (1, 29)}, {"norms"}),
        ({"runtime": (1, 30)}, {"norms", "third bound", "integer GEMM"}),
        ({"runtime": (1, 31)}, {"norms", "third bound", "integer GEMM"}),
        ({}, {"norms", "third bound", "integer GEMM", "SwiGLU", "no sanitizer"}),
        ({"form": "shared", "bounds": False, "has_flash": False}, {"SwiGLU"}),
        ({"fused": False}, set()),
        ({"provider": "webgpu"}, set()),
    ],
)
def test_a_target_gets_only_what_its_release_has(tmp_path, changes, expected):
    tiny("qwen3", tmp_path, **GPU_LLAMA, head_dim=16)
    entry = prepare(locate(tmp_path), "int8", target(**{"form": "paged", "bounds": True} | changes))
    manifest = Manifest.read(entry)
    operators = {node.op_type for node in onnx.load(graph_file(entry, "fp16")).graph.node}
    found = {
        "norms": "SimplifiedLayerNormalization" not in operators,
        "third bound": any(given.axes == (3,) for given in manifest.graphs["fp16"].call.inputs),
        "integer GEMM": "ep.cuda.fpa_intb_gemm" in manifest.settings,
        "SwiGLU": "SwiGLU" in operators,
        "no sanitizer": "session.paged_attention.skip_input_sanitizer" in manifest.settings,
    }
    assert {name for name, is_used in found.items() if is_used} == expected


def test_the_manifest_describes_what_runs(llama):
    folder, reference = llama
    entries = [
        prepare(locate(folder), "auto", target(form="paged", dtype=dtype, bounds=bounds))
        for dtype in ("fp16", "bf16")
        for bounds in (False, True)
    ]
    assert len({*entries, prepare(locate(folder), "auto")}) == 5
    manifest = Manifest.read(entries[-1])
    assert (manifest.precision, list(manifest.graphs)) == ("bf16", ["bf16"])
    assert {cache.shape[-1] for cache in manifest.graphs["bf16"].caches} == {16}
    assert manifest.fingerprint == Manifest.read(prepare(locate(folder), "auto")).fingerprint
    read = reference.num_parameters() - reference.model.embed_tokens.weight.numel()
    assert manifest.weight_bytes == pytest.approx(2 * read, rel=0.02)


@pytest.mark.parametrize("precision", ["auto", "int8", "int4"])
@pytest.mark.parametrize("name", ["odd llama", "odd gpt2"])
def test_a_built_folder_gives_its_checkpoints_graph(tmp_path, monkeypatch, name, precision):
    MODELS[name](tmp_path / "model")
    expected = load(tmp_path / "model", precision)
    monkeypatch.setattr(
        "kvdecode.weights.rows.SLAB_VALUES", 1000
    )  # nor may the cuts between slabs matter
    build(locate(tmp_path / "model"), tmp_path / "out", precision)
    assert load(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("precision", "changes", "message"),
    [
        ("fp32", {}, "precision is fp32.*auto, fp16, int8, int6 or int4, or device cpu"),
        ("bf16", {}, "precision is bf16.*computes in fp16"),
        ("auto", {"provider": "webgpu", "dtype": "bf16"}, "WebGPU has no bf16"),
    ],
)
def test_precisions_that_a_gpu_lacks_are_refused(llama, precision, changes, message):
    with pytest.raises(DeviceError, match=message):
        prepare(locate(llama[0]), precision, target(**changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("wide gemma4", {"runtime": (1, 26)}, r"size 512 need ONNX Runtime 1\.27.*is 1\.26"),
        ("lfm2", {"runtime": (1, 24)}, r"Recurrent layers need ONNX Runtime 1\.25"),
        ("gpt_oss", {"has_flash": False}, "sinks.*compute capability 8"),
    ],
)
def test_what_the_kernels_lack_is_refused(tmp_path, name, changes, message):
    gpu_families.ALL[name](tmp_path)
    with pytest.raises(DeviceError, match=f"{message}.*device cpu"):
        load(tmp_path, **changes)


@pytest.mark.parametrize(
    ("name", "changes", "form"),
    [
        ("lfm2", {}, "shared"),
        ("wide gemma4", {}, "shared"),
        ("gpt_oss", {}, "paged"),
        ("gpt_oss", {"bounds": False}, "shared"),
    ],
)
def test_a_model_gets_a_form_that_has_its_kernels(tmp_path, name, changes, form):
    gpu_families.ALL[name](tmp_path)
    entry = prepare(locate(tmp_path), "auto", target(**{"form": "paged", "bounds": True} | changes))
    assert Manifest.read(entry).graphs["fp16"].layout == form


@pytest.mark.parametrize("form", ["paged", "shared"])
def test_webgpu_refuses_capped_scores(tmp_path, form):
    tiny("gemma2", tmp_path)
    with pytest.raises(DeviceError, match=r"attn_logit_softcapping.*cpu or cuda"):
        load(tmp_path, provider="webgpu", form=form)


@pytest.mark.parametrize(
    ("provider", "window", "form"),
    [("webgpu", MAX_LENGTH - 1, "shared"), ("webgpu", MAX_LENGTH, "paged"), ("cuda", 9, "paged")],
)
def test_a_window_that_matters_takes_the_shared_form_on_webgpu(tmp_path, provider, window, form):
    tiny("mistral", tmp_path, sliding_window=window)
    entry = prepare(locate(tmp_path), "auto", target(provider=provider, form="paged", bounds=True))
    manifest = Manifest.read(entry)
    assert (manifest.graphs["fp16"].layout, manifest.capturable) == (form, form == "paged")


@pytest.mark.parametrize("module", ["query.weight", "query.*value.bias"])
def test_values_beyond_fp16_are_named(tmp_path, module):
    model = tiny_llama(tmp_path, attention_bias=True)
    projection = model.model.layers[1].self_attn.q_proj
    (projection.weight if "weight" in module else projection.bias)[0] = 1e5
    model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=rf"layers.1.{module}.*too large for fp16.*bf16"):
        load(tmp_path)
    load(tmp_path, dtype="bf16")


@pytest.mark.parametrize(
    ("stored", "precision", "expected"),
    [
        (torch.float32, "auto", "fp16"),
        (torch.float32, "bf16", "bf16"),
        (torch.bfloat16, "auto", "bf16"),
        (torch.bfloat16, "fp16", "fp16"),
        (torch.bfloat16, "int4", "fp16"),
    ],
)
def test_stored_dtype(tmp_path, monkeypatch, stored, precision, expected):
    model, out = tmp_path / "model", tmp_path / "out"
    tiny_llama(model, dtype=stored)
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    assert stored_dtype(locate(model), precision) == expected
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    prepare(locate(model), precision)
    build(locate(model), out, precision)
    monkeypatch.delattr(readers, "open_weights")  # the only step that could reach the hub
    assert stored_dtype(locate(model), precision) == expected
    assert stored_dtype(locate(out), "auto") == expected
