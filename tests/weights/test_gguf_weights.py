"""GGUF files from llama.cpp's converter against transformers, and GGML's types against `gguf`."""

import hashlib
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import FAMILIES

from kvdecode import LLM, ModelError, RequestError
from kvdecode.gguf_files import find_model
from kvdecode.models.families import FAMILIES as KNOWN
from kvdecode.weights import Calibration, DeviceMemory, build, calibrated, check_fits
from kvdecode.weights.gguf.blocks import TYPES
from kvdecode.weights.readers import open_weights

CONVERTED = Path(__file__).with_name("converted")
NAMES = sorted(path.stem for path in CONVERTED.glob("*.gguf"))
IDS = [*range(30)]
GGML = gguf.GGMLQuantizationType
QUANTISED = [name for name, each in TYPES.items() if each.sizes]
WIDE, WIDE_MATRIX = "qwen3_5_text-wide", "blk.0.ssm_out.weight"


def source_of(path):
    return find_model(path)[0]


def logits_of(model, precision="fp32"):
    return LLM(model, precision=precision, kv_dtype="fp32", max_length=40, threads=1).logits(IDS)


def expected_of(name):
    return np.load(CONVERTED / f"{name}.npy")


def tensors_of(name):
    tensors = gguf.GGUFReader(CONVERTED / f"{name}.gguf").tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}


