"""A model that cannot be run gives one error, with the file, the cause and the cure."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from checkpoints import VOCAB_SIZE
from onnx import TensorProto, helper
from onnx_files import linear, model_of, split, write

from kvdecode import LLM, ModelError, NumericsError
from kvdecode.files import locate
from kvdecode.weights import build

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
WHOLE = linear(width=512).SerializeToString()
GRAPH, DATA = split(linear(), "model.onnx_data")


def refusal(model):
    with pytest.raises(ModelError) as caught:
        LLM(model)
    return str(caught.value)


def decoder(table):
    """Its logits are a token's row of the table, times a factor that every token adds to."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("Gather", ["scales", "input_ids"], ["each"]),
        helper.make_node("CumSum", ["each", "time"], ["scale"]),
        helper.make_node("Mul", ["rows", "scale"], ["logits"]),
    ]
    scales = np.linspace([1], [2], len(table), dtype=np.float32)
    weights = {"table": table.astype(np.float32), "scales": scales, "time": np.array(1)}
    model = model_of(nodes, weights)
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "new"])
    logits = helper.make_tensor_value_info(
        "logits", TensorProto.FLOAT, ["batch", "new", len(table)]
    )
    model.graph.input[0].CopyFrom(ids)
    model.graph.output[0].CopyFrom(logits)
    return model.SerializeToString()


def tokenizer_of(size):
    vocabulary = {f"({i})": i for i in range(size)}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).to_str().encode()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        pytest.param(LFS, "Git LFS pointer.*git lfs pull", id="lfs"),
        pytest.param(b"", "is empty.*Download", id="empty"),
        pytest.param(WHOLE[:500_000], "truncated.*500,000 bytes.*Download", id="half"),
        pytest.param(WHOLE[:-1], "truncated", id="last byte"),
        pytest.param(WHOLE[:-6], "truncated.*opsets", id="last field"),
        pytest.param(WHOLE[:-6] + bytes(6), "damaged", id="zeros"),
        pytest.param(b"<!DOCTYPE html><html>", "not an ONNX model.*web page", id="html"),
        pytest.param(b"PK\3\4" + bytes(99), "not an ONNX model.*PyTorch", id="zip"),
        pytest.param(b"GGUF\3\0\0\0", "not an ONNX model.*GGUF", id="gguf"),
        pytest.param(b"Entry not found", "not an ONNX model.*Entry not found", id="text"),
    ],
)
def test_bad_graph(tmp_path, graph, message):
    write(tmp_path, {"model.onnx": graph})
    assert re.search(rf"model\.onnx .*{message}", refusal(tmp_path))


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "missing.*Copy"), (LFS, "Git LFS pointer"), (DATA[:-1], "truncated.*16,383.*16,384")],
    ids=["missing", "lfs", "truncated"],
)
@pytest.mark.parametrize("with_length", [True, False])
def test_bad_data(tmp_path, data, message, with_length):
    graph = GRAPH if with_length else GRAPH.replace(b"length", b"unused")
    write(tmp_path, {"model.onnx": graph} | ({"model.onnx_data": data} if data else {}))
    assert re.search(rf"model\.onnx_data is .*{message}", refusal(tmp_path / "model.onnx"))


@pytest.mark.parametrize("what", ["opset", "IR version"])
def test_too_new_names_the_limit_that_ort_does(tmp_path, what):
    model = linear()
    if what == "opset":
        model.opset_import[0].version = 99
    else:
        model.ir_version = 99
    with pytest.raises(Exception, match="99") as plain:
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    limit = re.findall(r"\d+", str(plain.value))[-1]
    message = refusal(write(tmp_path, {"model.onnx": model.SerializeToString()}))
    assert re.search(rf"model\.onnx has ONNX {what} 99.*up to {limit}\. Upgrade", message)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "genai_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize("export", [True, False])
