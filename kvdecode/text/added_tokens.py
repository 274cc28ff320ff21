"""The added tokens that only the files beside the vocabulary have, each with its own id.

How the vocabulary splits a text stays as it is: those files can add a token or call one special,
but cannot move one, or change the spaces that it takes.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.text.tokenizer_config import named_tokens, read_optional, token_text
from kvdecode.text.tokenizer_json import ADDED_TOKEN_FLAGS, TokenizerJson

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
"""The order in which transformers numbers the named tokens that no file gives an id."""


def with_added_tokens(
    backend: TokenizerJson, folder: Path, settings: dict[str, Any], model_size: int | None
) -> tuple[TokenizerJson, list[str]]:
    """The tokenizer, and a note on each token left out. Most add none, and are not loaded twice.

    An id of `model_size` or more in `added_tokens.json` is a leftover, which no model has read.
    """
    specials = _special_tokens(backend, settings)
    ids: dict[str, int] = {}
    texts: dict[int, str] = {}
    flags, conflicts = dict(backend.added), []
    for path, listed_id, text, own in _listed_tokens(folder, settings, specials, model_size):
        known_id = ids.get(text, backend.token_to_id(text))
        known_text = texts.get(listed_id, backend.id_to_token(listed_id))
        if known_id == listed_id or (known_id is None and known_text is None):
            ids[text], texts[listed_id] = listed_id, text
            flags.setdefault(text, own)
            if own["special"]:
                specials.setdefault(text, own)
        else:
            other = f"that is {known_text!r}" if known_id is None else f"it has {known_id}"
            conflicts.append(f"{path} gives {text!r} the id {listed_id}, but {other}")
    for text, own in specials.items():
        flags[text] = flags.get(text, own) | {"special": True}
    if flags == backend.added:
        return backend, conflicts

    next_id = max(backend.vocab_size, max(texts, default=-1) + 1)
    for text in flags:
        if (token_id := ids.get(text, backend.token_to_id(text))) is None:
            token_id, next_id = next_id, next_id + 1
        ids[text] = token_id
    return _rebuilt(backend, ids, flags, folder), conflicts


def _rebuilt(
    backend: TokenizerJson, ids: dict[str, int], flags: dict[str, dict[str, bool]], folder: Path
) -> TokenizerJson:
    definition = backend.definition()
    order = sorted(ids, key=ids.__getitem__)
    definition["added_tokens"] = [{"id": ids[t], "content": t, **flags[t]} for t in order]
    # The library numbers added tokens one after another, unless the model has them too.
    vocab = definition["model"]["vocab"]
    if isinstance(vocab, dict) and ids[order[-1]] >= len(vocab | ids):
        vocab |= ids
    rebuilt = TokenizerJson(json.dumps(definition))
    for text in order:
        if rebuilt.token_to_id(text) != ids[text]:
            raise ModelError(
                f"The added token {text!r} in {folder} has the id {ids[text]}, which leaves a gap "
                "that this kind of tokenizer cannot have. List the tokens before it too."
            )
    return rebuilt


def _special_tokens(backend: TokenizerJson, settings: dict[str, Any]) -> dict[str, dict[str, bool]]:
    """Those that the settings name, with the flags that they take if they are new."""
    named = named_tokens(settings)
    # Trainers often pad with an ordinary token, such as "!". In a text it is still that.
    pad = named.get("pad_token")
    if pad and pad not in backend.added and backend.token_to_id(pad) in backend.encode(pad, False):
        del named["pad_token"]
    keys = dict.fromkeys([*(f"{role}_token" for role in _ROLES), *named])
    mentioned = [settings.get(key, named[key]) for key in keys if key in named]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            mentioned += settings[key]
    return {text: _flags(token, True) for token in mentioned if (text := token_text(token))}


def _listed_tokens(
    folder: Path,
    settings: dict[str, Any],
    specials: dict[str, dict[str, bool]],
    model_size: int | None,
) -> Iterator[tuple[Path, int, str, dict[str, bool]]]:
    """The file, id, text and flags of each."""
    path = folder / "tokenizer_config.json"
    if not isinstance(decoder := settings.get("added_tokens_decoder") or {}, dict):
        raise _malformed(path, decoder)
    for key, token in decoder.items():
        token_id = int(key) if key.isdecimal() and len(key) < 10 else None
        if token_id is None or not (isinstance(token, dict) and (text := token_text(token))):
            raise _malformed(path, {key: token})
        yield path, token_id, text, _flags(token, bool(token.get("special")))

    path = folder / "added_tokens.json"
    for text, token_id in read_optional(path).items():
        if not (text and type(token_id) is int and 0 <= token_id < 10**9):
            raise _malformed(path, {text: token_id})
        if model_size is None or token_id < model_size:
            yield path, token_id, text, specials.get(text) or _flags(text, False)


def _flags(token: object, special: bool) -> dict[str, bool]:
    given = {"normalized": not special} | (token if isinstance(token, dict) else {})
    return {flag: bool(given.get(flag)) for flag in ADDED_TOKEN_FLAGS} | {"special": special}


def _malformed(path: Path, entry: object) -> ModelError:
    return ModelError(
        f"{path} lists {entry!r:.80}, which is not an added token with its id. "
        "Correct it, or download the model again."
    )
