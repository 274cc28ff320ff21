"""A tiny decoder in torch, exported with any of many interfaces. Uncached, it is the reference."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from torch import nn

VOCAB, HIDDEN, HEADS, HEAD, LAYERS, POSITIONS = 96, 36, 3, 12, 2, 80
WINDOW = 47


@dataclass(frozen=True, kw_only=True)
class Interface:
    tokens: str = "bs"
    """The order of the batch and sequence axes; "s" alone is unbatched."""
    hidden: bool = False
    int32: bool = False
    positions: str | None = "rows"
    """rows, flat, scalar (the past's length), total (the length after the run), or None."""
    rotary: bool = False
    mask: str | None = "padding"
    """padding, inverted, float, bool3, blocked4, additive4, or None."""
    causal: bool = True
    causal_over_past: bool = True
    """If not, tokens that follow a past in one run see each other."""
    cache: str | None = "bhtd"
    """The order of a cache's axes. Keys and values may differ: "bhdt,bhtd"."""
    packing: str = "apart"
    """apart, stacked (keys with values), or one (all layers)."""
    present: str = "whole"
    """whole, new, shifted, or written."""
    static: bool = False
    fixed_tokens: int = 0
    token_types: bool = False
    last_only: bool = False
    needs_past: bool = False
    forgets_past_length: bool = False
    open_sizes: bool = False
    opaque: bool = False
    """Meaningless names for everything, and shuffled inputs and outputs."""
    extras: bool = False
    width: int = VOCAB


class Decoder(nn.Module):
    def __init__(self, interface):
        super().__init__()
        torch.manual_seed(0)
        self.interface = interface
        self.words, self.places = nn.Embedding(VOCAB, HIDDEN), nn.Embedding(POSITIONS, HIDDEN)
        self.types = nn.Embedding(2, HIDDEN)
        self.qkv = nn.ModuleList(nn.Linear(HIDDEN, 3 * HIDDEN) for _ in range(LAYERS))
        self.out = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, interface.width)

    def embed(self, tokens, positions, types):
        x = tokens if self.interface.hidden else self.words(tokens)
        x = x if self.interface.rotary else x + self.places(positions)
        return x + self.types(types) if self.interface.token_types else x

    def layers(self, x, positions, bias, join):
        """`join` takes the number of a cache and its new columns, and gives all of its columns."""
        for layer in range(LAYERS):
            mixed = 2 * self.qkv[layer](nn.functional.layer_norm(x, [HIDDEN]))
            q, k, v = mixed.reshape(x.shape[0], -1, 3, HEADS, HEAD).permute(2, 0, 3, 1, 4)
            if self.interface.rotary:
                q, k = _rotate(q, positions), _rotate(k, positions)
            k, v = join(2 * layer, k), join(2 * layer + 1, v)
            weights = (q @ k.transpose(2, 3) / HEAD**0.5 + bias).softmax(-1)
            x = x + 2 * self.out[layer]((weights @ v).transpose(1, 2).flatten(2))
        return x

    @torch.no_grad()
    def reference(self, tokens, sliding_window=POSITIONS):
        positions = torch.arange(len(tokens))[None]
        back = positions.T - positions
        bias = torch.where((back >= 0) & (back < sliding_window), 0.0, -torch.inf)
        x = self.embed(torch.as_tensor(tokens)[None], positions, torch.zeros_like(positions))
        return self.head(self.layers(x, positions, bias, lambda _, new: new))[0].numpy()


class _Exported(nn.Module):
    def __init__(self, decoder, inputs):
        super().__init__()
        self.decoder, self.names = decoder, list(inputs)

    def forward(self, *values):
        face, given = self.decoder.interface, dict(zip(self.names, values, strict=True))
        tokens = self._batch_first(given["inputs_embeds" if face.hidden else "input_ids"])
        pasts = _unpack(face, [given[name] for name in _cache_names(face, "past")])
        new, past = tokens.shape[1], pasts[0].shape[2] if pasts else 0
        steps = torch.arange(new)
        if face.positions == "rows":
            positions = self._batch_first(given["position_ids"])
        elif face.positions == "flat":
            positions = given["cache_position"][None]
        elif face.positions:
            positions = (given["length"] + steps - (new if face.positions == "total" else 0))[None]
        else:
            positions = (steps + (0 if face.forgets_past_length else past))[None]

        presents = []

        def join(number, fresh):
            if not pasts:
                return fresh
            if face.present == "written":
                places = positions[:, None, :, None].expand_as(fresh)
                whole = pasts[number].scatter(2, places, fresh)
            else:
                whole = torch.cat([pasts[number], fresh], 2)
            presents.append({"new": fresh, "shifted": whole[:, :, 1:]}.get(face.present, whole))
            return whole

        if face.present == "written":
            causal = torch.arange(past)[None] <= positions[0][:, None]
        else:
            causal = torch.arange(past + new)[None] <= (steps + past)[:, None]
        if not face.causal_over_past:
            causal = causal | (steps + past > steps)[:, None]
        bias = _bias(face, given.get("attention_mask"), causal)
        x = self.decoder.embed(tokens, positions, given.get("token_type_ids"))
        if face.needs_past:
            x = x + 0 * pasts[0][:, 0, 0, :1, None]
        x = self.decoder.layers(x, positions, bias, join)
        if face.last_only:
            logits = self.decoder.head(x[:, -1])
        else:
            logits = self.decoder.head({"bs": x, "sb": x.transpose(0, 1), "s": x[0]}[face.tokens])
        extras = [x, logits.softmax(-1), logits.argmax(-1)] if face.extras else []
        outputs = [logits, *_pack(face, presents), *extras]
        return tuple(outputs[i] for i in _order(face, len(outputs), seed=2))

    def _batch_first(self, values):
        order = self.decoder.interface.tokens
        return values[None] if order == "s" else values.transpose(0, 1) if order == "sb" else values


