"""An adapter as factors that are multiplied beside its base, if they are all that it changes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from kvdecode.errors import ModelError
from kvdecode.files import ADAPTER_CONFIG, BASE_CURE, Source, cached
from kvdecode.models.modules import Linear, LookupTable
from kvdecode.models.spec import EMBEDDING, HEAD, Spec
from kvdecode.weights import readers
from kvdecode.weights.adapters.adapter import Adapter
from kvdecode.weights.adapters.reader import read_adapter
from kvdecode.weights.adapters.settings import LoraSettings
from kvdecode.weights.interface import Weights
from kvdecode.weights.low_rank import LowRank, Unmerged
from kvdecode.weights.rows import Array, slabs
from kvdecode.weights.stored_tensors import Stored

_GAINS_FILE = "gains.safetensors"


def read_unmerged(source: Source, base: Source) -> Unmerged:
    if source.graph is not None:
        raise ModelError(
            f"{source.name} is a GGUF or ONNX file. Give the adapter's folder, as peft saved it."
        )
    architecture = readers.read_description(base)[2]
    try:
        adapter = read_adapter(source, architecture)
    except ModelError as error:
        cure = "Give it to the model that it was trained on."
        raise ModelError(str(error).replace(BASE_CURE, cure)) from None
    if obstacle := _obstacle(adapter, source, architecture.spec, base):
        raise ModelError(
            f"The adapter {source.name} {obstacle}, which cannot be done per request. "
            f"Run it alone, as LLM({source.name!r})."
        )
    modules, digest = {}, adapter.fingerprint()
    for name, update in adapter.updates.items():
        is_lookup = isinstance(adapter.spec.modules[f"{name}.weight"], LookupTable)
        modules[name] = (
            LowRank(update.b.T, update.a.T) if is_lookup else LowRank(update.a, update.b)
        )
    magnitudes = {n: u.magnitudes for n, u in adapter.updates.items() if u.magnitudes is not None}

    def make(entry: Path) -> None:
        weights, _ = readers.open_weights(base, "auto", rotates=False)
        gains = {
            name: own / _norms(weights, name, modules[name]) for name, own in magnitudes.items()
        }
        save_file(gains, entry / _GAINS_FILE)

    if magnitudes:  # They take a pass over the base.
        entry = cached(base.origin(), {"gains of": digest}, make, "DoRA gains")
        for name, gains in load_file(entry / _GAINS_FILE).items():
            modules[name] = replace(
                modules[name], up=gains[:, None] * modules[name].up, gains=gains
            )
    return Unmerged(digest, modules)


def unmerged_if_possible(source: Source, base: Source) -> Unmerged | None:
    """None leaves it to merging, which also says what is wrong with an adapter.

    Over a quantised base, a saved embedding that was trained can pass for one that was not.
    """
    with suppress(ModelError):
        if not read_adapter(source, readers.read_description(base)[2]).replaced:
            return read_unmerged(source, base)
    return None


def _obstacle(adapter: Adapter, source: Source, spec: Spec, base: Source) -> str | None:
    if adapter.spec.vocab_size != spec.vocab_size:
        return f"changes the vocabulary from {spec.vocab_size} to {adapter.spec.vocab_size} tokens"
    if adapter.tokens:
        return "trains the embeddings of some tokens"
    for name, update in adapter.updates.items():
        module = spec.modules[f"{name}.weight"]
        if isinstance(module, Linear) and module.experts > 1:
            return f"changes the experts, as in {name}"
        if update.bias is not None:
            return "adds biases (lora_bias)"
    settings = LoraSettings.read(source.fetch([ADAPTER_CONFIG]) / ADAPTER_CONFIG)
    for name, stored in adapter.replaced.items():
        may_be_copy = name in (EMBEDDING, HEAD) and not settings.modules_to_save
        if not (may_be_copy and _is_unchanged(stored, name, adapter, base)):
            return f"replaces {name}"
    return None if adapter.updates else "has no factors"


def _is_unchanged(copy: Stored, name: str, adapter: Adapter, base: Source) -> bool:
    """Beside a LoRA on the embedding or the head, peft saves both. Rounding may differ.

    Quantising moves a row further than training does. So over a quantised base, only such a LoRA,
    which freezes what is under it, shows that the copy was not trained.
    """
    weights, _ = readers.open_weights(base, "auto", rotates=False)
    held = name if name in weights.shapes else EMBEDDING
    format, ends = weights.format(held), (EMBEDDING, HEAD) if adapter.spec.tied else (name,)
    is_frozen = any(adapter.spec.modules[end].name in adapter.updates for end in ends)
    if not (format.is_float or is_frozen):
        return False
    tolerance = 0.005 if format.is_float else min(0.5, 2.0 ** (3 - format.bits))
    for span in slabs(*weights.shapes[held]):
        theirs, ours = copy.read(*span).astype(np.float32), weights.rows(held, *span).floats()
        change, length = (np.linalg.norm(x, axis=1) for x in (theirs - ours, ours))
        if not (change <= tolerance * length + 1e-3 * length.max()).all():
            return False
    return True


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
