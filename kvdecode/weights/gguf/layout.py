"""Where llama.cpp's converter puts each canonical tensor, and in what order."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.models.modules import Linear
from kvdecode.models.parts import Attention, DeltaNet
from kvdecode.models.spec import EMBEDDING, HEAD, Mixer, Spec
from kvdecode.weights.rows import Array
from kvdecode.weights.tensor_files import Tensor

_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "input_embedding": "per_layer_token_embd",
    "input_projection": "per_layer_model_proj",
    "input_norm": "per_layer_proj_norm",
    "final_norm": "output_norm token_embd_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query": "attn_q attn_qkv",
    "key": "attn_k attn_qkv",
    "value": "attn_v attn_qkv",
    "output_gate": "attn_q attn_qkv shortconv.in_proj",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "output": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "conv_gate": "shortconv.in_proj",
    "conv_input": "shortconv.in_proj",
    "conv": "ssm_conv1d shortconv.conv",
    "conv_output": "shortconv.out_proj",
    **{f"scan_{name}": "attn_qkv attn_qkv_gate ssm_in" for name in ("query", "key", "value")},
    "scan_gate": "attn_gate attn_qkv_gate ssm_in",
    "scan_rate": "ssm_beta ssm_beta_alpha ssm_ba",
    "scan_decay": "ssm_alpha ssm_beta_alpha ssm_ba ssm_in",
    "decay_bias": "ssm_dt.bias",
    "decay_log": "ssm_a",
    "skip": "ssm_d",
    "scan_gain": "ssm_norm",
    "scan_output": "ssm_out",
    "mlp_norm": "ffn_norm",
    **{name: f"ffn_{name} ffn_{name}_shexp" for name in ("gate", "up", "down")},
    "shared_gate": "ffn_gate_inp_shexp",
    "router_norm": "ffn_gate_inp.scale",
    "router": "ffn_gate_inp",
    "choice_bias": "exp_probs_b.bias",
    "expert_gate": "ffn_gate_exps ffn_gate_up_exps",
    "expert_up": "ffn_up_exps ffn_gate_up_exps",
    "expert_down": "ffn_down_exps",
    "expert_scales": "ffn_down_exps.scale",
    "dense_post_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "experts_post_norm": "post_ffw_norm_2",
    "mlp_post_norm": "post_ffw_norm",
    "input_gate": "inp_gate",
    "input_output": "proj",
    "input_post_norm": "post_norm",
    "stream_scale": "layer_output_scale",
}
"""The names that a module may have. Modules with the same one are stacked in the spec's order."""
_OWN_NAMES = {
    "phi3": {"gate": "ffn_up"},
    **{
        architecture: {"mlp_norm": "post_attention_norm"}
        for architecture in ("gpt-oss", "qwen35", "qwen35moe", "qwen3next")
    },
}
_PAIRED = {"llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid"}
"""In their queries and keys, the two dimensions that turn together are neighbours."""
_TILED = {"qwen35", "qwen35moe"}
"""They have the first value head of every key head, then the second of each, and so on."""
_BY_VALUE_HEAD = {"scan_value", "scan_gate", "scan_rate", "scan_decay", "decay_bias", "decay_log"}
_BESIDE = r"rope_(freqs|factors_(short|long))\.weight|(v|a|mm)\..*"
"""What the config holds, and the towers for images and sound."""


@dataclass(frozen=True)
class Placed:
    tensor: Tensor
    places: Array
    """The stored row that has each of its own, or each of one expert's. A vector's are values."""
    experts: int
    order: Array | None
    """The input that each stored column stands for, if they have been moved."""


def place_tensors(
    spec: Spec, architecture: str, tensors: Mapping[str, Tensor], blocks: int
) -> dict[str, Placed]:
    """By canonical name. Of the file's `blocks`, any after the spec's predict further tokens."""
    where = min(tensor.path for tensor in tensors.values())
    table, stacks = _NAMES | _OWN_NAMES.get(architecture, {}), dict[str, list[str]]()
    for name, module in spec.modules.items():
        if not (name == HEAD and spec.tied):
            options = _stored_names(name, table[_role(module.name)])
            if (stored := next((each for each in options if each in tensors), None)) is None:
                raise ModelError(
                    f"{where} has no tensor {options[0]}, which its metadata implies. "
                    "Use a complete file."
                )
            stacks.setdefault(stored, []).append(name)
    for stored in sorted(tensors.keys() - stacks.keys()):
        if not _is_idle(stored, spec, blocks):
            raise ModelError(
                f"{where} has a tensor {stored}, which has no place in the {architecture} that its "
                "metadata describes. Use a file that llama.cpp's converter wrote."
            )
    placed: dict[str, Placed] = {}
    for stored, names in stacks.items():
        placed |= _unstack(spec, architecture, tensors[stored], names)
    return {HEAD: placed[EMBEDDING]} | placed


