"""Undo what trainers' wrappers do to the names of a checkpoint's tensors."""

import re
from collections.abc import Collection, Mapping

from kvdecode.errors import ModelError
from kvdecode.models.families.family import Location
from kvdecode.models.spec import EMBEDDING, HEAD

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|module|_(forward|fpw)_module|_[a-z]+_wrapped_module)\.")
"""torch.compile, DDP, FSDP and activation checkpointing can wrap a model or any part of it."""


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def usual_names(
    stored: Collection[str], locations: Mapping[str, Location], where: str
) -> dict[str, str]:
    """For each name that `save_pretrained` would have written, the one that is stored."""
    names = _unique([(unwrapped(name), name) for name in stored], where)
    anchor = next(at.names for name, at in locations.items() if name not in (EMBEDDING, HEAD))
    if not names.keys().isdisjoint(anchor):
        return names

    # The model is inside another, or it was saved without its head and so without `model.`.
    base, _, inner = anchor[0].partition(".")
    found = sorted(name.removesuffix(inner) for name in names if f".{name}".endswith(f".{inner}"))
    if len(found) > 1:
        raise _several(where, f"{found[0]}*", f"{found[1]}*")
    if not found:
        return names
    outer = found[0].removesuffix(f"{base}.")
    heads = locations[HEAD].names
    usual = {f"{base}.{name.removeprefix(found[0])}": names[name] for name in names}
    return usual | {h: names[p + h] for h in heads for p in ("", outer) if p + h in names}


def _unique(pairs: list[tuple[str, str]], where: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for usual, stored in pairs:
        if names.setdefault(usual, stored) != stored:
            raise _several(where, names[usual], stored)
    return names


def _several(where: str, one: str, other: str) -> ModelError:
    return ModelError(
        f"{where} holds more than one model: it has both {one} and {other}. "
        "Save the one to run by itself, with save_pretrained."
    )
