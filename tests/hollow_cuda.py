"""Loads the installed ONNX Runtime's real CUDA provider on a machine with no GPU.

NVIDIA's libraries are replaced by hollow ones. So kernel lookup, placement, the conditions for
capture and each kernel's checks of shapes and attributes are ONNX Runtime's own, and nothing is
computed. As a script, this reports on graphs, and needs the folder from `build` in LD_LIBRARY_PATH.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def build(provider: Path, folder: Path) -> None:
    """Compile a stand-in for each NVIDIA library that the provider links to."""
    elf = subprocess.check_output(["readelf", "-W", "--dynamic", "--dyn-syms", provider], text=True)
    functions = sorted(set(re.findall(r" UND (_*cu\w+)", elf)))
    rest = folder / "rest.c"
    rest.write_text(
        "".join(f"__attribute__((weak)) int {f}() {{ return 0; }}\n" for f in functions)
    )
    sources = [Path(__file__).with_suffix(".c"), rest]
    subprocess.run(["cc", "-c", "-fPIC", *sources], cwd=folder, check=True)
    for name in re.findall(r"Shared library: \[(libcu.*)\]", elf):
        link = ["cc", "-shared", f"-Wl,-soname,{name},--default-symver", "-o", name]
        subprocess.run([*link, "hollow_cuda.o", "rest.o"], cwd=folder, check=True)


def inspect(graph: str) -> dict[str, list[str] | int]:
    """Load a built graph with capture on, and run a prompt and a decode. Lists each provider's ops,
    and counts the decode's launches.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for setting in json.loads(Path(graph).with_name("manifest.json").read_text())[
        "settings"
    ].items():
        options.add_session_config_entry(*setting)
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/placed.onnx"  # it has the copies as nodes
        providers = [("CUDAExecutionProvider", {"enable_cuda_graph": "1"})]
        session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
        placed = onnx.load(options.optimized_model_filepath, load_external_data=False)
    ops = {"copies": [n.name for n in placed.graph.node if n.op_type.startswith("Memcpy")]}
    for part in session.get_provider_graph_assignment_info():
        ops.setdefault(part.ep_name, []).extend(node.op_type for node in part.get_nodes())
    _step(session, placed, 0, 40)
    before = _launches()
    _step(session, placed, 40, 1)
    return ops | {"launches": _launches() - before}


def _launches():
    libraries = Path(os.environ["LD_LIBRARY_PATH"]).glob("libcu*")
    return sum(ctypes.CDLL(path).hollowLaunches() for path in libraries)


def _is_paged(model):
    return any(each.name == "page_table" for each in model.graph.input)


def _step(session, model, past, new):
    sizes = {"pages": 2, "page_tokens": 256, "batch": 1, "cache_tokens": 64}
    values = {
        "input_ids": [1] * new,
        "position_ids": range(past, past + new),
        "cumulative_lengths": [0, new],
        "past_lengths": [past],
        "page_table": [1],
        "logit_rows": [new - 1],
        "attention_metadata": [new, 256, past + new],
        "last_positions": [past + new - 1],
        "capacity": [64],
        "adapters": [1] * (new if _is_paged(model) else 1),
        "result_adapters": [1],
        "first_result": [new - 1],
    }
    binding = session.io_binding()
    binding.bind_output("logits", "cuda")
    held = []
    for each in model.graph.input:
        tensor = each.type.tensor_type
        if each.name in values:
            array = np.array(values[each.name], np.int32, ndmin=len(tensor.shape.dim))
            binding.bind_cpu_input(each.name, array[: tensor.shape.dim[0].dim_value or None])
        else:
            shape = [size.dim_value or sizes[size.dim_param] for size in tensor.shape.dim]
            array = np.zeros(shape, np.uint32)
            buffer = "cuda", 0, tensor.elem_type, shape, array.ctypes.data
            binding.bind_input(each.name, *buffer)
            binding.bind_output(each.name.replace("past", "present"), *buffer)
        held.append(array)
    uncaptured = onnxruntime.RunOptions()
    uncaptured.add_run_config_entry("gpu_graph_id", "-1")
    session.run_with_iobinding(binding, uncaptured)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        try:
            print(json.dumps(inspect(path)))
        except Exception as error:
            print(json.dumps({"error": str(error)}))
