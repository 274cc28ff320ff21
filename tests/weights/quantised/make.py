"""Write the checkpoints beside this file: seeded random weights, packed by each format's own code.

    PYTHONPATH=tests python tests/weights/quantised/make.py [NAME ...]

Each has `logits.npy`, which transformers gave for the weights as that code dequantised them.
The packers are too heavy or too old to install for the tests: gptqmodel 7.7.0, auto-gptq 0.7.1,
autoawq 0.2.7.post3, auto-round 0.16.1 and compressed-tensors 0.13.0, which still had `g_idx`.
The standard `re` can stand in for gptqmodel's `pcre`.
"""

import importlib
import importlib.util
import json
import re
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import torch
from checkpoints import tiny
from quantised_checkpoints import LAYERS, quantise

SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    "gpt2": {"vocab_size": 32, "n_embd": 64, "n_head": 2, "n_inner": 96, "n_layer": 1},
    "mixtral": SIZES | {"intermediate_size": 64, "num_local_experts": 3},
}


def load(name):
    """Import a module without its packages' `__init__.py`, which want other releases or a GPU."""
    root, *inner, _ = name.split(".")
    if root not in sys.modules:
        folder = Path(importlib.util.find_spec(root).submodule_search_locations[0])
        inner = ["models"] if root == "gptqmodel" else inner
        for depth in range(len(inner) + 1):
            package = types.ModuleType(".".join([root, *inner[:depth]]))
            package.__path__ = [str(folder.joinpath(*inner[:depth]))]
            package.DEBUG_ON = False
            sys.modules[package.__name__] = package
    return importlib.import_module(name)