def _role(module: str) -> str:
    return module.rpartition(".")[2]


def _stored_names(name: str, options: str) -> list[str]:
    *layer, _, suffix = name.split(".")
    prefix = f"blk.{layer[1]}." if layer else ""
    return [
        prefix + (each if re.search(r"\.(bias|scale)$|^ssm_[ad]$", each) else f"{each}.{suffix}")
        for each in options.split()
    ]


def _is_idle(stored: str, spec: Spec, blocks: int) -> bool:
    if not (match := re.fullmatch(r"blk\.([0-9]{1,9})\.(.*)", stored)):
        return bool(re.fullmatch(_BESIDE, stored))
    if (index := int(match[1])) >= len(spec.blocks):
        return index < blocks
    mixer = spec.blocks[index].mixer
    borrows = isinstance(mixer, Attention) and mixer.borrows is not None
    return borrows and match[2] in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


def _unstack(
    spec: Spec, architecture: str, tensor: Tensor, names: Sequence[str]
) -> dict[str, Placed]:
    first, stored = spec.modules[names[0]], tensor.name
    experts = first.experts if isinstance(first, Linear) else 1
    mixer = spec.blocks[int(stored.split(".")[1])].mixer if stored.startswith("blk.") else None
    roles = {_role(spec.modules[name].name): name for name in names}
    is_gated = isinstance(mixer, Attention) and "output_gate" in roles
    if is_gated:
        roles = {role: roles[role] for role in ("query", "output_gate") if role in roles} | roles
    sizes = [spec.modules[name].shapes()[name][0] // experts for name in roles.values()]
    _check_shape(tensor, (experts, sum(sizes), *first.shapes()[names[0]][1:]))

    turns = 1
    if isinstance(mixer, DeltaNet) and re.search(r"\.ssm_(ba|in)\.", stored):
        turns = mixer.key_heads
    runs = np.split(np.arange(sum(sizes)).reshape(turns, -1), np.cumsum(sizes)[:-1] // turns, 1)
    places = {role: run.ravel() for role, run in zip(roles, runs, strict=True)}
    if is_gated and isinstance(mixer, Attention):  # Each head's gate follows its query.
        both = np.arange(2 * sizes[0]).reshape(mixer.heads, 2, -1)
        places |= {"query": both[:, 0].ravel(), "output_gate": both[:, 1].ravel()}

    order = None
    if architecture in _TILED and isinstance(mixer, DeltaNet) and "scan_output" in roles:
        order = np.argsort(_untiled(np.arange(mixer.value_width), mixer)).astype(np.int32)
        order = order if mixer.heads > mixer.key_heads > 1 else None
    return {
        name: Placed(tensor, _restored(places[role], role, mixer, architecture), experts, order)
        for role, name in roles.items()
    }


def _restored(places: Array, role: str, mixer: Mixer | None, architecture: str) -> Array:
    """Undo the converter's reordering within one module."""
    if architecture in _PAIRED and isinstance(mixer, Attention) and role in ("query", "key"):
        return places.reshape(-1, mixer.head_size // 2, 2).swapaxes(1, 2).ravel()
    if architecture in _TILED and isinstance(mixer, DeltaNet):
        if role == "conv":
            before, values = np.split(places, [2 * mixer.key_width * mixer.taps])
            return np.concatenate([before, _untiled(values, mixer)])
        if role in _BY_VALUE_HEAD:
            return _untiled(places, mixer)
    return places


def _untiled(places: Array, mixer: DeltaNet) -> Array:
    return (
        places.reshape(mixer.heads // mixer.key_heads, mixer.key_heads, -1).swapaxes(0, 1).ravel()
    )


def _check_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    """`shape` starts with the number of experts. A vector may be stored with more axes."""
    wanted, found = ([size for size in each if size != 1] for each in (shape, tensor.shape))
    is_vector = len(shape) == 2
    if math.prod(found) != math.prod(wanted) or not (is_vector or found == wanted):
        raise ModelError(
            f"{tensor} has shape {list(tensor.shape)}, but the file's "
            f"metadata implies {wanted}. Convert the model again."
        )
