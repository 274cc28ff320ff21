"""Every node of the CUDA graphs against the installed ONNX Runtime's CUDA provider.

hollow_cuda.py says what is real here. These tests show nothing about the values computed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import gpu_families
import hollow_cuda
import numpy as np
import onnx
import onnxruntime
import pytest
from checkpoints import GPU_GPT2, GPU_LLAMA, tiny, tiny_gpt2, tiny_llama
from quantised_rows import mixed_llama
from request_adapters import folders, tune_each

from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.graphs.adapters import adapted
from kvdecode.graphs.manifest import GpuTarget, Manifest, graph_file
from kvdecode.weights.adapters.unmerged import read_unmerged

PROVIDER = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
SHARED, PAGED = {"form": "shared"}, {"form": "paged", "bounds": RELEASE >= (1, 29)}
FP16, BF16, PLAIN = {"dtype": "fp16"}, {"dtype": "bf16"}, {"fused": False}
# The forms differ in attention and in their values' rank. So any other node is met in both forms,
# both types and both settings of `fused` by two targets, and only attention needs each pairing.
TWO = [FP16 | SHARED | PLAIN, BF16 | PAGED]
OTHER_TWO = [BF16 | SHARED | PLAIN, FP16 | PAGED]
OLD = [BF16 | SHARED | {"runtime": (1, 26)}, FP16 | {"form": "paged", "runtime": (1, 26)}]
ATTENTIONS = ["gemma2", "gpt_oss", "even gemma3", "wide gemma4"]
# Between them: each norm and activation, biases or none, and heads and blocks filled or not.
MODELS = {
    "llama": partial(tiny_llama, **GPU_LLAMA),
    "gpt2": partial(tiny_gpt2, **GPU_GPT2),
    "odd llama": partial(tiny_llama, hidden_act="gelu", attention_bias=True, mlp_bias=True),
    "odd gpt2": partial(tiny_gpt2, activation_function="relu"),
}

pytestmark = pytest.mark.skipif(
    not (PROVIDER.exists() and shutil.which("cc") and shutil.which("readelf")),
    reason="needs onnxruntime-gpu on Linux, cc and readelf",
)


@pytest.fixture(scope="module")
def inspect(tmp_path_factory):
    libraries = tmp_path_factory.mktemp("hollow")
    hollow_cuda.build(PROVIDER, libraries)

    def run(graphs):
        command = [sys.executable, hollow_cuda.__file__, *graphs]
        output = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": libraries})
        return dict(zip(graphs, map(json.loads, output.splitlines()), strict=True))

    return run


def graph_for(folder, precision, target):
    target = GpuTarget(provider="cuda", **{"runtime": RELEASE} | target)
    return graph_file(prepare(locate(folder), precision, target), target.dtype)


@pytest.mark.parametrize(
    "choices",
    [
        [
            (MODELS, ["auto"], TWO + OTHER_TWO + OLD),
            (MODELS, ["int8", "int4"], [*TWO, FP16 | PAGED]),
        ],
        [
            (gpu_families.MODELS | gpu_families.EXTREMES, ["auto"], TWO),
            (ATTENTIONS, ["auto"], OTHER_TWO),
        ],
        [(gpu_families.EVEN_EXPERTS, ["auto", "int4"], TWO)],
    ],
    ids=["precisions", "families", "experts"],
)
def test_every_node_has_a_cuda_kernel_that_accepts_its_inputs(tmp_path, inspect, choices):
    cases = [case for choice in choices for case in product(*choice)]
    for name in dict.fromkeys(name for name, _, _ in cases):
        (gpu_families.ALL | MODELS)[name](tmp_path / name)
    graphs = {graph_for(tmp_path / name, *rest): (name, *rest) for name, *rest in cases}
    if "llama" in choices[0][0]:
        foreign = mixed_llama(tmp_path)[0]
        graphs |= {graph_for(foreign, "auto", it): ("foreign", it) for it in (TWO[0], FP16 | PAGED)}
    for graph, report in inspect(list(graphs)).items():
        case = graphs[graph], report
        assert report.keys() == {"copies", "launches", "CUDAExecutionProvider"}, case
        assert report["copies"] == [], case
        written = onnx.load(graph, load_external_data=False).graph.node
        # A missing kernel can also be hidden by a cast to another type, or by an op's expansion.
        assert sorted(report["CUDAExecutionProvider"]) == sorted(n.op_type for n in written)


def test_the_nodes_of_adapters_have_cuda_kernels(tmp_path, inspect, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    base = tmp_path / "base"
    tuned = folders(tune_each(MODELS["llama"](base), tmp_path)).values()
    adapters = [read_unmerged(locate(folder), locate(base)) for folder in tuned]
    for precision, target in zip(["auto", "int4"], TWO, strict=True):
        plain = graph_for(base, precision, target)
        shutil.copy(plain.with_name("manifest.json"), tmp_path)
        (signature,) = Manifest.read(plain.parent).graphs.values()
        with adapted(plain, signature, adapters) as made:
            (graph := made.data_folder / "adapted.onnx").write_bytes(made.graph)
            report = inspect([graph])[graph]
        assert report.keys() == {"copies", "launches", "CUDAExecutionProvider"}, report
        assert report["copies"] == []
        written = onnx.load_from_string(made.graph).graph.node
        assert sorted(report["CUDAExecutionProvider"]) == sorted(n.op_type for n in written)


@pytest.mark.skipif(RELEASE != (1, 32), reason="each release launches its own kernels")
def test_launches_in_a_layer(tmp_path, inspect):
    expected = {  # plain, fused
        ("llama", "auto", "bf16"): (18, 12),
        ("llama", "auto", "fp16"): (20, 16),
        ("llama", "int4", "fp16"): (22, 18),
        ("qwen3", "auto", "bf16"): (21, 12),
    }
    for name, layers in product(["llama", "qwen3"], [2, 3]):
        sizes = GPU_LLAMA | {"head_dim": 16, "intermediate_size": 128, "num_hidden_layers": layers}
        tiny(name, tmp_path / f"{name}{layers}", **sizes)
    graphs = [
        graph_for(tmp_path / f"{name}{layers}", precision, PAGED | {"dtype": dtype, "fused": fused})
        for (name, precision, dtype), fused, layers in product(expected, [False, True], [2, 3])
    ]
    launches = [report["launches"] for report in inspect(graphs).values()]
    in_a_layer = np.diff(np.reshape(launches, (-1, 2, 2)))[..., 0].tolist()
    assert dict(zip(expected, map(tuple, in_a_layer), strict=True)) == expected


@pytest.mark.skipif(RELEASE < (1, 30), reason="needs the integer GEMM")
def test_the_integer_gemm_is_left_off_only_where_it_would_fail(tmp_path, inspect):
    graphs = []
    for width in (128, 96):
        tiny_llama(tmp_path / str(width), **GPU_LLAMA | {"intermediate_size": width})
        graphs.append(graph_for(tmp_path / str(width), "int4", FP16 | PAGED))
    fitting, unfit = (Manifest.read(graph.parent) for graph in graphs)
    assert fitting.settings["ep.cuda.fpa_intb_gemm"] == "1"
    forced = shutil.copytree(graphs[1].parent, tmp_path / "forced")
    replace(unfit, settings=fitting.settings).write(forced)
    *ours, theirs = inspect([*graphs, forced / graphs[1].name]).values()
    assert [report.get("error") for report in ours] == [None, None]
    assert "No valid fpA_intB" in theirs["error"]


def test_the_check_notices_a_node_that_cuda_cannot_run(tmp_path, inspect):
    MODELS["llama"](tmp_path / "model")
    graph = graph_for(tmp_path / "model", "auto", FP16 | PAGED)
    broken = Path(shutil.copytree(graph.parent, tmp_path / "broken"), graph.name)

    def changed(name, change):
        model = onnx.load(graph, load_external_data=False)
        change(model.graph.node)
        broken.with_name(name).write_bytes(model.SerializeToString())
        return broken.with_name(name)

    def on_the_cpu(nodes):
        nodes[-1].output[0] = "scores"
        nodes.append(onnx.helper.make_node("Hardmax", ["scores"], ["logits"]))

    def wrong_heads(nodes):
        attention = next(node for node in nodes if node.op_type == "PagedAttention")
        next(each for each in attention.attribute if each.name == "kv_num_heads").i = 1

    reports = inspect([changed("a.onnx", on_the_cpu), changed("b.onnx", wrong_heads)])
    assert all("error" in report for report in reports.values()), reports