def test_broken_json(tmp_path, llama, name, export):
    if export:
        write(tmp_path, {"model.onnx": decoder(np.eye(300))})
    else:
        shutil.copytree(llama[0], tmp_path, dirs_exist_ok=True)
    message = refusal(write(tmp_path, {name: b'{\n"model": '}))
    assert re.search(rf"{re.escape(str(tmp_path / name))} .*line 2.*again", message)


@pytest.mark.parametrize(
    ("name", "broken", "mended"),
    [
        ("generation_config.json", b"{", b"{}"),
        ("tokenizer.json", b"{}", tokenizer_of(VOCAB_SIZE)),
    ],
    ids=["not JSON", "not a tokenizer"],
)
def test_a_built_folders_own_file_is_named(tmp_path, llama, name, broken, mended):
    build(locate(llama[0]), folder := tmp_path / "built", "auto")
    assert str(folder / name) in refusal(write(folder, {name: broken}))
    LLM(write(folder, {name: mended})).close()


def test_an_unsupported_checkpoint_points_to_the_export_beside_it(tmp_path):
    write(tmp_path, {"config.json": b'{"model_type": "other"}', "model.safetensors": b""})
    assert "variant" not in refusal(tmp_path)
    write(tmp_path, {"onnx/model.onnx": decoder(np.eye(300))})
    assert re.search(r"not supported.*variant.*onnx/model\.onnx", refusal(tmp_path))
    with pytest.warns(UserWarning, match="no KV cache"):
        LLM(tmp_path, variant="onnx/model.onnx").close()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: LFS, "Git LFS pointer"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged"),
    ],
)
def test_bad_safetensors(tmp_path, llama, damage, message):
    weights = shutil.copytree(llama[0], tmp_path / "model") / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    assert re.search(rf"model\.safetensors .*{message}", refusal(weights.parent))


@pytest.mark.parametrize("export", [True, False])
def test_tokenizer_larger_than_the_vocabulary(tmp_path, llama, export):
    if export:
        write(tmp_path, {"model.onnx": decoder(np.eye(VOCAB_SIZE))})
    else:
        shutil.copytree(llama[0], tmp_path, dirs_exist_ok=True)
    LLM(write(tmp_path, {"tokenizer.json": tokenizer_of(VOCAB_SIZE)})).close()
    message = refusal(write(tmp_path, {"tokenizer.json": tokenizer_of(VOCAB_SIZE + 1)}))
    assert re.search(rf"tokenizer\.json.*{VOCAB_SIZE + 1} tokens.*only {VOCAB_SIZE}", message)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_unsound_logits_fail_only_their_request(tmp_path, value):
    table = np.roll(np.eye(300), 1, axis=1)
    table[290] = value
    with LLM(write(tmp_path, {"model.onnx": decoder(table)})) as llm:
        with pytest.raises(NumericsError):
            llm.generate([288], max_tokens=5)
        bad, good = llm.generate_batch([[288], [7]], max_tokens=5)
    assert (bad.finish_reason, bad.token_ids) == ("error", [289, 290])
    assert good.token_ids == [8, 9, 10, 11, 12]


def test_the_first_bad_cache_is_named(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data/optimum1-bloom", tmp_path / "model")
    model = onnx.load(folder / "model.onnx")
    table = next(t for t in model.graph.initializer if t.name.endswith("word_embeddings.weight"))
    rows = onnx.numpy_helper.to_array(table).copy()
    rows[201] = np.nan
    table.name, name = "head", table.name
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows, name))
    for node in model.graph.node:
        if node.op_type != "Gather" and name in node.input:
            node.input[list(node.input).index(name)] = "head"
    onnx.save(model, folder / "model.onnx")
    with LLM(folder) as llm:
        with pytest.raises(NumericsError, match=r"first cache to go bad is \w+\.0\.key"):
            llm.generate([5, 201], max_tokens=1)
        assert llm.generate([5, 6], max_tokens=1).finish_reason == "length"