def edited(name, path, keys=None, tensors=None, architecture=None):
    """A converted file with changes. None removes, and a quantised tensor is (bytes, type)."""
    reader = gguf.GGUFReader(CONVERTED / f"{name}.gguf")
    own = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture or own)
    writer.add_tokenizer_model("none")
    settings = {
        key.removeprefix(f"{own}."): field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{own}.")
    }
    for key, value in (settings | (keys or {})).items():
        if value is not None:
            full = key if key.startswith("prism.") else f"{writer.arch}.{key}"
            writer.add_key_value(full, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in (tensors_of(name) | (tensors or {})).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(key, tensor[0], raw_dtype=GGML[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(key, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, rows, inputs):
    """Random bytes, of those blocks whose weights are finite and of a usual size."""
    values, size = gguf.GGML_QUANT_SIZES[GGML[kind]]
    count = rows * inputs // values
    blocks = np.random.default_rng(0).integers(256, size=(count * 200, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, GGML[kind])).max(axis=1)
    return blocks[(largest > 0.02) & (largest < 0.5)][:count].reshape(rows, -1)


@pytest.mark.parametrize("kind", TYPES)
def test_a_type_unpacks_to_the_values_that_gguf_gives(kind):
    stored = random_blocks(kind, 3, 512)
    rows = TYPES[kind].rows(stored)
    assert rows.values.shape == (3, 512)
    np.testing.assert_array_equal(rows.floats(), gguf.dequantize(stored, GGML[kind]))


def test_every_family_has_a_converted_file():
    assert {name.partition("-")[0] for name in NAMES} == set(FAMILIES) == set(KNOWN)


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_file_matches_transformers(name):
    logits = logits_of(CONVERTED / f"{name}.gguf")
    bound = 2e-3 if name.endswith("mxfp4") else 2e-4  # Its experts' inputs have 15 bits.
    np.testing.assert_allclose(logits, expected_of(name), atol=bound)


@pytest.mark.parametrize("name", ["llama-3", "phi3-long", "gemma4_text", "gpt_oss-mxfp4"])
def test_a_built_folder_needs_nothing_of_the_file(name, tmp_path):
    path = Path(shutil.copy(CONVERTED / f"{name}.gguf", tmp_path))
    build(source_of(path), tmp_path / "built", "fp32")
    expected = logits_of(path)
    path.unlink()
    np.testing.assert_array_equal(logits_of(tmp_path / "built"), expected)


def test_longrope_has_both_sets_of_factors():
    spec = open_weights(source_of(CONVERTED / "phi3-long.gguf"), "auto")[0].spec
    rotary = spec.blocks[0].mixer.rotary
    np.testing.assert_allclose(rotary.at_length(20), [1, 0.01 / 1.1], rtol=1e-6)
    np.testing.assert_allclose(rotary.at_length(21), [1 / 1.5, 0.01 / 3.5], rtol=1e-6)


def _unsplit_qwen3_next():
    tensors, changes = tensors_of("qwen3_next"), {}
    for at in ("blk.0.", "blk.2."):
        parts = (
            *np.split(tensors[f"{at}attn_qkv.weight"], [10, 20]),
            tensors[f"{at}attn_gate.weight"],
        )
        by_key_head = np.concatenate([part.reshape(2, -1, 24) for part in parts], axis=1)
        changes[f"{at}ssm_in.weight"] = by_key_head.reshape(-1, 24)
        changes |= dict.fromkeys([f"{at}attn_qkv.weight", f"{at}attn_gate.weight"])
    return changes


ONES = np.ones((4, 24))
OTHER_FORMS = {
    "older-qwen3-next": ("qwen3_next", {}, _unsplit_qwen3_next(), None),
    "period": ("qwen3_5_text", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
    "prediction-layer": (
        "qwen3_5_text",
        {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [1, 0, 1, 0]},
        {"blk.3.nextn.eh_proj.weight": ONES, "blk.3.attn_q.weight": ONES},
    ),
    "unused-keys": ("gemma4_text", {}, {"blk.3.attn_k.weight": ONES}),
    "tower": ("gemma3_text", {"vision.block_count": 1}, {"v.patch_embd.weight": ONES}),
    "vision-language": ("qwen3", {"n_deepstack_layers": 3}, {}, "qwen3vl"),
    "older-gpt-oss": ("gpt_oss", {"rope.scaling.yarn_truncate": None}),
    "older-llama": ("llama", {"rope.freq_base": None, "attention.key_length": None}),
    "neutral-keys": ("llama", {"expert_count": 0, "attention.causal": True}),
    "older-linear": (
        "gemma3_text",
        {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 8.0},
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms_of_a_file_give_the_same_logits(form, tmp_path):
    name, *changes = OTHER_FORMS[form]
    logits = logits_of(edited(name, tmp_path / "m.gguf", *changes))
    np.testing.assert_allclose(logits, expected_of(name), atol=2e-4)


def test_a_head_is_used_if_there_is_one(tmp_path):
    head = {"output.weight": 2 * tensors_of("llama-3")["token_embd.weight"]}
    logits = logits_of(edited("llama-3", tmp_path / "m.gguf", tensors=head))
    np.testing.assert_allclose(logits, 2 * expected_of("llama-3"), atol=4e-4)


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_their_scores_by_width(name, layers, tmp_path):
    first = {key: each for key, each in tensors_of(name).items() if key.startswith("blk.0.")}
    tensors = {k.replace("0", str(n)): each for n in range(layers) for k, each in first.items()}
    path = edited(name, tmp_path / "m.gguf", {"block_count": layers}, tensors)
    assert open_weights(source_of(path), "auto")[0].spec.blocks[0].mixer.scale == (24 / 2) ** -0.5


@pytest.mark.parametrize("kind", QUANTISED)
def test_a_quantised_matrix_keeps_its_values_when_its_inputs_are_reordered(kind, tmp_path):
    stored = random_blocks(kind, 8, 256)
    plain = {WIDE_MATRIX: gguf.dequantize(stored, GGML[kind])}
    expected = logits_of(edited(WIDE, tmp_path / "plain.gguf", tensors=plain))
    path = edited(WIDE, tmp_path / "m.gguf", tensors={WIDE_MATRIX: (stored, kind)})
    np.testing.assert_array_equal(logits_of(path), expected)
    logits = logits_of(path, "auto")
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)  # 8-bit inputs
    build(source_of(path), tmp_path / "built", "auto")
    np.testing.assert_array_equal(logits_of(tmp_path / "built", "auto"), logits)


def quantised(path, kind):
    """A gpt-oss with every large matrix in one type."""
    name = "gpt_oss-mxfp4"
    large = {k: t for k, t in tensors_of(name).items() if k.endswith("weight") and t.size > 400}
    return edited(
        name, path, {}, {k: (gguf.quantize(t, GGML[kind]), kind) for k, t in large.items()}
    )


@pytest.mark.parametrize(
    ("kind", "precision", "expected"),
    [
        ("Q4_1", "auto", ("int4", TYPES["Q4_1"].format)),
        ("Q4_1", "int4", ("int4", TYPES["Q4_1"].format)),
        ("Q8_0", "int8", ("int8", TYPES["Q8_0"].format)),
        ("Q8_0", "int4", ("int4", TYPES["Q4_0"].format)),
        ("Q5_0", "bf16", ("bf16", TYPES["BF16"].format)),
    ],
)
def test_only_another_precision_changes_the_values(kind, precision, expected, tmp_path):
    weights, _ = open_weights(source_of(quantised(tmp_path / "m.gguf", kind)), precision)
    assert (weights.precision, weights.format("layers.0.expert_up.weight")) == expected


def test_calibration_starts_from_the_values_of_a_wider_file(tmp_path):
    calibration = Calibration("ids", lambda: [IDS, IDS[::-1]], 1)
    path, name = quantised(tmp_path / "q8.gguf", "Q8_0"), "layers.0.expert_up.weight"
    exact, _ = open_weights(source_of(path), "auto")
    fitted, _ = open_weights(calibrated(source_of(path), "int4", calibration), "auto")
    before, after = (weights.rows(name, 0, 192).floats() for weights in (exact, fitted))
    assert 0 < np.linalg.norm(after - before) < 0.3 * np.linalg.norm(before)
    with pytest.raises(RequestError, match="already quantised to 4 bits"):
        calibrated(source_of(quantised(tmp_path / "q4.gguf", "Q4_0")), "int4", calibration)


def test_what_fits_depends_on_the_types_in_the_file(tmp_path):
    source = source_of(quantised(tmp_path / "m.gguf", "Q4_0"))
    memory = DeviceMemory("cpu", 3 * (tmp_path / "m.gguf").stat().st_size)
    check_fits(source, "auto", memory)
    with pytest.raises(ModelError, match=r"too big.* at precision fp32"):
        check_fits(source, "fp32", memory)
    with pytest.raises(ModelError, match=r"too big.* at precision auto"):
        check_fits(source, "auto", DeviceMemory("cpu", memory.size // 8))


def test_a_folder_built_from_five_bits_is_sized_by_them(tmp_path):
    build(source_of(quantised(tmp_path / "m.gguf", "Q5_0")), tmp_path / "built", "auto")
    size = (tmp_path / "built" / "weights.safetensors").stat().st_size
    check_fits(source_of(tmp_path / "built"), "auto", DeviceMemory("cpu", 3 * size // 2))
    with pytest.raises(ModelError, match="too big"):
        check_fits(source_of(tmp_path / "built"), "auto", DeviceMemory("cpu", size // 2))


def test_the_fingerprint_is_as_documented():
    path = CONVERTED / "gpt_oss-mxfp4.gguf"
    reader, digest = gguf.GGUFReader(path), hashlib.sha256()

    def add(value):
        digest.update(json.dumps(value, sort_keys=True, separators=(",", ":")).encode() + b"\n")

    starts = "general.architecture", "gpt-oss."
    add({key: field.contents() for key, field in reader.fields.items() if key.startswith(starts)})
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        add([tensor.name, tensor.tensor_type.name, tensor.shape.tolist()[::-1]])
        digest.update(tensor.data.tobytes())
    for precision in ("auto", "int8"):
        assert open_weights(source_of(path), precision)[0].fingerprint() == digest.hexdigest()


NAN_SCALES, NAN_EXPONENTS = (np.full((8, 8 * size), 255, np.uint8) for size in (34, 17))
REFUSED = {
    'architecture is "mamba"': ("llama", {}, {}, "mamba"),
    "attention.causal is false": ("qwen3", {"attention.causal": False}),
    "pooling_type is 3": ("qwen3", {"pooling_type": 3}),
    "attention.max_alibi_bias": ("llama", {"attention.max_alibi_bias": 8.0}),
    "ssm.norm_epsilon": ("granitemoehybrid", {"ssm.norm_epsilon": 0.5}),
    "a_new_key": ("gpt2", {"a_new_key": 0}),
    "prism.hadamard.version": ("qwen3", {"prism.hadamard.version": 1}),
    "expert_gating_func is 2": ("qwen3_moe", {"expert_gating_func": 2}),
    "expert_gating_func is 1": ("lfm2_moe", {"expert_gating_func": 1}),
    "attention.sliding_window": ("lfm2", {"attention.sliding_window": 9}),
    "attention.value_length": ("llama", {"attention.value_length": 4}),
    "partial_rotary_factor": ("llama", {"rope.dimension_count": 4}),
    "rope.scaling.type": ("llama-3", {"rope.scaling.type": "yarn"}),
    "rope.scaling.attn_factor": ("qwen3-yarn", {"rope.scaling.attn_factor": 2.0}),
    "rope.freq_base_swa": ("gemma2", {"rope.freq_base_swa": 5.0}),
    "head_count_kv is .2, 1.": ("llama", {"attention.head_count_kv": [2, 1]}),
    "block_count is missing": ("llama", {"block_count": None}),
    'head_count is "4"': ("llama", {"attention.head_count": "4"}),
    "no tensor token_embd.weight": ("llama", {}, {"token_embd.weight": None}),
    "no tensor blk.1.ffn_gate.weight": ("llama", {}, {"blk.1.ffn_gate.weight": None}),
    "no tensor rope_factors_long": ("phi3-long", {}, {"rope_factors_long.weight": None}),
    "8 values .* rope_freqs": ("llama-3", {}, {"rope_freqs.weight": np.ones(3)}),
    "a tensor blk.0.attn_q_norm": ("llama", {}, {"blk.0.attn_q_norm.weight": np.ones(6)}),
    "a tensor blk.1.attn_k": ("llama", {"block_count": 1}),
    "a tensor output.bias": ("llama", {}, {"output.bias": np.ones(30)}),
    r"ffn_down.* shape .10, 24.": ("llama", {}, {"blk.0.ffn_down.weight": np.ones((10, 24))}),
    "ssm_a .* negative": (WIDE, {}, {"blk.0.ssm_a": np.ones(8)}),
    "ssm_out.* type IQ2_XXS": (WIDE, {}, {WIDE_MATRIX: (np.ones((8, 66), np.uint8), "IQ2_XXS")}),
    "ssm_out.* NaN or": (WIDE, {}, {WIDE_MATRIX: (NAN_SCALES, "Q8_0")}),
    r"ssm_out.* NaN\.": (WIDE, {}, {WIDE_MATRIX: (NAN_EXPONENTS, "MXFP4")}),
    "output_norm.* NaN": ("llama", {}, {"output_norm.weight": np.full(24, np.nan)}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_would_run_wrongly_is_refused_by_name(cause, tmp_path):
    name, *changes = REFUSED[cause]
    with pytest.raises(ModelError, match=cause) as caught:
        logits_of(edited(name, tmp_path / "m.gguf", *changes), "auto")
    assert "m.gguf" in str(caught.value)
