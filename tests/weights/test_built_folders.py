"""`prepare` and `build`, from folders on disk."""

import hashlib
import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from checkpoints import tiny_gpt2, tiny_llama
from safetensors.torch import load_file, save_file
from scipy.linalg import hadamard

from kvdecode import runtime
from kvdecode.errors import ModelError, RequestError
from kvdecode.files import locate
from kvdecode.graphs import prepare
from kvdecode.graphs.manifest import GpuTarget, Manifest, graph_file
from kvdecode.loading import load
from kvdecode.weights import build, built_folder
from kvdecode.weights.formats import INT8, Format
from kvdecode.weights.readers import open_weights

PRECISIONS = ["auto", "fp32", "fp16", "bf16", "int8", "int6", "int4"]
tied_llama = partial(tiny_llama, tie_word_embeddings=True)
biased_llama = partial(tiny_llama, attention_bias=True, mlp_bias=True, dtype=torch.bfloat16)
wide_llama = partial(tied_llama, hidden_size=64, intermediate_size=128, num_attention_heads=4)
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def llama(tmp_path):
    tiny_llama(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def prepared(folder, precision="auto"):
    return contents(prepare(locate(folder), precision))


def graph_of(entry):
    path = graph_file(entry, next(iter(Manifest.read(entry).graphs)))
    return onnx.load(path, load_external_data=False).graph


def matrices(entry):
    """The name and the format of each matrix that a stage reads, in their order."""
    (node,) = graph_of(entry).node
    fields = {a.name: a.s.decode() or a.i for a in node.attribute}
    return [
        (node.input[fields[f"{i}.weights"]], str(Format(fields[f"{i}.grid"], fields[f"{i}.bits"])))
        for i in range(fields["count"])
        if f"{i}.weights" in fields
    ]


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("make", [wide_llama, biased_llama, tiny_gpt2])
def test_a_built_folder_packs_like_its_checkpoint(tmp_path, out, monkeypatch, make, precision):
    make(tmp_path / "model")
    expected = prepared(tmp_path / "model", precision)
    monkeypatch.setattr(
        "kvdecode.weights.rows.SLAB_VALUES", 3000
    )  # nor may the cuts between slabs matter
    build(locate(tmp_path / "model"), out, precision)
    shutil.rmtree(tmp_path / "model")
    assert prepared(out) == expected
    assert prepare(locate(out), precision) == prepare(locate(out), "auto")


def test_the_graph_is_valid_and_its_weights_are_aligned_and_in_order(tmp_path):
    model = biased_llama(tmp_path / "model")
    entry = prepare(locate(tmp_path / "model"), "auto")
    manifest, graph = Manifest.read(entry), graph_of(entry)
    assert (manifest.precision, list(manifest.graphs)) == (
        "bf16",
        ["fp16", "fp32", "int16", "int8"],
    )
    assert manifest.parameters == model.num_parameters()
    for dtype in manifest.graphs:
        onnx.checker.check_model(graph_file(entry, dtype))
    places = {t.name: {e.key: e.value for e in t.external_data} for t in graph.initializer}
    offsets = [int(places[name]["offset"]) for name, _ in matrices(entry)]
    assert len(offsets) == 10
    assert offsets == sorted(offsets)
    assert all(offset % 4096 == 0 for offset in offsets)


@pytest.mark.parametrize(
    ("make", "precision", "embedding", "head", "shared"),
    [
        (tied_llama, "auto", "fp32", "fp32", True),
        (tied_llama, "int8", "int8", "int8", True),
        (tied_llama, "int4", "int8", "int8", True),
        (wide_llama, "int4", "int6", "int6", True),
        (wide_llama, "int6", "int8", "int8", True),
        (tiny_llama, "int8", "int8", "int8", False),
        (tiny_gpt2, "int4", "fp16", "fp16", True),
        (partial(tiny_gpt2, dtype=torch.bfloat16), "int8", "bf16", "bf16", True),
        (partial(tiny_gpt2, tie_word_embeddings=False), "int4", "int8", "fp16", False),
    ],
)
def test_formats_of_the_embedding_and_head(tmp_path, make, precision, embedding, head, shared):
    model = make(tmp_path / "model")
    entry = prepare(locate(tmp_path / "model"), precision)
    found = matrices(entry)
    assert (found[0][1], found[-1][1]) == (embedding, head)
    assert not dict(found).get("positions.weight", "").startswith("int")
    assert (found[0][0] == found[-1][0]) == shared
    assert Manifest.read(entry).parameters == model.num_parameters()


@pytest.mark.parametrize(
    ("precision", "fast_words", "format", "kv_dtype"),
    [
        ("auto", True, "int16", "fp16"),
        ("auto", False, "bf16", "fp16"),
        ("fp16", True, "int16", "fp16"),
        ("fp32", True, "fp32", "fp32"),
        ("int8", True, "int8", "int16"),
        ("int8", False, "int8", "fp16"),
    ],
)
def test_where_16_bit_integers_are_used(
    tmp_path, monkeypatch, precision, fast_words, format, kv_dtype
):
    biased_llama(tmp_path / "model")
    monkeypatch.setattr(runtime, "has_fast_words", lambda: fast_words)
    loaded = load(tmp_path / "model", runtime.Options(device="cpu"), precision=precision)
    assert {found for _, found in matrices(loaded.files[0])} == {format}
    assert loaded.runner.kv_dtype == kv_dtype


def test_auto_keeps_each_matrix_exact_when_types_are_mixed(llama):
    narrowed = [DOWN, "model.layers.0.self_attn.q_proj.weight"]
    edit_tensors(
        llama / "model.safetensors", lambda t: t.update({n: t[n].half() for n in narrowed})
    )
    entry = prepare(locate(llama), "auto")
    found = dict(matrices(entry))
    assert (found["layers.1.down.weight"], found["layers.0.query.weight"]) == ("fp16", "fp32")
    assert list(Manifest.read(entry).graphs) == ["fp32", "fp16", "int16", "int8"]


@pytest.mark.parametrize(("factor", "shared"), [(1, True), (2, False)])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, out, factor, shared):
    head = factor * tied_llama(tmp_path).lm_head.weight
    edit_tensors(tmp_path / "model.safetensors", lambda t: t.update({"lm_head.weight": head}))
    build(locate(tmp_path), out, "auto")
    assert ("head.weight" not in load_file(out / "weights.safetensors")) == shared


