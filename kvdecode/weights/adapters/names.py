"""From the names that peft gives an adapter's tensors to places in the base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvdecode.errors import ModelError
from kvdecode.models.families.family import Location
from kvdecode.weights.tensor_files import Tensor
from kvdecode.weights.trainer_names import unwrapped

_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal)\w*\.")
_FACTOR = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_(embedding_)?(?P<part>A|B|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(\.default)?")
_FROZEN = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


@dataclass
class Sorted:
    """An adapter's tensors, under the names that their modules have in transformers."""

    factors: dict[tuple[str, int], dict[str, Tensor]] = field(default_factory=dict)
    """By module, and by how many other LoRAs on that module are wrapped around this one."""
    tokens: dict[str, Tensor] = field(default_factory=dict)
    whole: dict[str, Tensor] = field(default_factory=dict)
    """Values for the base's tensors."""
    frozen: dict[str, Tensor] = field(default_factory=dict)
    """The same, for those that lie under a LoRA, under trained tokens or beside a trained copy."""


def sort_tensors(tensors: Mapping[str, Tensor]) -> Sorted:
    """Those of a vision or audio tower are left out, as the tower is."""
    found = Sorted()
    for stored, tensor in sorted(tensors.items()):
        name = unwrapped(stored).removeprefix("base_model.model.")
        if _TOWER.match(name):
            continue
        if match := _FACTOR.fullmatch(name):
            table = found.factors.setdefault((match["module"], match["nesting"].count(".")), {})
            key = match["part"] + (match["bias"] or "")
        elif match := _TOKENS.fullmatch(name):
            table, key = found.tokens, match[1]
        elif _FROZEN.search(name):
            table, key = found.frozen, _FROZEN.sub("", name)
        else:  # peft can save a trained copy twice, with and without its wrapper's name.
            found.whole[_COPY.sub("", name)] = tensor
            continue
        if table.setdefault(key, tensor) is not tensor:
            raise ModelError(f"{tensor} repeats {table[key].name}. Save one adapter by itself.")
    return found


class Target(NamedTuple):
    """A canonical tensor, as part of one that transformers holds."""

    name: str
    at: Location
    expert: int | None
    """Set where each expert has a tensor of its own."""


class Targets:
    """A text model may be trained inside a multimodal one and run alone, or the reverse."""

    def __init__(self, locations: Mapping[str, Location]) -> None:
        self._places: dict[str, dict[str, Location]] = {}
        for name, usual in locations.items():
            for at in filter(None, (usual, usual.other)):
                for stored in at.names:
                    self._places.setdefault(_text_only(stored), {})[name] = at

    def within(self, stored: str) -> list[Target]:
        expert = int(match[0]) if (match := _EXPERT.search(stored)) else None
        places = self._places.get(_EXPERT.sub("*", _text_only(stored)), {})
        return [
            Target(name, at, expert) for name, at in places.items() if (expert or 0) < at.experts
        ]


def _text_only(name: str) -> str:
    return name.replace("language_model.", "", 1)