def rounded(matrix, bits, group_size, sym, desc_act=False, lowest_zero=0, **_):
    """What a packer starts from: a module on the grid, scales, zero points and groups."""
    outputs, inputs = matrix.shape
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    groups = groups[torch.randperm(inputs)] if desc_act else groups
    shape, levels = (outputs, int(groups.max()) + 1), 2**bits
    scales = ((1 + torch.rand(shape)) * 3 * matrix.float().std() / levels).half().float()
    zeros = torch.full(shape, levels // 2) if sym else torch.randint(lowest_zero, levels, shape)
    values = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, levels - 1)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = (values - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros.float(), groups.int()


def stored(name, module):
    module.scales = module.scales.half()
    names = "qweight", "qzeros", "scales", "g_idx"
    return {
        name.removesuffix("weight") + part: tensor.clone()
        for part in names
        if (tensor := getattr(module, part, None)) is not None
    }


def through(module, inputs):
    module.scales = module.scales.float()
    return module(torch.eye(inputs)).T


def auto_gptq(settings, name, matrix):
    is_conv1d = ".c_" in name
    matrix = matrix.T if is_conv1d else matrix
    kind = load("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    module = kind(settings["bits"], settings["group_size"], *matrix.shape[::-1], False)
    module.pack(*rounded(matrix, **settings, lowest_zero=1))  # It cannot store a zero point of 0.
    tensors, floats = stored(name, module), through(module, matrix.shape[1])
    return tensors, floats.T if is_conv1d else floats


def gptqmodel(settings, name, matrix):
    kind = load("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    versions = load("gptqmodel.utils.model_dequant")
    for pattern, changes in settings.get("dynamic", {}).items():
        if re.match(pattern[2:], name):
            if pattern.startswith("-:"):
                return {name: matrix}, matrix.float()
            settings = settings | changes
    module = kind(
        **{key: settings[key] for key in ("bits", "group_size", "sym", "desc_act")},
        in_features=matrix.shape[1],
        out_features=matrix.shape[0],
        bias=False,
        pack_dtype=torch.int32,
        register_buffers=True,
    )
    module.pack_original(*rounded(matrix, **settings))
    tensors = stored(name, module)
    if settings["checkpoint_format"] == "gptq":
        zeros = versions._revert_gptq_v1_qzeros_correction(module.qzeros, settings["bits"])
        tensors[name.removesuffix("weight") + "qzeros"] = zeros
    module.scales = module.scales.float()
    module._init_wf_unsqueeze_buffers()
    return tensors, super(kind, module).dequantize_weight().T


def autoawq(settings, name, matrix):
    kind, group = load("awq.modules.linear.gemm").WQLinear_GEMM, settings["group_size"]
    linear, scales, zeros, _ = rounded(matrix, 4, group, sym=False)
    module = kind.from_linear(linear, 4, group, False, scales.T.contiguous(), zeros.T.contiguous())
    dequantise = load("awq.utils.packing_utils").dequantize_gemm
    floats = dequantise(module.qweight, module.qzeros, module.scales.float(), 4, group)
    return stored(name, module), floats.T


def auto_round(settings, name, matrix):
    suffix = "_zp" * (settings["packing_format"] == "auto_round:auto_gptq")
    kind = importlib.import_module(f"auto_round_extension.torch.qlinear_torch{suffix}").QuantLinear
    settings = settings | settings.get("extra_config", {}).get(name.removesuffix(".weight"), {})
    if settings["bits"] == 16:
        return {name: matrix}, matrix.float()
    module = kind(settings["bits"], settings["group_size"], *matrix.shape[::-1], False)
    linear, scales, zeros, _ = rounded(matrix, **settings)
    module.device = "cpu"
    module.pack(linear, scales, zeros.int(), device="cpu")
    return stored(name, module), through(module, matrix.shape[1])


def compressed_tensors(settings, name, matrix):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    weights = settings["config_groups"]["group_0"]["weights"]
    linear, scales, zeros, groups = rounded(matrix, 4, weights["group_size"], False, True)
    packer, weights = PackedQuantizationCompressor(), QuantizationArgs(**weights)
    zeros = (zeros - 8).to(torch.int8)
    parts = packer.compress_weight(linear.weight.data, scales, weights, zeros, groups)
    parts |= {"weight_scale": scales, "weight_g_idx": groups}
    floats = packer.decompress_weight(parts, weights)
    return {name.removesuffix("weight") + part: it for part, it in parts.items()}, floats


def gptq(bits, group_size, sym, desc_act, **more):
    flags = {"sym": sym, "desc_act": desc_act}
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, **flags, **more}


V1, V2 = (partial(gptq, checkpoint_format=name) for name in ("gptq", "gptq_v2"))
DYNAMIC = {
    r"-:.*k_proj": {},
    r"+:.*down_proj": {"bits": 8, "group_size": 64},
    r"+:.*o_proj": {"bits": 2, "group_size": 16, "sym": False},
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
EXTRA = {"model.layers.0.mlp.up_proj": {"bits": 8}, "model.layers.0.mlp.down_proj": {"bits": 16}}
ORDERED = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
CASES = {
    "gptq-4": ("qwen2", auto_gptq, gptq(4, 64, True, False)),
    "gptq-3-ordered": ("phi3", auto_gptq, gptq(3, 32, False, True)),
    "gptq-8-conv1d": ("gpt2", auto_gptq, gptq(8, -1, False, True)),
    "gptq-4-groups-of-8": ("llama", auto_gptq, gptq(4, 8, False, False)),
    "gptq-2": ("llama", gptqmodel, V1(2, 32, False, False)),
    "gptq-4-ordered-experts": ("mixtral", gptqmodel, V1(4, 32, True, True)),
    "gptq-v2-dynamic": ("llama", gptqmodel, V2(4, 32, True, False, dynamic=DYNAMIC, lm_head=True)),
    "awq-fused": ("phi3", autoawq, AWQ),
    "awq-experts": ("mixtral", autoawq, AWQ),
    "auto-round": ("llama", auto_round, ROUND | {"sym": False, "packing_format": "auto_round"}),
    "auto-round-mixed": (
        "llama",
        auto_round,
        ROUND | {"sym": True, "packing_format": "auto_round:auto_gptq", "extra_config": EXTRA},
    ),
    "compressed-ordered": (
        "llama",
        compressed_tensors,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": ORDERED}},
            "ignore": ["lm_head"],
        },
    ),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        family, pack, settings = CASES[case]
        folder = Path(__file__).parent / case
        sizes = FAMILIES.get(family, SIZES)
        tiny(family, folder, dtype=torch.float16, **sizes)
        (folder / "generation_config.json").unlink()
        torch.manual_seed(0)
        names = LAYERS + "|lm_head" * settings.get("lm_head", False)
        np.save(folder / "logits.npy", quantise(folder, settings, partial(pack, settings), names))
        print(case, json.dumps(settings))
