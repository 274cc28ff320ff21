"""A decoder whose embedding is a file of its own takes ids."""

import numpy as np
import onnx
import onnx.parser
import pytest
from recurrent_exports import HIDDEN, VOCAB, Hybrid, export

from kvdecode import LLM, ModelError, RequestError
from kvdecode.exports.files import variants

IDS = np.random.default_rng(0).integers(0, VOCAB, 40).tolist()


def write(folder, form=None):
    (onnx_folder := folder / "onnx").mkdir()
    decoder, embedding = (
        onnx_folder / "decoder_model_merged.onnx",
        onnx_folder / "embed_tokens.onnx",
    )
    return export(form or Hybrid(), decoder, embedding=embedding), decoder, embedding


def assert_runs_as(model, folder, tolerance=3e-4):
    for _ in range(2):  # The second load reads the findings from the cache.
        with LLM(folder, threads=1) as llm:
            np.testing.assert_allclose(llm.logits(IDS), model.reference(IDS), atol=tolerance)


@pytest.mark.parametrize("names", ["transformers.js", "opaque"])
@pytest.mark.parametrize("per_layer", [False, True])
def test_each_output_feeds_its_input(per_layer, names, tmp_path):
    model, *graphs = write(tmp_path, Hybrid(per_layer=per_layer, names=names))
    for path in graphs:
        data = f"{path.name}_data"
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=data)
    assert_runs_as(model, tmp_path)


def test_an_embedding_of_another_type_and_opset_that_also_takes_images(tmp_path):
    model, _, path = write(tmp_path)
    graph = onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["": 11]>
        g (int64[B,S] input_ids, float16[N,{HIDDEN}] image_features) => (float16[B,S,{HIDDEN}] out)
        {{ table = Concat<axis=0>(words, image_features) rows = Gather(table, input_ids)
           wider = Unsqueeze<axes=[0]>(rows) out = Squeeze<axes=[0]>(wider) }}""")
    words = model.words.weight.detach().half()
    model.words.weight.data = words.float()
    graph.graph.initializer.append(onnx.numpy_helper.from_array(words.numpy(), "words"))
    onnx.save(graph, path, save_as_external_data=True, location="words")
    assert_runs_as(model, tmp_path)


def test_a_changed_embedding_is_noticed(tmp_path):
    model, _, path = write(tmp_path)
    with LLM(tmp_path, threads=1) as llm, llm.context() as context:
        context.append(IDS)
        context.save(tmp_path / "saved")
    graph, model.words.weight.data = onnx.load(path), -model.words.weight.data
    (table,) = graph.graph.initializer
    table.raw_data = model.words.weight.detach().numpy().tobytes()
    onnx.save(graph, path)
    assert_runs_as(model, tmp_path)
    with LLM(tmp_path, threads=1) as llm, pytest.raises(ModelError, match="another model"):
        llm.restore(tmp_path / "saved")


def test_the_decoders_own_file_takes_hidden_states(tmp_path):
    model, decoder, _ = write(tmp_path)
    with LLM(decoder, threads=1) as llm, llm.context() as context:
        rows = model.words.weight.detach().numpy()[IDS]
        got = [context.append_embeddings(part) for part in np.split(rows, [33, 34])]
        context.rewind(35)
        again = context.append_embeddings(rows[35:])
    np.testing.assert_allclose(np.concatenate(got), model.reference(IDS), atol=3e-4)
    np.testing.assert_allclose(again, model.reference(IDS)[35:], atol=3e-4)


def test_a_decoder_that_takes_ids_leaves_it_out(tmp_path):
    _, decoder, embedding = write(tmp_path)
    embedding.write_bytes(b"not read")
    assert_runs_as(export(Hybrid(), decoder), tmp_path)


def test_a_joined_decoder_takes_hidden_states_too(tmp_path):
    model, decoder, _ = write(tmp_path)
    rows, expected = model.words.weight.detach().numpy()[IDS], model.reference(IDS)
    with LLM(decoder, threads=1) as alone, alone.context() as context:
        context.save(tmp_path / "empty")
        context.append_embeddings(rows[:35])
        context.save(tmp_path / "saved")
    with LLM(tmp_path, threads=1) as llm:
        context = llm.restore(tmp_path / "empty")
        with pytest.raises(RequestError, match="shape"):
            context.append_embeddings([1.0])
        context.append(IDS)
        with pytest.raises(RequestError, match="cannot hold both"):
            context.append_embeddings(rows)
        context.rewind(0)
        np.testing.assert_allclose(context.append_embeddings(rows[:35]), expected[:35], atol=3e-4)
        for each in (context.fork(), llm.restore(tmp_path / "saved")):
            np.testing.assert_allclose(each.append_embeddings(rows[35:]), expected[35:], atol=3e-4)
        assert llm.stats().pages_used == 0
    with pytest.raises(RequestError, match="closed"):
        context.logits()


def test_another_models_embedding_is_left_out_with_a_warning(tmp_path):
    model, _, path = write(tmp_path)
    text = """<ir_version: 8, opset_import: ["": 17]> g (int64[B,S] ids) => (float[B,S,2] out)
        <float[1,2] table = {1, 2}> { out = Gather(table, ids) }"""
    onnx.save(onnx.parser.parse_model(text), path)
    with pytest.warns(UserWarning, match=r"No output of .*embed_tokens\.onnx fits"):
        llm = LLM(tmp_path, threads=1)
    got = llm.context().append_embeddings(model.words.weight.detach().numpy()[IDS])
    np.testing.assert_allclose(got, model.reference(IDS), atol=3e-4)


@pytest.mark.parametrize(
    ("decoder", "chosen"),
    [("", ""), ("_q4", "_q4"), ("_q4f16", "_q4f16"), ("_int8", ""), ("_fp16", "_fp16")],
)
def test_the_embedding_has_the_decoders_precision_or_the_widest(decoder, chosen):
    names = [f"onnx/embed_tokens{suffix}.onnx" for suffix in ("_fp16", "_q4", "_q4f16", "")]
    names += ["embed_tokens_int8.onnx", "onnx/vision_embedding.onnx"]
    found = variants.embedding(f"onnx/decoder_model_merged{decoder}.onnx", names)
    assert found == f"onnx/embed_tokens{chosen}.onnx"
