"""Tiny decoders with recurrent layers, exported in many ways. Uncached, each is its reference."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

VOCAB, HIDDEN, HEADS, HEAD, BLOCK, WINDOW = 311, 24, 2, 12, 64, 150

_NAMES = {
    "transformers.js": ("past_{kind}.{layer}", "present_{kind}.{layer}"),
    "optimum": ("cache_params.past.{kind}.{layer}", "cache_params.present.{kind}.{layer}"),
    "hidden": ("hidden_state_{layer}_{kind}", "out_{layer}_{kind}"),
    "misleading": ("past_{kind}.{layer}", "present_{kind}.{other}"),
}


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    layers: tuple[str, ...] = ("conv", "mamba", "attention", "mamba", "conv")
    """Also "rwkv", with two states of one shape, of which one is just the last input."""
    names: str = "transformers.js"
    """A key of `_NAMES`, or "opaque" for meaningless names in a shuffled order."""
    taps: int = 4
    state_dtype: torch.dtype = torch.float32
    mask: str | None = "total"
    """total, inverted, new (only for the tokens fed), or None."""
    positions: str | None = "rows"
    """rows, axes (three for each token), or None."""
    stacked: bool = False
    """All states of a kind are one tensor, with the layers first."""
    open_taps: bool = False
    fixed_tokens: int = 0
    static: bool = False
    """Keys and values are written into a cache of `WINDOW` columns."""
    fault: str | None = None
    """With several tokens it "forgets" the past, or leaves a "stale" state, or is "unrolled" for
    one block. Or two states act "alike" on the outputs."""
    per_layer: bool = False


class Model(nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.form, count = form, len(form.layers)
        self.words, self.head = nn.Embedding(VOCAB, HIDDEN), nn.Linear(HIDDEN, VOCAB)
        self.extras = nn.Embedding(VOCAB, count * HIDDEN)
        self.into = nn.ModuleList(nn.Linear(HIDDEN, 3 * HIDDEN) for _ in range(count))
        self.out = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(count))
        self.taps = nn.Parameter(torch.randn(count, HIDDEN, 1, form.taps) / 2)

    def shapes(self):
        """Of each past for one sequence, by layer and kind."""
        kv, conv = (HEADS, WINDOW * self.form.static, HEAD), (HIDDEN, self.form.taps - 1)
        kinds = {
            "attention": {"key": kv, "value": kv},
            "conv": {"conv": conv},
            "mamba": {"conv": conv, "ssm": (HEADS, HEAD, HEAD)},
            "rwkv": {"shift": (HIDDEN,), "sum": (HIDDEN,)},
        }
        layers = enumerate(self.form.layers)
        return {(i, kind): shape for i, name in layers for kind, shape in kinds[name].items()}

    def embed(self, ids):
        extras = self.extras(ids).reshape(ids.shape[0], -1, len(self.form.layers), HIDDEN)
        return (self.words(ids), extras) if self.form.per_layer else (self.words(ids),)

    def decode(self, embedded, positions, mask, pasts):
        x, presents, new = embedded[0], {}, embedded[0].shape[1]
        real = 1 if mask is None else mask[:, -new:, None].float()
        if self.form.fault == "forgets" and torch.jit.is_tracing():
            is_step = (torch.ones(new).sum() == 1).float()
            pasts = {k: v if k[1] in ("key", "value") else v * is_step for k, v in pasts.items()}
        for i, name in enumerate(self.form.layers):
            x = x + embedded[1][:, :, i] if self.form.per_layer else x
            a, b, c = (2 * self.into[i](nn.functional.layer_norm(x, [HIDDEN]))).split(HIDDEN, -1)
            own = {kind: past for (layer, kind), past in pasts.items() if layer == i}
            if name == "attention":
                y = self._attend(a, b, c, positions, mask, own)
            elif name == "rwkv":
                y = _rwkv(a, b.sigmoid(), own, self.form.fault != "alike") * c
            else:
                y = self._convolve(i, a * real, own)
                y = self._scan(y, b, c, own) if name == "mamba" else y * b
            presents |= {(i, kind): present for kind, present in own.items()}
            x = x + self.out[i](y)
        return self.head(x), presents

    def _convolve(self, layer, x, state):
        joined = torch.cat([state["conv"], x.transpose(1, 2)], 2)
        kept = joined[:, :, 1 - self.form.taps :]
        if self.form.fault == "stale":
            kept = joined[:, :, 1 : self.form.taps]
        state["conv"] = kept
        return nn.functional.conv1d(joined, self.taps[layer], groups=HIDDEN).transpose(1, 2)

    def _scan(self, v, k, q, state):
        """Linear attention that decays, in closed form."""
        v, k, q = map(_heads, (v, k.tanh() / 3, q.tanh()))
        decay = (-0.1 * v[..., :1].sigmoid()).cumsum(2)
        steps = torch.arange(v.shape[2])
        gaps = torch.where(steps[:, None] >= steps, decay - decay.transpose(2, 3), -torch.inf)
        y = (q @ k.transpose(2, 3) * gaps.exp()) @ v + q @ state["ssm"] * decay.exp()
        added = (k * (decay[:, :, -1:] - decay).exp()).transpose(2, 3) @ v
        state["ssm"] = state["ssm"] * decay[:, :, -1:].exp() + added
        if self.form.fault == "unrolled" and torch.jit.is_tracing():
            y = torch.cat([y[:, :, :BLOCK], 0 * y[:, :, BLOCK:]], 2)
        return y.transpose(1, 2).flatten(2) / 2

    def _attend(self, q, k, v, positions, mask, cache):
        angles = positions[:, None, :, None].float() * 0.6 ** torch.arange(HEAD // 2)
        q, k = (_rotate(_heads(each), angles) for each in (q, k))
        for kind, new in (("key", k), ("value", _heads(v))):
            if self.form.static:
                places = positions[:, None, :, None].expand_as(new)
                cache[kind] = cache[kind].scatter(2, places, new)
            else:
                cache[kind] = torch.cat([cache[kind], new], 2)
        columns = torch.arange(cache["key"].shape[2])
        last = positions[:, None, :, None] if self.form.static else columns[-q.shape[2] :, None]
        bias = torch.where(columns <= last, 0.0, -1e9)
        if mask is not None:
            bias = bias + (1 - mask.float())[:, None, None] * -1e9
        weights = (q @ cache["key"].transpose(2, 3) / HEAD**0.5 + bias).softmax(-1)
        return 2 * (weights @ cache["value"]).transpose(1, 2).flatten(2)

    @torch.no_grad()
    def reference(self, ids):
        pasts = {key: torch.zeros(1, *shape) for key, shape in self.shapes().items()}
        embedded = self.embed(torch.tensor([ids]))
        return self.decode(embedded, torch.arange(len(ids))[None], None, pasts)[0][0].numpy()


def _heads(x):
    return x.reshape(x.shape[0], -1, HEADS, HEAD).transpose(1, 2)


def _rotate(x, angles):
    one, other = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([one * cos - other * sin, other * cos + one * sin], -1)


def _rwkv(x, gate, state, mixes):
    rows = []
    for i in range(x.shape[1]):  # It is exported for one token.
        before = state["shift"].flip(-1) if mixes else state["shift"]
        state["sum"] = state["sum"] * gate[:, i] + (x[:, i] + before) / 2
        state["shift"] = x[:, i]
        rows.append(state["sum"])
    return torch.stack(rows, 1)


class _Function(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *values):
        return self.function(*values)


def export(form, path, *, starts=False, embedding=None):
    """Write the graph, and return the model. One that `starts` has no pasts. With `embedding`, a
    path, that part is a graph of its own.
    """
    model, new = Model(form).eval(), form.fixed_tokens or 3
    ids, per_token = torch.ones(2, new, dtype=torch.long), {0: "batch"}
    per_token |= {} if form.fixed_tokens else {1: "sequence"}
    inputs = {"input_ids": (ids, per_token)}
    if embedding:
        rows = dict(zip(["inputs_embeds", "per_layer_inputs"], model.embed(ids), strict=False))
        outputs = dict.fromkeys(rows, per_token)
        _write(_Function(model, model.embed), inputs, outputs, embedding, opset=14)
        inputs = {name: (values.detach(), per_token) for name, values in rows.items()}
    embedded = list(inputs)
    past = 0 if starts else 5
    if form.mask:
        mask = torch.ones(2, new + past * (form.mask != "new"), dtype=torch.long)
        axes = per_token if form.mask == "new" else {0: "batch", 1: "total"}
        inputs["attention_mask"] = (mask.bool() if form.mask == "inverted" else mask, axes)
    if form.positions == "rows":
        inputs["position_ids"] = (ids, per_token)
    elif form.positions == "axes":
        inputs["position_ids"] = (ids.expand(3, -1, -1), {1: "batch", 2: "sequence"})
    ports = _ports(model)
    for name, _, keys in [] if starts else ports:
        inputs[name] = _example(model, keys, past)

    def run(*values):
        given = dict(zip(inputs, values, strict=True))
        rows = [given[name] for name in embedded]
        rows = rows if embedding else model.embed(*rows)
        pasts = {key: torch.zeros(rows[0].shape[0], *s) for key, s in model.shapes().items()}
        for name, _, keys in [] if starts else ports:
            parts = given[name].float()
            pasts |= {key: parts[i] if len(keys) > 1 else parts for i, key in enumerate(keys)}
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        mask = ~mask if form.mask == "inverted" else mask
        positions = positions.sum(0) // 3 if form.positions == "axes" else positions
        logits, presents = model.decode(rows, positions, mask, pasts)
        outputs = [logits]
        for _, _, keys in ports:
            parts = [presents[key].to(_dtype(form, key)) for key in keys]
            outputs.append(torch.stack(parts) if len(keys) > 1 else parts[0])
        return tuple(outputs[i] for i in order)

    names = ["logits", *(present for _, present, _ in ports)]
    order, shown = range(len(names)), None
    if form.names == "opaque":
        random = np.random.default_rng(1)
        order, names = random.permutation(len(names)), [f"y{i}" for i in order]
        inputs = {name: inputs[name] for name in random.permutation(list(inputs))}
        shown = [f"x{i}" for i in range(len(inputs))]
    _write(_Function(model, run), inputs, {name: {} for name in names}, path, shown=shown)
    return model


def _ports(model):
    """The name of each past and its present, and the layers and kinds that they hold."""
    form, groups = model.form, {}
    for layer, kind in model.shapes():
        stacks = form.stacked and kind not in ("key", "value")
        groups.setdefault(("all" if stacks else layer, kind), []).append((layer, kind))
    ports = []
    for (layer, kind), keys in groups.items():
        patterns = _NAMES.get(form.names, _NAMES["optimum"])
        if kind in ("key", "value"):
            patterns = "past_key_values.{layer}.{kind}", "present.{layer}.{kind}"
        other = len(form.layers) - 1 - keys[0][0]
        ports.append((*(p.format(layer=layer, kind=kind, other=other) for p in patterns), keys))
    return ports


def _dtype(form, key):
    return torch.float32 if key[1] in ("key", "value") else form.state_dtype


def _example(model, keys, past):
    form, kind = model.form, keys[0][1]
    shape, axes = [2, *model.shapes()[keys[0]]], {0: "batch"}
    if kind in ("key", "value") and not form.static:
        shape[2], axes[2] = past, "past_length"
    if kind == "conv" and form.open_taps:
        axes[2] = "taps"
    if len(keys) > 1:
        shape, axes = [len(keys), *shape], {axis + 1: name for axis, name in axes.items()}
    return torch.zeros(shape, dtype=_dtype(form, keys[0])), axes


def _write(module, inputs, outputs, path, *, opset=18, shown=None):
    axes = {name: each for name, (_, each) in inputs.items()}
    if shown:
        pairs = zip(shown, axes.values(), strict=True)
        axes = {name: {axis: f"{name}_{axis}" for axis in each} for name, each in pairs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(value for value, _ in inputs.values()),
            path,
            input_names=list(axes),
            output_names=list(outputs),
            dynamic_axes=axes | outputs,
            opset_version=opset,
            dynamo=False,
        )