def export(face, path):
    """Write the graph, and return the model."""
    decoder, inputs = Decoder(face).eval(), _inputs(face)
    names = list(inputs)
    inputs = {names[i]: inputs[names[i]] for i in _order(face, len(names), seed=1)}
    outputs = ["logits", *_cache_names(face, "present"), *["last", "chances", "best"] * face.extras]
    input_names = list(inputs)
    if face.opaque:
        input_names = [f"x{i}" for i in range(len(inputs))]
        outputs = [f"y{i}" for i in range(len(outputs))]
    fixed = "" if face.open_sizes else "hdw"
    fixed += "bsta" * face.static + "s" * bool(face.fixed_tokens)
    fixed += "a" * bool(face.fixed_tokens and not face.cache)
    words = {"b": "batch", "s": "sequence", "t": "past_length", "a": "total_length"}
    dynamic = {
        name: {
            i: f"{name}_{i}" if face.opaque else words.get(axis, axis)
            for i, axis in enumerate(axes)
            if axis in "bstahdw" and axis not in fixed
        }
        for name, (_, axes) in zip(input_names, inputs.values(), strict=True)
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Exported(decoder, inputs),
            tuple(value for value, _ in inputs.values()),
            path,
            input_names=input_names,
            output_names=outputs,
            dynamic_axes=dynamic,
            opset_version=17,
            dynamo=False,
        )
    return decoder


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def _inputs(face):
    """An example of each input, with a letter for each of its axes."""
    new = face.fixed_tokens or (1 if face.static else 3)
    past = 0 if not face.cache else WINDOW if face.static else 5
    sizes = {"b": 1 if face.static else 2, "s": new, "t": past, "h": HEADS, "d": HEAD}
    sizes |= {"a": past if face.present == "written" else past + new, "w": HIDDEN}
    sizes |= {"1": 1, "2": 2, "L": 2 * LAYERS}
    whole = torch.int32 if face.int32 else torch.int64
    kinds = {"input_ids": (face.tokens, whole)}
    if face.hidden:
        kinds = {"inputs_embeds": (face.tokens + "w", torch.float32)}
    kinds |= {
        "rows": {"position_ids": (face.tokens, whole)},
        "flat": {"cache_position": ("s", whole)},
        "scalar": {"length": ("", whole)},
        "total": {"length": ("1", whole)},
    }.get(face.positions, {})
    if face.mask:
        kinds["attention_mask"] = {
            "padding": ("ba", whole),
            "inverted": ("ba", torch.bool),
            "float": ("ba", torch.float32),
            "bool3": ("bsa", torch.bool),
            "blocked4": ("b1sa", torch.bool),
            "additive4": ("b1sa", torch.float32),
        }[face.mask]
    if face.token_types:
        kinds["token_type_ids"] = (face.tokens, whole)
    front = {"apart": "", "stacked": "2", "one": "L"}[face.packing]
    for number, name in enumerate(_cache_names(face, "past")):
        kinds[name] = (front + _axes(face, number), torch.float32)
    return {
        name: (torch.full([sizes[a] for a in axes], new if name == "length" else 1, dtype=t), axes)
        for name, (axes, t) in kinds.items()
    }


def _bias(face, mask, causal):
    if face.mask == "additive4":
        return mask
    if face.mask in ("bool3", "blocked4"):
        return torch.where(mask[:, None] if face.mask == "bool3" else ~mask, 0.0, -1e9)
    bias = torch.where(causal, 0.0, -1e9) if face.causal else torch.zeros(1)
    if face.mask:
        blocked = mask.float() if face.mask == "inverted" else 1 - mask.float()
        bias = bias + blocked[:, None, None] * -1e9
    return bias


def _rotate(x, positions):
    angles = positions[:, None, :, None].float() * 0.6 ** torch.arange(HEAD // 2)
    one, other = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([one * cos - other * sin, other * cos + one * sin], -1)


def _order(face, count, seed):
    return np.random.default_rng(seed).permutation(count) if face.opaque else range(count)


def _cache_names(face, word):
    return {
        "apart": [f"{word}.{i}.{kind}" for i in range(LAYERS) for kind in ("key", "value")],
        "stacked": [f"{word}.{i}" for i in range(LAYERS)],
        "one": [word],
    }[face.packing] * bool(face.cache)


def _axes(face, number):
    orders = face.cache.split(",")
    return orders[number % len(orders)]


def _unpack(face, tensors):
    each = {"apart": 0, "stacked": 2, "one": 2 * LAYERS}[face.packing]
    apart = [tensor[i] for tensor in tensors for i in range(each)] if each else tensors
    pasts = []
    for number, tensor in enumerate(apart):
        axes = _axes(face, number)
        tensor, axes = (tensor, axes) if "b" in axes else (tensor[None], "b" + axes)
        pasts.append(tensor if axes == "bhtd" else tensor.permute([axes.index(a) for a in "bhtd"]))
    return pasts


def _pack(face, presents):
    apart = []
    for number, tensor in enumerate(presents):
        axes = _axes(face, number)
        tensor, own = (tensor, "bhtd") if "b" in axes else (tensor[0], "htd")
        apart.append(tensor if axes == own else tensor.permute([own.index(a) for a in axes]))
    each = {"apart": 0, "stacked": 2, "one": 2 * LAYERS}[face.packing]
    return [torch.stack(apart[i : i + each]) for i in range(0, len(apart), each)] if each else apart