def test_shards_and_saver_details_change_nothing(tmp_path, llama):
    tiny_llama(tmp_path / "sharded", max_shard_size="40KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    edit_json(tmp_path / "sharded/config.json", transformers_version="4.0", _name_or_path="x")
    assert prepared(tmp_path / "sharded") | {"config.json": 0} == prepared(llama) | {
        "config.json": 0
    }


def test_gpt2_may_lack_its_prefix(tmp_path):
    tiny_gpt2(tmp_path / "full").transformer.save_pretrained(tmp_path / "bare")
    assert "wte.weight" in load_file(tmp_path / "bare/model.safetensors")
    assert prepared(tmp_path / "bare")["weights.bin"] == prepared(tmp_path / "full")["weights.bin"]


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_a_built_folder_reads_as_the_docs_say(tmp_path, out, precision):
    fused = tiny_gpt2(tmp_path / "model", n_embd=51).transformer.h[1].attn.c_attn
    build(locate(tmp_path / "model"), out, precision)
    tensors = load_file(out / "weights.safetensors")
    assert torch.equal(tensors["layers.1.key.bias"], fused.bias[51:102])
    values, expected = tensors["layers.1.key.weight"], fused.weight.T[51:102]
    if precision == "int4":
        values = torch.stack([values % 16, values // 16], -1).flatten(1)[:, :51].float() - 8
    if precision != "fp32":
        scales = tensors["layers.1.key.scales"].float().repeat_interleave(32, 1)[:, :51]
        expected = (
            (expected / scales).round().clip(*(-8, 7) if precision == "int4" else (-127, 127))
        )
    assert torch.equal(values.float(), expected)


@pytest.mark.parametrize(("precision", "noise"), [("int8", 0.01), ("int6", 0.03)])
def test_rotated_matrices_read_as_the_docs_say(tmp_path, out, precision, noise):
    expected = wide_llama(tmp_path / "model").model.layers[1].mlp.down_proj.weight.detach().numpy()
    build(locate(tmp_path / "model"), out, precision)
    tensors = load_file(out / "weights.safetensors")
    values = tensors["layers.1.down.weight"].numpy().astype(int)
    if precision == "int6":
        three = values.reshape(-1, 3)
        values = np.column_stack([three % 64, three // 64 @ [1, 4, 16]]) - 32
    scaled = values.reshape(-1, 64) * tensors["layers.1.down.rotated_scales"].numpy().reshape(-1, 1)
    signs = [(-1) ** (k & k >> 3).bit_count() for k in range(64)]
    found = (scaled @ hadamard(64) * signs / 8).reshape(expected.shape)
    assert np.linalg.norm(found - expected) < noise * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["int8", "int6"])
def test_a_gpu_gets_no_rotated_matrix(tmp_path, out, precision):
    wide_llama(tmp_path / "model")
    build(locate(tmp_path / "model"), out, precision)
    rotated, _ = open_weights(locate(out), "auto")
    for source in (out, tmp_path / "model"):
        plain, _ = open_weights(locate(source), precision, rotates=False)
        rows, expected = (each.rows("layers.1.down.weight", 0, 64) for each in (plain, rotated))
        assert rows.format == INT8
        assert np.linalg.norm(rows.floats() - expected.floats()) < 0.03 * np.linalg.norm(
            rows.floats()
        )


def test_a_rotated_block_that_could_overflow_is_refused(tmp_path, out):
    wide_llama(tmp_path / "model")
    build(locate(tmp_path / "model"), out, "int8")
    edit_tensors(out / "weights.safetensors", lambda t: t["layers.1.down.weight"][3].fill_(71))
    with pytest.raises(ModelError, match=r"layers\.1\.down.*out of range"):
        prepare(locate(out), "auto")


def test_the_fingerprint_never_changes(tmp_path):
    """Saved files record it. Its inputs here owe nothing to any library's version."""
    shapes = {"wte.weight": [3, 2], "wpe.weight": [4, 2], "ln_f.weight": [2], "ln_f.bias": [2]}
    modules = {"ln_1": [2], "ln_2": [2], "attn.c_attn": [2, 6], "attn.c_proj": [2, 2]}
    for module, shape in (modules | {"mlp.c_fc": [2, 8], "mlp.c_proj": [8, 2]}).items():
        shapes |= {f"h.0.{module}.weight": shape, f"h.0.{module}.bias": shape[-1:]}
    tensors = {n: torch.arange(np.prod(s)).float().reshape(s) for n, s in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = (
        '{"model_type":"gpt2","n_embd":2,"n_head":1,"n_layer":1,"n_positions":4,"vocab_size":3}'
    )
    (tmp_path / "config.json").write_text(config)
    edit_json(tmp_path / "config.json", torch_dtype="float32", dtype="float32", use_cache=False)

    documented = hashlib.sha256(f"{config}\n".encode())
    for name in sorted(tensors):
        documented.update(f'["{name}","F32",{shapes[name]}]\n'.replace(" ", "").encode())
        documented.update(tensors[name].numpy().tobytes())
    for precision in ("auto", "int4"):
        found = Manifest.read(prepare(locate(tmp_path), precision)).fingerprint
        assert found == documented.hexdigest()
        assert found == "49302718a665b8e82b91d489860116ad705f3e86bc45c12bf54eea2b657e0c10"


@pytest.mark.parametrize(
    ("change", "precision", "message"),
    [
        (lambda t: t.pop(DOWN), "auto", f"no tensor {DOWN}"),
        (lambda t: t.pop("lm_head.weight"), "auto", "no tensor lm_head"),
        (lambda t: t.update({DOWN: t[DOWN][1:]}), "auto", rf"{DOWN}.*\[71, 107\].*\[72, 107\]"),
        (lambda t: t.update({DOWN: t[DOWN].char()}), "int8", f"{DOWN}.*quantised, as I8"),
        (lambda t: t[DOWN][-1].fill_(torch.nan), "int8", f"{DOWN}.*NaN"),
        (lambda t: t["model.norm.weight"].fill_(torch.inf), "auto", "model.norm.*infinity"),
        (lambda t: t[DOWN][3].fill_(1e5), "fp16", f"{DOWN}.*too large for fp16"),
    ],
)
def test_bad_tensors_are_named_and_nothing_is_lost(llama, out, change, precision, message):
    build(locate(llama), out, "auto")
    before = contents(out)
    edit_tensors(llama / "model.safetensors", change)
    with pytest.raises(ModelError, match=message):
        prepare(locate(llama), precision)
    with pytest.raises(ModelError, match=message):
        build(locate(llama), out, precision)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_damaged_files_are_named(llama, out, damage, message):
    build(locate(llama), out, "auto")
    for path in (llama / "model.safetensors", out / "weights.safetensors"):
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(ModelError, match=f"{path.name} .*{message}"):
            prepare(locate(path.parent), "auto")


def test_precisions_are_checked(llama, out):
    with pytest.raises(RequestError, match=r"int3.*int4"):
        prepare(locate(llama), "int3")
    with pytest.raises(RequestError, match="int3"):
        build(locate(llama), out, "int3")
    build(locate(llama), out, "int8")
    with pytest.raises(ModelError, match="built at precision int8"):
        prepare(locate(out), "fp32")
    with pytest.raises(ModelError, match="built at precision int8"):
        build(locate(out), out, "int4")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 4}, "version 4.*Upgrade"), ({"precision": []}, r"precision.*Build a new")],
)
def test_a_record_that_cannot_be_read_is_refused_even_when_cached(llama, out, change, message):
    build(locate(llama), out, "auto")
    prepare(locate(out), "auto")
    edit_json(out / "kvdecode.json", **change)
    with pytest.raises(ModelError, match=message):
        prepare(locate(out), "auto")


def test_a_build_replaces_an_empty_folder_or_an_earlier_build(llama, out):
    out.mkdir()
    build(locate(llama), out, "int8")
    build(locate(llama), out, "int4")
    before = contents(out)
    assert json.loads(before["kvdecode.json"])["precision"] == "int4"
    build(locate(out), out, "auto")
    assert contents(out) == before


@pytest.mark.parametrize("name", ["notes.txt", "chat_template.jinja", ".hidden"])
def test_a_build_never_deletes_the_users_files(llama, out, name):
    build(locate(llama), out, "auto")
    (out / name).write_text("mine")
    for output in (out, out / name, llama):
        with pytest.raises(RequestError, match="Choose a new or empty folder"):
            build(locate(llama), output, "int8")
    assert (out / name).read_text() == "mine"


def test_a_file_that_arrives_during_a_build_is_kept(llama, out, monkeypatch):
    out.mkdir()
    monkeypatch.setattr(built_folder, "write", lambda *_: (out / "late").write_text("mine"))
    with pytest.raises(RequestError, match="late"):
        build(locate(llama), out, "auto")
    assert contents(out) == {"late": b"mine"}


def prepare_in_new_process(folder, report, target=None):
    code = "import sys; from kvdecode import files, graphs\n"
    code += "from kvdecode.graphs.manifest import GpuTarget\n"
    code += f"graphs.prepare(files.locate(sys.argv[1]), 'int8', {target}); print({report})"
    return subprocess.check_output([sys.executable, "-c", code, folder], text=True)


def test_a_cache_hit_imports_nothing_heavy(llama):
    prepare(locate(llama), "int8")
    modules = prepare_in_new_process(llama, "*sys.modules").split()
    assert not {"onnx", "huggingface_hub", "safetensors", "ml_dtypes"} & set(modules)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("target", [None, GpuTarget(provider="cuda", dtype="fp16", form="paged")])
def test_memory_does_not_grow_with_a_tensor(llama, target):
    def peak():
        status = prepare_in_new_process(llama, "open('/proc/self/status').read()", target)
        return 1024 * int(status.split("VmHWM:")[1].split()[0])

    small, table = peak(), torch.ones(300_000, 72)
    edit_tensors(llama / "model.safetensors", lambda t: t.pop("lm_head.weight"))
    edit_tensors(
        llama / "model.safetensors", lambda t: t.update({"model.embed_tokens.weight": table})
    )
    edit_json(llama / "config.json", vocab_size=len(table), tie_word_embeddings=True)
    assert peak() - small < table.nbytes / 2
