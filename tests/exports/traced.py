"""Export a transformers model as optimum does: traced by PyTorch, with a flat list of caches."""

import warnings

import torch
import transformers


class _Flat(torch.nn.Module):
    def __init__(self, model, positions, presents):
        super().__init__()
        self.model, self.positions, self.presents = model, positions, presents

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for index in range(len(past) // 2):
            cache.layers.append(layer := transformers.cache_utils.DynamicLayer())
            layer.lazy_initialization(past[2 * index], past[2 * index + 1])
            layer.keys, layer.values = past[2 * index : 2 * index + 2]
        given = {"position_ids": positions} if self.positions else {}
        logits = self.model(ids, attention_mask=mask, past_key_values=cache, **given).logits
        layers = cache.layers * self.presents
        return logits, *(each for layer in layers for each in (layer.keys, layer.values))


def export(
    model,
    folder,
    *,
    opset=18,
    attention="sdpa",
    name="model.onnx",
    starts=False,
    positions=True,
    presents=True,
):
    """Write a graph and config.json to a folder, and return that.

    A graph that `starts` has no past. The flags after it say what else the graph takes and gives.
    """
    flat = _Flat(model, positions, presents).eval()
    model.set_attn_implementation(attention)
    model.config.save_pretrained(folder)
    layers = model(torch.zeros(2, 3, dtype=torch.long)).past_key_values.layers
    past = [each for layer in layers for each in (layer.keys, layer.values)]
    names = [f"{index}.{kind}" for index in range(len(layers)) for kind in ("key", "value")]
    pasts = [f"past_key_values.{each}" for each in names]
    presents = [f"present.{each}" for each in names] * presents
    steps = {"input_ids": "new", "attention_mask": "total", "position_ids": "new"}
    axes = {name: {0: "batch", 1: length} for name, length in (steps | {"logits": "new"}).items()}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    axes |= {name: {0: "batch", 2: "total"} for name in presents}
    ids, mask = torch.ones(2, 4, dtype=torch.long), torch.ones(2, 7, dtype=torch.long)
    positions = torch.arange(3, 7).repeat(2, 1)
    if starts:
        mask, positions, past, pasts = mask[:, 3:], positions - 3, [], []
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            flat,
            (ids, mask, positions, *past),
            folder / name,
            input_names=[*steps, *pasts],
            output_names=["logits", *presents],
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return folder
