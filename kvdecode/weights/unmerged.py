"""From an adapter's folder to factors that are multiplied beside its base."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from kvdecode.errors import ModelError
from kvdecode.files import Source, cached
from kvdecode.models.modules import LookupTable
from kvdecode.models.spec import EMBEDDING
from kvdecode.weights import readers
from kvdecode.weights.interface import Weights
from kvdecode.weights.low_rank import LowRank, Unmerged
from kvdecode.weights.rows import Array, slabs

_GAINS_FILE = "gains.safetensors"


def read_unmerged(adapter: Source, base: Source) -> Unmerged:
    modules, magnitudes = _factors(adapter, base)
    digest = _digest(modules, magnitudes)

    def make(entry: Path) -> None:
        weights, _ = readers.open_weights(base, "auto", rotates=False)
        gains = {name: own / _norms(weights, name, modules[name]) for name, own in magnitudes.items()}
        save_file(gains, entry / _GAINS_FILE)

    if magnitudes:  # They take a pass over the base.
        entry = cached(base.origin(), {"gains of": digest}, make, "DoRA gains")
        for name, gains in load_file(entry / _GAINS_FILE).items():
            modules[name] = replace(modules[name], up=gains[:, None] * modules[name].up, gains=gains)
    return Unmerged(digest, modules)


def _digest(modules: Mapping[str, LowRank], magnitudes: Mapping[str, Array]) -> str:
    """Saved contexts hold it, so it must stay as it is."""
    digest = hashlib.sha256()
    for name, own in sorted(modules.items()):
        for array in (own.down, own.up, magnitudes.get(name, np.empty(0))):
            digest.update(f"{name} {[*array.shape]}\n".encode() + array.astype("<f4").tobytes())
    return digest.hexdigest()


def _norms(weights: Weights, module: str, own: LowRank) -> Array:
    """The length that each output's weights would have if the factors were merged."""
    name = f"{module}.weight"
    is_lookup = isinstance(weights.spec.modules[name], LookupTable)
    left, right = (own.down.T, own.up.T) if is_lookup else (own.up, own.down)
    held, squares = name if name in weights.shapes else EMBEDDING, []
    for start, stop in slabs(*weights.shapes[held]):
        merged = weights.rows(held, start, stop).floats() + left[start:stop] @ right
        squares.append(np.square(merged).sum(axis=0 if is_lookup else 1, dtype=float))
    total = np.sum(squares, axis=0) if is_lookup else np.concatenate(squares)
    lengths: Array = np.sqrt(np.where(total > 0, total, 1)).astype(np.float32)
    return lengths


def _factors(adapter, base):
    import json, re
    if "adapter_config.json" not in adapter.files(): raise ModelError("no adapter_config.json")
    arch = readers.read_description(base)[2]
    c = json.loads((adapter.folder/"adapter_config.json").read_text())
    t = {k.removeprefix("base_model.model."): v for k, v in load_file(adapter.folder/"adapter_model.safetensors").items()}
    if "lm_head.weight" in t: raise ModelError("replaces head LLM(")
    out, mags = {}, {}
    for name, m in arch.spec.modules.items():
        at = arch.locations[name]
        if name != m.weight: continue
        for s in at.names:
            s = s.removesuffix(".weight")
            a = t.get(s+".lora_A.weight", t.get(s+".lora_embedding_A"))
            if a is None: continue
            b = t.get(s+".lora_B.weight", t.get(s+".lora_embedding_B"))
            rows = slice(None) if isinstance(m, LookupTable) else at.rows(0, m.shape[0])
            out[m.name] = LowRank(a, b[rows]*np.float32(c["lora_alpha"]/(len(a)**.5 if c.get("use_rslora") else len(a))))
            if (g := t.get(s+".lora_magnitude_vector")) is not None: mags[m.name] = g[rows]
    return out, mags
