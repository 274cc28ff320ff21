"""Every node of the CUDA graphs against the installed ONNX Runtime's CUDA provider.

hollow_cuda.py says what is real here. These tests show nothing about the values computed.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import gpu_families
import hollow_cuda
import onnx
import onnxruntime
import pytest
from checkpoints import GPU_GPT2, GPU_LLAMA, tiny_gpt2, tiny_llama

from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.graphs.manifest import GpuTarget, graph_file

PROVIDER = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
HAS_BOUNDS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 29)
FORMS = [("shared", False), ("paged", False), *([("paged", True)] if HAS_BOUNDS else [])]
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


def graph_for(folder, precision, dtype, form, bounds):
    target = GpuTarget(provider="cuda", dtype=dtype, form=form, bounds=bounds)
    entry = prepare(locate(folder), precision, target)
    return graph_file(entry, dtype)


@pytest.mark.parametrize(
    ("models", "precisions"),
    [
        (MODELS, ["auto", "int8", "int4"]),
        (gpu_families.MODELS | gpu_families.EXTREMES, ["auto"]),
        (gpu_families.EVEN_EXPERTS, ["auto", "int4"]),
    ],
    ids=["precisions", "families", "experts"],
)
def test_every_node_has_a_cuda_kernel_that_accepts_its_inputs(
    tmp_path, inspect, models, precisions
):
    for name, make in models.items():
        make(tmp_path / name)
    cases = {
        graph_for(tmp_path / name, precision, dtype, *form): (name, precision, dtype, *form)
        for name, precision, dtype, form in product(models, precisions, ["fp16", "bf16"], FORMS)
    }
    for graph, report in inspect(list(cases)).items():
        assert report.keys() == {"copies", "CUDAExecutionProvider"}, (cases[graph], report)
        assert report["copies"] == [], cases[graph]
        written = onnx.load(graph, load_external_data=False).graph.node
        # A missing kernel can also be hidden by a cast to another type, or by an op's expansion.
        assert sorted(report["CUDAExecutionProvider"]) == sorted(n.op_type for n in written)


def test_the_check_notices_a_node_that_cuda_cannot_run(tmp_path, inspect):
    MODELS["llama"](tmp_path / "model")
    graph = graph_for(tmp_path / "model", "auto", "fp16", "paged", False)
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
