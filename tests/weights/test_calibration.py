import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import gpu_families
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
from checkpoints import FAMILIES, VOCAB_SIZE, tiny, tiny_gpt2, tiny_llama
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from kvdecode import LLM, ModelError, RequestError, calibration_samples
from kvdecode.context.saved import Saved
from kvdecode.files import cache, locate
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights import Calibration, build
from kvdecode.weights.calibration.gptq import Rounding
from kvdecode.weights.calibration.numpy_ops import NumpyOps
from kvdecode.weights.calibration.threads import workers
from kvdecode.weights.readers import open_weights

PROSE = (Path(__file__).parents[1] / "llm" / "prose.txt").read_text(encoding="utf-8")
EXPORT = Path(__file__).parents[1] / "exports" / "data" / "genai-phi3-int4"
RANDOM = np.random.default_rng(0).integers(0, VOCAB_SIZE, (16, 64)).tolist()


@pytest.fixture(autouse=True)
def few_samples(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration_samples, "SEQUENCES", 16)
    monkeypatch.setattr(calibration_samples, "TOKENS", 64)
    monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A tiny Llama with a token for each byte, and a BOS before every text."""
    folder = tmp_path_factory.mktemp("reader")
    tiny_llama(folder)
    tokens = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.save(str(folder / "tokenizer.json"))
    return folder


def divergence(model, llm, sequences):
    with torch.no_grad():
        exact = model(torch.tensor(sequences)).logits.log_softmax(-1)
    found = torch.tensor(np.stack([llm.logits(ids) for ids in sequences])).log_softmax(-1)
    return float((exact.exp() * (exact - found)).sum(-1).mean())


def calibrate(folder, output, sequences=RANDOM, threads=1):
    build(locate(folder), output, "int4", Calibration(output.name, lambda: sequences, threads))
    return open_weights(locate(output), "auto")[0]


def test_rounding_is_the_optimal_update_after_each_input():
    """The reference solves for the inputs that are still free, with no factorisation."""
    random = np.random.default_rng(0)
    x = (random.normal(size=(500, 200)) @ random.normal(size=(200, 200))).astype(np.float32)
    values = random.normal(size=(9, 200)).astype(np.float32)
    with workers(2) as run:
        rows = Rounding(x, 0.01, run).round(values)

    moments = x.T.astype(float) @ x
    order = np.argsort(-moments.diagonal())
    moments += 0.01 * moments.diagonal().mean() * np.eye(200)
    errors = values - rows.floats()
    for count, column in enumerate(order):
        fixed, free = order[:count], order[count:]
        shift = np.linalg.solve(moments[np.ix_(free, free)], moments[np.ix_(free, fixed)])[0]
        wanted = (values[:, column] + errors[:, fixed] @ shift) / rows.scales[:, column // 32]
        assert abs(wanted.clip(-8, 7) - rows.values[:, column]).max() < 0.501

    steps = rows.scales.repeat(32, axis=1)[:, :200]
    plain = values - (values / steps).round().clip(-8, 7) * steps
    assert np.square(x @ errors.T).sum() < 0.5 * np.square(x @ plain.T).sum()


@settings(max_examples=40)
@given(inputs=st.integers(1, 100), tokens=st.integers(1, 40), magnitude=st.integers(-40, 12))
def test_any_shape_and_dead_inputs_round_within_range(inputs, tokens, magnitude):
    random = np.random.default_rng(inputs)
    x = random.normal(size=(tokens, inputs)).astype(np.float32) * (np.arange(inputs) % 3 > 0)
    values = random.normal(0, 2.0**magnitude, (4, inputs)).astype(np.float32)
    values[0] = 0
    with workers(1) as run:
        rows = Rounding(x, 0.01, run).round(values)
    assert -8 <= rows.values.min() <= rows.values.max() <= 7
    assert not rows.floats()[0].any()
    assert abs(rows.floats() - values).max() <= abs(values).max() + 2.0**-21


@pytest.mark.parametrize(
    "make",
    [
        tiny_llama,
        partial(tiny_llama, attention_bias=True, mlp_bias=True, head_dim=20, hidden_act="relu"),
        tiny_gpt2,
        partial(tiny_gpt2, scale_attn_by_inverse_layer_idx=True, activation_function="gelu"),
        *(pytest.param(partial(tiny, name), id=name) for name in FAMILIES),
        *(pytest.param(make, id=name) for name, make in gpu_families.MODELS.items() if " " in name),
    ],
)
def test_the_numpy_back_end_computes_what_transformers_does(make, tmp_path):
    def unrounded(inputs, modules, expert):
        names = [m.weight if m.weight in weights.shapes else EMBEDDING for m in modules]
        whole = [weights.rows(name, 0, weights.shapes[name][0]).floats() for name in names]
        return [np.split(matrix, modules[0].experts)[expert] for matrix in whole]

    model, sequences = make(tmp_path), [RANDOM[0], RANDOM[1][:1], RANDOM[2][:9]]
    weights, _ = open_weights(locate(tmp_path), "auto")
    with workers(2) as run:
        ops = NumpyOps(weights, sequences, run, unrounded)
        found = ops.evaluate(weights.spec.forward(ops))
    expected = [model(torch.tensor([ids])).logits[0] for ids in sequences]
    exact_gelu = "gelu" in (
        getattr(model.config, key, "") for key in ("activation_function", "hidden_act")
    )
    np.testing.assert_allclose(found, torch.cat(expected), atol=5e-3 if exact_gelu else 1e-4)


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gpt2",
        "gemma3_text",
        "gpt_neox",
        "granite",
        "phi3",
        "granitemoehybrid",
        "qwen3_moe",
    ],
)
def test_self_calibration_is_nearer_to_the_checkpoint_than_plain_int4(family, tmp_path):
    """As in a trained model, a few of the inputs that a norm gives a matrix are much larger."""
    folder = tmp_path / "model"
    model = tiny(family, folder)
    one = int(family == "gemma3_text")
    for name, parameter in model.named_parameters():
        feeds_no_matrix = one and any(part in name for part in ("q_norm", "k_norm", "post_"))
        if parameter.ndim == 1 and name.endswith("weight") and not feeds_no_matrix:
            gains = torch.where(torch.arange(len(parameter)) % 9 == 0, 2.5, 0.3)
            parameter.copy_((parameter + one) * gains - one)
    model.save_pretrained(folder)
    with LLM(folder, precision="int4") as plain:
        before = divergence(model, plain, RANDOM)
    with LLM(folder, precision="int4", calibration="self") as llm:
        assert llm.stats().precision == "int4"
        assert divergence(model, llm, RANDOM) < 0.7 * before


@pytest.mark.parametrize(
    ("make", "layers", "tied", "tables", "query"),
    [
        (tiny_llama, 6, True, "int6", "int6"),
        (tiny_llama, 2, False, "int6", "int6"),
        (tiny_gpt2, 1, True, "fp16", "int6"),
    ],
)
def test_the_tables_and_attention_take_more_bits(make, layers, tied, tables, query, tmp_path):
    shape = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": layers}
    if make is tiny_llama:
        shape["intermediate_size"] = 128
    model = make(tmp_path / "model", tie_word_embeddings=tied, **shape)
    weights = calibrate(tmp_path / "model", tmp_path / "out")
    assert {str(weights.format(name)) for name in {EMBEDDING, HEAD} & {*weights.shapes}} == {tables}
    assert str(weights.format("layers.0.query.weight")) == query
    if make is tiny_llama:
        stored = safetensors.numpy.load_file(tmp_path / "out" / "weights.safetensors")
        assert 8 * sum(tensor.nbytes for tensor in stored.values()) <= 5.5 * model.num_parameters()

    with LLM(tmp_path / "out") as llm, LLM(tmp_path / "model", precision="int4") as plain:
        assert divergence(model, llm, RANDOM) < divergence(model, plain, RANDOM)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "lfm2", "qwen3_next"])
def test_every_kind_of_layer_can_be_calibrated(family, tmp_path):
    model = tiny(family, tmp_path / "model")
    weights = calibrate(tmp_path / "model", tmp_path / "out")
    routers = [name for name in weights.shapes if name.endswith("router.weight")]
    assert [str(weights.format(name)) for name in routers] == ["fp32"] * len(routers)
    with LLM(tmp_path / "out") as llm, LLM(tmp_path / "model", precision="int4") as plain:
        assert divergence(model, llm, RANDOM) < divergence(model, plain, RANDOM)


def test_the_bytes_do_not_depend_on_the_threads(tmp_path, monkeypatch):
    """The model is wide enough for BLAS to share out its work, and for ours to be cut up."""
    tiny_llama(tmp_path / "model", hidden_size=204, intermediate_size=811, num_hidden_layers=1)
    built = []
    for threads in (1, 3):
        monkeypatch.setenv("KVDECODE_CACHE", str(tmp_path / f"cache{threads}"))
        calibration = calibration_samples.calibration_for(tmp_path / "model", "self", threads)
        with threadpool_limits(threads):
            build(locate(tmp_path / "model"), tmp_path / "out", "int4", calibration)
        built.append({path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()})
    assert built[0] == built[1]


def test_the_cache_follows_the_text_and_a_hit_samples_nothing(reader, tmp_path, monkeypatch):
    def logits(path):
        with LLM(reader, precision="int4", calibration=path) as llm:
            return llm.logits(RANDOM[0])

    text, same = tmp_path / "text.txt", tmp_path / "same.txt"
    text.write_text(PROSE, encoding="utf-8")
    first, own = logits(text), logits("self")
    text.write_text(PROSE.upper(), encoding="utf-8")
    assert not np.array_equal(logits(text), first)
    assert not np.array_equal(own, first)

    monkeypatch.delattr(calibration_samples, "load")
    np.testing.assert_array_equal(logits("self"), own)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        same.write_text(PROSE, encoding=encoding, newline="\r\n")
        np.testing.assert_array_equal(logits(str(same)), first)


def test_samples_ignore_the_generation_config_and_fit_the_model(tmp_path):
    tiny_gpt2(tmp_path, n_positions=20)
    before = calibration_samples.calibration_for(tmp_path, "self").sequences()
    assert {len(ids) for ids in before} == {20}
    config = {"bos_token_id": 1, "top_k": 1, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"do_sample": True}))
    assert calibration_samples.calibration_for(tmp_path, "self").sequences() == before


def test_a_short_text_is_filled_up_with_samples(reader, tmp_path):
    (tmp_path / "short.txt").write_text("Hi")
    sequences = calibration_samples.calibration_for(reader, tmp_path / "short.txt").sequences()
    with LLM(reader) as llm:
        assert sequences[0] == llm.tokenize("Hi")
    assert [len(ids) for ids in sequences[1:]] == [64] * 16


def test_a_huge_text_is_sampled_from_end_to_end(reader, tmp_path):
    path = tmp_path / "huge.txt"
    path.write_text("".join(letter * 500_000 for letter in "abcdefé"), encoding="utf-8")
    assert len(calibration_samples.read_passages(path)) < 300_000
    sequences = calibration_samples.calibration_for(reader, path).sequences()
    assert [(ids[0], len(ids)) for ids in sequences] == [(1, 64)] * 16
    with LLM(reader) as llm:
        assert set("abcdefé") <= set("".join(map(llm.detokenize, sequences)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"caf\xe9 au lait", "not valid UTF-8"),
        (b"PK\x03\x04\x00\x00", "not text"),
        (None, "cannot be read.*No such file"),
    ],
)
def test_a_bad_file_is_named(content, message, reader, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(RequestError, match=rf"text\.txt .*{message}"):
        LLM(reader, precision="int4", calibration=tmp_path / "text.txt")


def test_what_cannot_be_calibrated_is_refused(llama, tmp_path):
    build(locate(llama[0]), tmp_path / "built", "int4")
    (tmp_path / "text.txt").write_text("Hello")
    for model, arguments, message in [
        (llama[0], {"precision": "auto"}, "only for precision int4"),
        (llama[0], {"precision": "int8"}, "only for precision int4"),
        (llama[0], {"calibration": True}, "'self' or a text file"),
        (llama[0], {"calibration": tmp_path}, "cannot be read"),
        (llama[0], {"calibration": tmp_path / "text.txt"}, "no tokenizer"),
        (llama[0], {"variant": "q4"}, "original checkpoint"),
        (tmp_path / "built", {}, "is a built folder"),
        (EXPORT, {}, "is an ONNX export"),
        (EXPORT / "model.onnx", {}, "is an ONNX export"),
    ]:
        with pytest.raises(RequestError, match=message):
            LLM(model, **{"precision": "int4", "calibration": "self"} | arguments)


@pytest.mark.parametrize("name", ["input_layernorm", "mlp.up_proj"])
def test_overflow_is_an_error(name, llama, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors[f"model.layers.1.{name}.weight"] *= 1e30
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"layers\.1\..*too large"):
        calibrate(folder, tmp_path / "out")


def test_a_context_does_not_pass_from_plain_int4(llama, tmp_path):
    with LLM(llama[0], precision="int4") as plain:
        context = plain.context()
        context.append(RANDOM[0])
        context.save(tmp_path / "saved")
    with LLM(llama[0], precision="int4", calibration="self") as llm, pytest.raises(ModelError):
        llm.restore(tmp_path / "saved")


def test_another_calibrations_context_opens_without_its_kv(llama, tmp_path, monkeypatch):
    path, options = tmp_path / "saved", {"precision": "int4", "calibration": "self", "threads": 1}
    with LLM(llama[0], **options) as llm, llm.context() as context:
        context.append(RANDOM[0])
        context.save(path)
    saved = Saved.read(path)
    old = replace(saved, fingerprint="0" * 64, version=1)
    narrower = {name: array[..., 1:].copy() for name, array in saved.kv.items()}
    monkeypatch.setattr(calibration_samples, "SEQUENCES", 8)
    with LLM(llama[0], **options) as llm:
        for file in (saved, old):
            file.write(path)
            with pytest.warns(UserWarning, match="KV is recomputed"):
                context = llm.restore(path)
            assert (context.logits() == llm.logits(RANDOM[0])[-1]).all()
        for file in (replace(old, kv=narrower), replace(old, version=2)):
            file.write(path)
            with pytest.raises(ModelError, match="another model"):
                llm.restore(path)


def test_the_cache_lists_all_that_calibration_makes_under_the_checkpoint(llama):
    LLM(llama[0], precision="int4", calibration="self").close()
    listed = [(entry.model, entry.kind) for entry in cache.entries()]
    assert listed == [(str(llama[0]), kind) for kind in ("calibrated int4", "calibration", "int8")]


def test_the_build_command_gives_what_llm_runs(reader, tmp_path, monkeypatch):
    monkeypatch.undo()
    command = [sys.executable, "-m", "kvdecode", "build", reader, "-o", tmp_path / "out"]
    subprocess.run([*command, "--precision", "int4", "--calibration", "self"], check=True)
    with LLM(tmp_path / "out") as built, LLM(reader, precision="int4", calibration="self") as llm:
        np.testing.assert_array_equal(built.logits(RANDOM[0]), llm.logits(RANDOM[0]))
