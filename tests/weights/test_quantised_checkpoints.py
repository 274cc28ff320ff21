"""GPTQ, AWQ, compressed-tensors and FP8 checkpoints, against each format's own code."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from checkpoints import FAMILIES, save, tiny
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from quantised_checkpoints import IDS, LAYERS, edit_config, edit_tensors, quantise
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from kvdecode import LLM, ModelError, RequestError
from kvdecode.files import locate
from kvdecode.weights import Calibration, DeviceMemory, build, check_fits, readers, tensor_files
from kvdecode.weights.formats import ASYMMETRIC_INT4, FOREIGN, FP8, FP16, INT4, INT8, Format

STORED = Path(__file__).parent / "quantised"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
UP = "model.layers.0.mlp.up_proj"


def opened(folder, precision="auto"):
    return readers.open_weights(locate(folder), precision)[0]


def copied(case, tmp_path):
    return shutil.copytree(STORED / case, tmp_path / case)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_keeps_its_values(folder, expected):
    """At fp32 it has the reference's logits, and as it is stored the same weights as at fp32."""
    with LLM(folder, precision="fp32") as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-3)
    kept, exact = opened(folder), opened(folder, "fp32")
    for name, (outputs, *inputs) in kept.shapes.items():
        if inputs:
            format, cut = kept.format(name), outputs // 2 + 3
            parts = [
                kept.rows(name, *it).floats()
                for it in [(0, cut), (cut, outputs)]
                if it[0] < it[1] <= outputs
            ]
            whole = exact.rows(name, 0, outputs).values
            whole = whole.astype(format.dtype).astype("f4") if format.is_float else whole
            np.testing.assert_array_equal(np.concatenate(parts or [whole]), whole, name)
            assert format.is_float or replace(format, ordered=False, passes=1) in FOREIGN

    def error(**options):
        """The median, as rounded inputs may change a choice of experts."""
        with LLM(folder, **options) as llm:
            return np.median(np.abs(llm.logits(IDS) - expected))

    # kvdecode's own 8 bits show what rounding the inputs does to a model.
    assert error() < 0.04 * expected.std() or error() < error(precision="int8")
    return kept


@pytest.mark.parametrize(
    ("case", "formats"),
    [
        ("gptq-4", {"down": INT4}),
        ("gptq-2", {"down": ASYMMETRIC_INT4}),
        ("gptq-3-ordered", {"key": replace(ASYMMETRIC_INT4, ordered=True)}),
        ("gptq-8-conv1d", {"value": Format("integer", 8, 32, 32, True)}),
        ("gptq-4-groups-of-8", {"up": FP16}),
        ("gptq-4-ordered-experts", {"key": replace(INT4, ordered=True), "expert_up": FP16}),
        (
            "gptq-v2-dynamic",
            {"key": FP16, "up": INT4, "down": INT8, "output": Format("integer", 4, 16, 32, True)},
        ),
        ("awq-fused", {"gate": ASYMMETRIC_INT4}),
        ("awq-experts", {"expert_down": ASYMMETRIC_INT4}),
        ("auto-round", {"up": ASYMMETRIC_INT4}),
        ("auto-round-mixed", {"gate": INT4, "up": INT8, "down": FP16}),
        ("compressed-ordered", {"up": replace(ASYMMETRIC_INT4, ordered=True)}),
    ],
)
def test_what_the_packers_wrote(case, formats, monkeypatch):
    monkeypatch.setattr(tensor_files, "_STRIPE", 700)
    kept = assert_keeps_its_values(STORED / case, np.load(STORED / case / "logits.npy"))
    assert {name: kept.format(f"layers.0.{name}.weight") for name in formats} == formats


