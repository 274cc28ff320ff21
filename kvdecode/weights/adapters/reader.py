"""Read an adapter, and check it against a base of which only the config is needed."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.files import ADAPTER_CONFIG, BASE_CURE, MERGE_CURE, Source, fetch_adapter
from kvdecode.models import Architecture
from kvdecode.models.modules import Linear, LookupTable, Shape
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.adapters.adapter import Adapter, Update
from kvdecode.weights.adapters.names import Target, Targets, sort_tensors
from kvdecode.weights.adapters.settings import LoraSettings
from kvdecode.weights.fingerprint import fingerprint
from kvdecode.weights.interface import finite
from kvdecode.weights.rows import Array, padded
from kvdecode.weights.stored_tensors import Stored
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor, open_file

_PARAMETERS = ("weight", "gate_up_proj", "down_proj")
"""The matrices that a module can hold, in the order in which peft wraps them."""
_LAYER = re.compile(r"\b\d+\b")


def read_adapter(source: Source, architecture: Architecture) -> Adapter:
    """Every tensor is used or refused, except those of towers."""
    settings = LoraSettings.read(source.fetch([ADAPTER_CONFIG]) / ADAPTER_CONFIG)
    tensors = open_file(fetch_adapter(source))
    reader = _LoraReader(source.name, settings, tensors, architecture)
    updates, (replaced, tokens) = reader.updates(), reader.values()
    if not (updates or replaced or tokens):
        raise ModelError(f"{source.name} has no tensor for the text model. Save the adapter again.")
    identity = partial(fingerprint, settings.lasting(), tensors)
    return Adapter(reader.spec, updates, replaced, tokens, identity)


class _LoraReader:
    def __init__(
        self, name: str, settings: LoraSettings, tensors: Mapping[str, Tensor], base: Architecture
    ) -> None:
        self._name, self._settings, self._base = name, settings, base.spec
        self._found, self._targets = sort_tensors(tensors), Targets(base.locations)
        self.spec = replace(base.spec, vocab_size=self._vocab_size())
        before = base.spec.shapes()
        self._resized = {n: shape for n, shape in self.spec.shapes().items() if shape != before[n]}
        resized = {
            name: replace(base.locations[name], shape=shape, run=shape[0], period=shape[0])
            for name, shape in self._resized.items()
        }
        self._targets = Targets({**base.locations, **resized})

    def updates(self) -> dict[str, Update]:
        found: dict[str, dict[int | None, Update]] = {}
        adapted = set()
        for (module, nesting), parts in self._found.factors.items():
            held = [f"{module}.{n}" for n in _PARAMETERS if self._targets.within(f"{module}.{n}")]
            if not held and "B" in parts and not self._floats(parts["B"]).any():
                continue  # Never run, so never trained, as the keys of a layer that borrows them.
            named = [name for name in held if self._settings.targets_parameter(name)]
            if nesting >= len(named or held):
                raise self._no_place(next(iter(parts.values())))
            stored = (named or held)[-1 - nesting]
            adapted.add(stored)
            for target, update in self._split(stored, stored if named else module, parts):
                found.setdefault(self.spec.modules[target.name].name, {})[target.expert] = update
        self._check_depth(adapted)
        return {module: self._joined(module, each) for module, each in found.items()}

    def values(self) -> tuple[dict[str, Stored], dict[str, dict[int, Array]]]:
        """The tensors that are replaced, and the rows of trained tokens."""
        shared: dict[str, Stored] = {}
        copies: dict[str, Stored] = {}
        for table in (self._found.frozen, self._found.whole):
            for stored, tensor in table.items():
                is_copy = self._settings.copies(stored.rpartition(".")[0])
                kind = copies if is_copy and table is self._found.whole else shared
                kind.update(self._replacements(stored, tensor))
        tokens = dict(self._tokens())
        if self.spec.tied:
            if either := shared.get(EMBEDDING) or shared.get(HEAD):
                shared = {EMBEDDING: either, HEAD: either} | shared
            if self._settings.ensure_weight_tying and EMBEDDING in copies:
                copies[HEAD] = copies[EMBEDDING]
            if EMBEDDING in tokens and HEAD not in copies:
                tokens.setdefault(HEAD, tokens[EMBEDDING])
        replaced = shared | copies
        for name in sorted(self._resized.keys() - replaced.keys()):
            added = range(self._base.vocab_size, self.spec.vocab_size)
            if any(token not in tokens.get(name, ()) for token in added):
                raise ModelError(
                    f"{self._name} grows the vocabulary from {added.start} to {added.stop} tokens, "
                    f"but lacks their rows of {name}. Save it with save_embedding_layers=True."
                )
        return replaced, tokens

    def _vocab_size(self) -> int:
        for stored, tensor in (self._found.frozen | self._found.whole).items():
            names = {target.name for target in self._targets.within(stored)}
            if names & {EMBEDDING, HEAD} and tensor.size and tensor.shape:
                return tensor.shape[0]
        trained = (token for name in self._found.tokens for token in self._settings.tokens_of(name))
        return max(self._base.vocab_size, max(trained, default=0) + 1)

    def _split(
        self, stored: str, known_as: str, parts: Mapping[str, Tensor]
    ) -> Iterator[tuple[Target, Update]]:
        """One LoRA, for each of the matrices that are fused in its target."""
        settings, targets = self._settings, self._targets.within(stored)
        first, at, expert = targets[0]
        module = self.spec.modules[first]
        is_table = isinstance(module, LookupTable)
        if not (is_table or isinstance(module, Linear)):
            raise ModelError(f"{self._name} adapts {stored}, which is not a matrix. {MERGE_CURE}")
        if settings.lora_bias and not module.has_bias:
            raise ModelError(
                f"{self._name} sets lora_bias, but {known_as} has no bias in the base for it to "
                "join. Train without lora_bias on such modules."
            )
        # To peft, a lookup table's inputs are its rows.
        outputs, inputs = at.shape[-2:][:: -1 if at.transposed or is_table else 1]
        rank, experts = settings.rank(known_as), at.experts if expert is None else 1
        shapes: dict[str, Shape] = {"A": (experts * rank, inputs), "B": (outputs, rank * experts)}
        shapes |= {"magnitude_vector": (outputs,)} if settings.use_dora else {}
        shapes |= {"B.bias": (outputs,)} if settings.lora_bias else {}
        if odd := sorted(shapes.keys() ^ parts.keys()):
            raise ModelError(
                f"{self._name} {'has a' if odd[0] in parts else 'has no'} lora_{odd[0]} for "
                f"{known_as}, which does not fit its {ADAPTER_CONFIG}. Save the adapter again."
            )
        values = {part: self._floats(parts[part], shape) for part, shape in shapes.items()}
        a, b, scale = values["A"], values["B"], np.float32(settings.scale(known_as))
        magnitudes, bias = values.get("magnitude_vector"), values.get("B.bias")
        if is_table:
            yield targets[0], Update(b.T, a.T * scale, magnitudes)
            return
        a = a.reshape(experts, rank, inputs) if experts > 1 else a
        b = b.reshape(outputs, rank, experts).transpose(2, 0, 1) * scale
        for target in targets:
            rows = target.at.rows(0, self.spec.modules[target.name].shape[0] // at.experts)
            own = Update(
                a,
                b[:, rows].reshape(-1, rank),
                None if magnitudes is None else magnitudes[rows],
                None if bias is None else bias[rows] * scale,
            )
            yield target, own

    def _joined(self, module: str, each: Mapping[int | None, Update]) -> Update:
        """Experts that have a LoRA each may differ in rank, and some may have none."""
        if None in each:
            return each[None]
        linear = self.spec.modules[f"{module}.weight"]
        assert isinstance(linear, Linear)
        some, rank = next(iter(each.values())), max(len(own.a) for own in each.values())
        if some.magnitudes is not None and len(each) < linear.experts:
            raise ModelError(f"{self._name} has DoRA on only some of {module}. {MERGE_CURE}")
        absent = Update(np.zeros_like(some.a), np.zeros_like(some.b))
        every = [each.get(expert, absent) for expert in range(linear.experts)]
        magnitudes = [own.magnitudes for own in every if own.magnitudes is not None]
        return Update(
            np.stack([padded(own.a, rank) for own in every]),
            np.concatenate([padded(own.b, 1, rank) for own in every]),
            np.concatenate(magnitudes) if magnitudes else None,
        )

    def _check_depth(self, adapted: set[str]) -> None:
        """A shallower model of the same width gives itself away only by what it leaves out."""
        kinds = [type(block.feed_forward) for block in self.spec.blocks]
        seen = {
            (_LAYER.sub("#", stored, count=1), kinds[int(layer[0])])
            for stored in adapted
            if (layer := _LAYER.search(stored))
        }
        for layer_index, kind in enumerate(kinds):
            for pattern in sorted(pattern for pattern, its in seen if its is kind):
                stored = pattern.replace("#", str(layer_index))
                is_wanted = self._targets.within(stored) and self._settings.surely_targets(stored)
                if is_wanted and stored not in adapted:
                    raise self._misfit(f"It has nothing for {stored}, which it targets")

    def _replacements(self, stored: str, tensor: Tensor) -> Iterator[tuple[str, Stored]]:
        targets = self._targets.within(stored)
        if not targets or targets[0].expert is not None:
            raise self._no_place(tensor)
        for name, at, _ in targets:
            self._check(tensor, at.shape)
            pieces = tensor.parts() if at.experts > 1 else [tensor]
            if at.experts == 1 and len(at.shape) == 3:  # A convolution's taps are one vector.
                pieces = [replace(tensor, shape=(math.prod(at.shape),))]
            outputs = self.spec.modules[name].shapes()[name][0] // at.experts
            yield name, Stored(at, pieces, outputs)

    def _tokens(self) -> Iterator[tuple[str, dict[int, Array]]]:
        if self._settings.trainable_token_indices and not self._found.tokens:
            raise ModelError(
                f"{self._name} sets trainable_token_indices, but lacks their rows. Save it again."
            )
        for module, tensor in self._found.tokens.items():
            match self._targets.within(f"{module}.weight"):
                case [(name, at, None)] if len(at.shape) == 2 and not at.transposed:
                    tokens = self._settings.tokens_of(module)
                    rows = self._floats(tensor, (len(tokens), at.shape[1]))
                    if max(tokens, default=0) >= at.shape[0]:
                        raise self._misfit(f"{module} has no row {max(tokens)}")
                    yield name, dict(zip(tokens, rows, strict=True))
                case _:
                    raise self._no_place(tensor)

    def _floats(self, tensor: Tensor, shape: Shape | None = None) -> Array:
        self._check(tensor, shape or tensor.shape)
        if not (tensor.size and tensor.shape):
            raise ModelError(f"{tensor} is empty. Save the adapter again.")
        return finite(tensor.read(0, tensor.shape[0]), tensor).astype(np.float32)

    def _check(self, tensor: Tensor, shape: Shape) -> None:
        if tensor.shape != shape:
            raise self._misfit(
                f"{tensor.name} has shape {list(tensor.shape)}, but the base and {ADAPTER_CONFIG} "
                f"imply {list(shape)}"
            )
        tensor.check(shape, *FLOAT_CODES)

    def _no_place(self, tensor: Tensor) -> ModelError:
        return self._misfit(f"The base has no place for {tensor.name}")

    def _misfit(self, why: str) -> ModelError:
        return ModelError(f"The adapter {self._name} does not fit its base. {why}. {BASE_CURE}")
