"""The cache, the arguments, devices and memory."""

import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from fused import original_logits, write
from rewrites import DATA, Editor, ids, note, rewritten

from kvdecode import LLM, ModelError, runtime
from kvdecode.exports import rewriting
from kvdecode.exports.files.export import Export
from kvdecode.files.cache import entries
from kvdecode.graphs.manifest import GpuTarget, Manifest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "export")


def in_new_process(model, report):
    code = "import sys, kvdecode; llm = kvdecode.LLM(sys.argv[1], device='cpu', threads=1)\n"
    code += f"print(llm.stats().runner, {report})"
    return subprocess.check_output([sys.executable, "-c", code, model], text=True).split()


def test_the_source_is_untouched_and_the_entries_are_named(folder):
    def files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}

    before = files()
    rewritten(folder, precision="int8").close()
    assert files() == before
    kinds = ("findings", "rewrite", "rewrite to int8")
    model = str(folder.resolve() / "model.onnx")
    assert [(each.model, each.kind) for each in entries()] == [(model, kind) for kind in kinds]


def test_a_second_load_reads_no_graph(folder):
    rewritten(folder).close()
    runner, *modules = in_new_process(folder, "*sys.modules")
    assert runner == "paged"
    assert not {"onnx", "kvdecode.exports.rewriting.building"} & set(modules)


def test_a_refusal_is_remembered_and_keeps_no_weights(folder, monkeypatch):
    with Editor(folder) as editor:
        editor.append(editor.nodes("MatMul")[1], "y = Softsign(x)")
    first = note(folder)
    monkeypatch.delattr("kvdecode.exports.rewriting.building.Rewriter")
    assert "Softsign" in first == note(folder)
    assert next(each.bytes for each in entries() if each.kind == "rewrite") < 2000


@pytest.mark.parametrize("error", [MemoryError(), ModelError("Failed to allocate memory")])
def test_a_lack_of_memory_is_not_remembered(folder, monkeypatch, error):
    with monkeypatch.context() as patch:
        patch.setattr("kvdecode.exports.rewriting.building.Probe", Mock(side_effect=error))
        assert note(folder).startswith("Not rewritten: there was too little memory")
    assert note(folder).startswith("Rewritten")


def test_changed_weights_are_rewritten_again(folder, tmp_path):
    rewritten(folder).close()
    shutil.copyfile(write(tmp_path / "new", 1) / "model.onnx.data", folder / "model.onnx.data")
    with rewritten(folder) as llm:
        np.testing.assert_allclose(llm.logits(ids(9)), original_logits(folder, ids(9)), atol=1e-4)


def test_an_unwritable_cache_leaves_it_as_it_is(folder, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(folder / "model.onnx" / "cache"))
    assert note(folder).startswith("Not rewritten: the model cache cannot be written")


def test_a_length_that_was_not_checked_leaves_it_as_it_is(tmp_path):
    graph = shutil.copy(DATA / "optimum-llama-fp16" / "model.onnx", tmp_path)
    assert note(graph, max_length=4096).startswith("Rewritten")
    assert "checked only up to 4096" in note(graph, max_length=4097)


def test_a_precision_that_cannot_be_had(folder):
    with pytest.raises(ModelError, match=r"fp32 weights, not int8.*allow it to be rewritten"):
        LLM(folder, precision="int8", rewrite=False)
    with pytest.raises(ModelError, match="int4 weights, not int8"):
        LLM(DATA / "genai-phi3-int4", precision="int8")
    with pytest.raises(ModelError, match="not int8, and cannot be rewritten: it has no cache"):
        LLM(DATA / "static-cache", precision="int8")


def test_a_context_outlives_the_choice_to_rewrite(folder, tmp_path):
    greedy = {"max_tokens": 8, "temperature": 0}
    for saved_with in (True, False):
        with LLM(folder, device="cpu", rewrite=saved_with) as llm, llm.context() as context:
            context.append(ids(40))
            context.logits()
            context.save(tmp_path / "saved")
            expected = context.generate(**greedy).token_ids
        with LLM(folder, device="cpu", rewrite=not saved_with) as llm:
            assert llm.restore(tmp_path / "saved").generate(**greedy).token_ids == expected


class Cuda:
    """All that rewriting asks of a device. tests/gpu runs the result."""

    name, gpu = "cuda:0", True

    def target(self, dtype):
        return GpuTarget(provider="cuda", dtype=dtype, form="paged")


def for_cuda(folder, precision):
    export = Export(folder / "model.onnx", None, (folder,), "a model")
    return rewriting.rewrite(export, precision, runtime.Options(threads=1), Cuda())


@pytest.mark.parametrize(
    ("form", "reason"),
    [({"bits": 4}, "repacked only for the CPU"), ({}, "takes precision fp16, int8, int6 or int4")],
)
def test_a_gpu_takes_no_rewrite_that_changes_values_unasked(form, reason, tmp_path):
    with pytest.raises(rewriting.RefusalError, match=reason):
        for_cuda(write(tmp_path / "export", **form), "auto")
    assert entries() == []


@pytest.mark.parametrize(
    ("dtype", "precision", "result"), [(np.float16, "auto", "fp16"), (np.float32, "int4", "int4")]
)
def test_a_gpu_takes_floats(dtype, precision, result, tmp_path):
    made = for_cuda(write(tmp_path / "export", dtype=dtype), precision)
    manifest = Manifest.read(made.folder)
    assert (*manifest.graphs, manifest.precision) == ("fp16", result)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repacking_does_not_hold_the_file(tmp_path):
    code = """if True:
        import sys; from pathlib import Path
        from kvdecode.exports.files.export import Export
        from kvdecode.exports.rewriting.building import Rewriter
        folder = Path(sys.argv[1])
        maker = Rewriter(Export(folder / "model.onnx", None, (folder,), ""), 1)
        def memory(name):
            return 1024 * int(open("/proc/self/status").read().split(name)[1].split()[0])
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS:")
        maker.write_as(folder.parent, "bf16", None)
        print(memory("VmHWM:") - before)
    """
    folder = write(tmp_path / "export", width=512, mlp_width=2048, windows=(-1,) * 16)
    growth = int(subprocess.check_output([sys.executable, "-c", code, folder]))
    assert growth < (folder / "model.onnx.data").stat().st_size / 2