def compressed(folder, groups, names=LAYERS, scale_type=torch.bfloat16):
    """`groups` has a format and the weights' settings, for names that have its key in them."""
    schemes = {
        part: QuantizationScheme(targets=[f"re:.*{part}"], format=format, weights=weights)
        for part, (format, weights) in groups.items()
    }

    def pack(name, matrix):
        scheme = next(scheme for part, scheme in schemes.items() if part in name)
        weights, (outputs, inputs) = scheme.weights, matrix.shape
        rows, columns = weights.block_structure or (1, weights.group_size or inputs)
        shape = (1,) if weights.strategy == "tensor" else (-(-outputs // rows), inputs // columns)
        limit = 448 if weights.type == "float" else 2 ** (weights.num_bits - 1)
        scales = ((2 + torch.rand(shape)) * matrix.std() / limit).to(scale_type)
        state = {"weight": matrix, "weight_scale": scales.float()}
        if not weights.symmetric:
            state["weight_zero_point"] = torch.randint(-limit // 2, limit // 2, shape).char()
        packer = BaseCompressor.get_value_from_registry(scheme.format)
        state = packer.compress(state, scheme)
        floats = packer.decompress(state, scheme)["weight"]
        state |= {"weight_scale": scales, "input_scale": torch.ones(1)}
        return {name.removesuffix("weight") + part: it for part, it in state.items()}, floats

    torch.manual_seed(0)
    config = QuantizationConfig(config_groups=schemes, format="mixed-precision")
    return quantise(folder, config.model_dump(mode="json"), pack, names)


W4 = "pack-quantized", {"num_bits": 4, "group_size": 32}
W8 = "int-quantized", {"num_bits": 8, "strategy": "channel"}
F8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("family", "groups", "format"),
    [
        ("qwen3", {"": W4}, INT4),
        ("qwen3_next", {"": ("pack-quantized", {"num_bits": 4, "strategy": "channel"})}, INT4),
        ("phi3", {"": ("pack-quantized", W4[1] | {"symmetric": False})}, ASYMMETRIC_INT4),
        ("gpt_neox", {"": W8}, INT8),
        ("llama", {"": ("float-quantized", F8 | {"strategy": "tensor"})}, FP8),
        (
            "llama",
            {
                "q_proj": ("pack-quantized", {"num_bits": 8, "group_size": 32, "symmetric": False}),
                "k_proj": ("float-quantized", F8 | {"strategy": "channel"}),
                "v_proj": (
                    "float-quantized",
                    F8 | {"strategy": "block", "block_structure": [24, 32]},
                ),
                "gate_proj": ("pack-quantized", {"num_bits": 3, "group_size": 16}),
                "up_proj": ("int-quantized", W4[1] | {"symmetric": False}),
                "": W8,
            },
            INT8,
        ),
    ],
)
def test_compressed_tensors(tmp_path, family, groups, format):
    sizes = {"num_key_value_heads": 4} if family == "gpt_neox" else {}
    sizes |= {"head_dim": 16} if family == "qwen3" else {}
    tiny(family, tmp_path, **SIZES, **sizes)
    kept = assert_keeps_its_values(tmp_path, compressed(tmp_path, groups))
    assert kept.format("layers.1.down.weight") == format


def test_scales_that_fp16_cannot_hold_and_a_tied_quantised_embedding(tmp_path):
    tiny("llama", tmp_path, **SIZES, tie_word_embeddings=True)
    expected = compressed(tmp_path, {"": W4}, f"{LAYERS}|embed_tokens", torch.float32)
    kept = assert_keeps_its_values(tmp_path, expected)
    assert kept.format("embedding.weight") == Format("integer", 4, 32, 32)
    assert "head.weight" not in kept.shapes


def fp8(folder, **settings):
    config = transformers.FineGrainedFP8Config(**settings)
    owner = SimpleNamespace(quantization_config=config)

    def pack(name, matrix):
        tensors = Fp8Quantize(owner).convert({name: matrix})
        scales = tensors[f"{name}_scale_inv"]
        if config.activation_scheme == "static":  # As Mistral's own have them.
            scales = tensors[f"{name}_scale_inv"] = scales.bfloat16().reshape(())
            tensors[name.removesuffix("weight") + "activation_scale"] = scales
        return tensors, Fp8Dequantize(owner)._dequantize_one(tensors[name], scales, torch.float32)

    return quantise(folder, json.loads(config.to_json_string(use_diff=False)), pack)


@pytest.mark.parametrize(
    ("stacked", "settings"),
    [
        (False, {"weight_block_size": (32, 32)}),
        (True, {"weight_block_size": (16, 32), "scale_fmt": "ue8m0"}),
        (True, {"weight_block_size": None}),
    ],
)
def test_fp8_experts(tmp_path, stacked, settings):
    model = tiny("qwen3_moe", tmp_path, **SIZES, head_dim=16, moe_intermediate_size=64)
    if stacked:
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    kept = assert_keeps_its_values(tmp_path, fp8(tmp_path, **settings))
    assert (kept.precision, kept.format("layers.0.expert_up.weight")) == ("fp8", FP8)


def test_ministral_3_as_it_is_published_and_calibrated(tmp_path):
    text = FAMILIES["ministral3"] | {"model_type": "ministral3", "vocab_size": 311}
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    save(transformers.Mistral3ForConditionalGeneration(config), folder := tmp_path / "model")
    expected = fp8(folder, weight_block_size=None, activation_scheme="static")
    assert_keeps_its_values(folder, expected)

    calibration = Calibration("ids", lambda: [IDS, IDS[::-1]], threads=1)
    build(locate(folder), tmp_path / "int4", "int4", calibration)
    with LLM(tmp_path / "int4") as llm:
        assert np.abs(llm.logits(IDS) - expected).mean() < 0.25 * expected.std()


@pytest.mark.parametrize(
    ("case", "file", "settings"),
    [
        ("gptq-3-ordered", "quantize_config.json", {"bits": 3, "group_size": 32, "desc_act": True}),
        ("awq-fused", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own_and_a_built_folder(tmp_path, case, file, settings):
    edit_config(folder := copied(case, tmp_path), quantization_config=None)
    with pytest.raises(ModelError, match=r"qweight .* no quantization_config"):
        opened(folder)
    (folder / file).write_text(json.dumps(settings))
    build(locate(folder), tmp_path / "built", "int4")
    with LLM(STORED / case) as original, LLM(tmp_path / "built") as built:
        np.testing.assert_array_equal(built.logits(IDS), original.logits(IDS))


def group_of(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": W4[0], "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*unquantised one with precision"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4, "group_size": 64}, "quant_method is missing"),
        ("gptq", "must be an object"),
        (GPTQ | {"bits": 5}, "bits is 5"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {".*": {"bits": 6}}}, "bits is 6"),
        ({"quant_method": "awq", "version": "GEMV"}, 'gemv.*"gemm"'),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (group_of(num_bits=4) | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (group_of(num_bits=4, type="float"), "num_bits is 4"),
        (group_of(num_bits=4, strategy="tensor_group"), "tensor_group"),
        (group_of(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (group_of(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(tmp_path, settings, named):
    shutil.copy(STORED / "gptq-4" / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ModelError, match=named):
        opened(tmp_path)


def put(name, value):
    return lambda tensors: tensors.update({name: value})


def fill(name, value):
    return lambda tensors: tensors[name].view(-1)[-1:].fill_(value)


def drop(name):
    return lambda tensors: tensors.pop(name)


@pytest.mark.parametrize(
    ("case", "edit", "named"),
    [
        ("gptq-4", drop(f"{UP}.scales"), "without .*up_proj.scales"),
        ("gptq-4", drop(f"{UP}.qzeros"), "without .*up_proj.qzeros"),
        ("gptq-4", drop(f"{UP}.qweight"), "no tensor .*up_proj"),
        ("gptq-4", fill(f"{UP}.scales", torch.nan), "up_proj.scales .* NaN"),
        ("gptq-4", fill(f"{UP}.g_idx", 1), "g_idx .* outside 0 to 0"),
        ("gptq-4", put(f"{UP}.bias", torch.ones(96)), "up_proj.bias .* would change"),
        ("gptq-4", put(f"{UP}.weight", torch.ones(96, 64)), "up_proj.weight .* would change"),
        ("gptq-4", put(f"{UP}.rotation.weight", torch.eye(4)), "rotation.* would change"),
        ("gptq-4", {"bits": 8}, r"qweight .* \[8, 64\], but config.json implies \[16, 64\]"),
        ("gptq-4", {"group_size": 32}, r"scales .* implies \[2, 64\]"),
        ("gptq-4", {"checkpoint_format": "gptq_v2"}, "off by one.* to gptq in"),
        ("awq-fused", put("model.layers.0.mlp.act.scales", torch.ones(96)), "act.scales"),
        ("awq-fused", GPTQ, "qweight .* shape"),
        ("awq-experts", drop("model.layers.0.block_sparse_moe.experts.2.w2.qweight"), "2.w2"),
        ("compressed-ordered", drop(f"{UP}.weight_g_idx"), "without .*g_idx"),
        ("compressed-ordered", drop(f"{UP}.weight_zero_point"), "without .*zero_point"),
        ("compressed-ordered", put(f"{UP}.weight_global_scale", torch.ones(1)), "global_scale"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_on_opening(tmp_path, case, edit, named):
    folder = copied(case, tmp_path)
    if callable(edit):
        edit_tensors(folder, edit)
    else:
        edit_config(folder, quantization_config=settings_of(folder) | edit)
    with pytest.raises(ModelError, match=named):
        opened(folder)


def test_fp8_values_that_are_nan_are_refused(tmp_path):
    tiny("llama", tmp_path)
    fp8(tmp_path, weight_block_size=None)
    edit_tensors(tmp_path, fill(f"{UP}.weight", torch.nan))
    with pytest.raises(ModelError, match=r"up_proj\.weight .* NaN"):
        LLM(tmp_path)


def test_tensors_that_change_nothing_are_passed_over(tmp_path):
    spare = {
        f"{UP}.bias": torch.zeros(96),
        "model.layers.0.self_attn.k_scale": torch.ones(1),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "mtp.layers.0.mlp.up_proj.scales": torch.ones(1),
    }
    edit_tensors(folder := copied("gptq-4", tmp_path), lambda tensors: tensors.update(spare))
    assert opened(folder).precision == "int4"


def test_only_another_precision_quantises_again_and_calibration_is_refused(tmp_path):
    folder, name = STORED / "awq-fused", "layers.0.up.weight"
    assert opened(folder, "int4").format(name) == ASYMMETRIC_INT4
    assert opened(folder, "int8").format(name).bits == 8
    with pytest.raises(RequestError, match="already quantised"):
        build(locate(folder), tmp_path / "built", "int4", Calibration("none", list, threads=1))


def test_memory_is_judged_by_what_the_weights_become():
    source = locate(STORED / "gptq-2")
    memory = DeviceMemory(
        "cpu", 2 * sum(file.stat().st_size for file in source.local_files()) + 9000
    )
    for precision in ("auto", "int4"):
        check_fits(source, precision, memory)
    with pytest.raises(ModelError, match=r"at precision fp32 .* Use precision int"):
        check_fits(source, "fp32", memory)
