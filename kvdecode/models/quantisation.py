"""From `quantization_config` to the schemes that a checkpoint's matrices may be stored in.

The patterns that say which module has which scheme are not matched. They name a loaded model's
modules, which differ between releases of transformers, and the tensors tell the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from kvdecode.models.config import Config

Packing: TypeAlias = Literal["gptq", "gptq_v2", "awq", "words", "int8", "fp8"]
"""`words` is compressed-tensors' pack-quantized. In the last two, a value takes a byte."""

_CURE = (
    "Use a checkpoint in GPTQ, AWQ, compressed-tensors or FP8, "
    "or the unquantised one with precision int8 or int4."
)
_GPTQ_FORMATS: dict[str, Packing] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
_AUTO_ROUND_FORMATS: dict[str, Packing] = {
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
}
_COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"


@dataclass(frozen=True)
class Scheme:
    packing: Packing
    bits: int
    block: tuple[int, int]
    """So many outputs and inputs share a scale. 0 for all."""
    symmetric: bool = True
    ordered: bool = False
    """A tensor says which group each input is in."""


def read_schemes(model: Config) -> tuple[Scheme, ...]:
    """The usual one first. Unquantised weights have none."""
    key = "quantization_config" if model.get("quantization_config") else "compression_config"
    if not model.get(key):
        return ()
    config = _inner(model, key)
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        config = config.with_defaults(quant_method="bitsandbytes")
    readers = {
        "auto-round": _auto_round,
        "awq": _awq,
        "compressed-tensors": _compressed_tensors,
        "fp8": _fp8,
        "gptq": _gptq,
    }
    if (reader := readers.get(str(config.get("quant_method")).lower())) is None:
        config.unsupported("quant_method", _CURE)
    return tuple(dict.fromkeys(reader(config)))


def _gptq(config: Config) -> Iterator[Scheme]:
    _refuse_any(config, "is_marlin_format", "adapter", "rotation")
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    yield from _grouped(config, _lower(config, key).choice(key, _GPTQ_FORMATS, "gptq"), "dynamic")


def _awq(config: Config) -> Iterator[Scheme]:
    for key in ("version", "format", "checkpoint_format"):
        _lower(config, key).require(key, "gemm")
    if config.get("backend") == "llm-awq":
        config.unsupported("backend", "Use a checkpoint in AWQ's gemm packing.")
    config = config.with_defaults(
        bits=config.get("w_bit", 4), group_size=config.get("q_group_size")
    )
    yield from _grouped(config.with_values(sym=False, desc_act=False), "awq", "dynamic")


def _auto_round(config: Config) -> Iterator[Scheme]:
    _refuse_any(config, "rotation_config", "rotation_configs", "hadamard_config")
    config.require("act_bits", 16)
    packing = config.choice("packing_format", _AUTO_ROUND_FORMATS, "auto_round:auto_gptq")
    yield from _grouped(config, packing, "extra_config")


def _grouped(config: Config, packing: Packing, exceptions: str) -> Iterator[Scheme]:
    """Under the key `exceptions`, some modules have other settings."""
    others = _inner(config, exceptions)
    changes = (others.section(name) for name in others.values if not name.startswith("-:"))
    for index, change in enumerate([{}, *changes]):
        each = config.with_values(**{k: v for k, v in change.items() if v is not None})
        if index and each.get("bits") in (16, 32):
            continue
        each.require("pack_dtype", "int32")
        if each.get("data_type", "int") not in ("int", "int_sym", "int_asym"):
            each.unsupported("data_type", _CURE)
        widths = (4,) if packing == "awq" else (2, 3, 4, 8)
        if each.count("bits") not in widths:
            each.unsupported("bits", f"Use a checkpoint in which it is one of {list(widths)}.")
        group = 0 if each.get("group_size") == -1 else each.count("group_size", 128)
        flags = each.flag("sym", False), each.flag("desc_act", False)
        yield Scheme(packing, each.count("bits"), (1, group), *flags)


def _fp8(config: Config) -> Iterator[Scheme]:
    config.require("fmt", "e4m3")
    config.require("expert_dtype", "fp8")
    if config.get("weight_block_size") is not None:
        yield Scheme("fp8", 8, _block(config, "weight_block_size"))
        return
    yield from (Scheme("fp8", 8, block) for block in [(0, 0), (1, 0)])
    if "weight_block_size" not in config.values:
        yield Scheme("fp8", 8, (128, 128))


def _compressed_tensors(config: Config) -> Iterator[Scheme]:
    _refuse_any(config, "transform_config", "moe_sparsity_config")
    if (sparsity := _inner(config, "sparsity_config")).get("format", "dense") != "dense":
        sparsity.unsupported("format", _CURE)
    groups = _inner(config, "config_groups")
    for group in (_inner(groups, name) for name in groups.values):
        if not (weights := _inner(group, "weights")).values:
            continue
        owner = group if group.get("format") else config
        if owner.get("format") not in (*_COMPRESSED_FORMATS, "mixed-precision"):
            owner.unsupported("format", f"Use one of: {', '.join(_COMPRESSED_FORMATS)}.")
        weights.require("dynamic", False)
        is_float = weights.choice("type", {"int": False, "float": True}, "int")
        if is_float:
            weights.require("num_bits", 8)
        bits, block = weights.count("num_bits", 8, at_most=8), _strategy(weights)
        flags = (
            weights.flag("symmetric", True),
            weights.get("actorder") in (True, "group", "dynamic"),
        )
        packings: list[Packing] = ["fp8"] if is_float else ["words", "int8"]
        yield from (Scheme(packing, bits, block, *flags) for packing in packings)


def _strategy(weights: Config) -> tuple[int, int]:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    if (strategy := weights.get("strategy", implied)) == "group":
        return 1, weights.count("group_size")
    if strategy == "block":
        return _block(weights, "block_structure")
    if strategy not in ("tensor", "channel"):
        weights.unsupported("strategy", "Use one of: tensor, channel, group, block.")
    return int(strategy == "channel"), 0


def _block(config: Config, key: str) -> tuple[int, int]:
    sizes = config.indices(key, ())
    if len(sizes) != 2 or not all(0 < size < 2**31 for size in sizes):
        config.invalid(key, "two positive integers")
    return sizes[0], sizes[1]


def _inner(config: Config, key: str) -> Config:
    return Config(config.section(key), f"{config.where}: {key}")


def _lower(config: Config, key: str) -> Config:
    value = config.get(key)
    return config.with_values(**{key: value.lower()}) if isinstance(value, str) else config


def _refuse_any(config: Config, *keys: str) -> None:
    for key in filter(config.get, keys):
        config.unsupported(key, "Use a checkpoint that was quantised without it.")
