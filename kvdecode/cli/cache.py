"""`kvdecode cache`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer, echo

from kvdecode.cli.printing import AsJson, show_json, size
from kvdecode.errors import ModelError

if TYPE_CHECKING:
    from kvdecode.files.cache import Entry

cache = Typer(help="List or clear the cache of built models.", no_args_is_help=True)


@cache.command("list")
def _list(as_json: AsJson = False) -> None:
    """Show each entry's size, kind and model."""
    from kvdecode.files.cache import entries
    from kvdecode.files.notes import location

    found = entries()
    if as_json:
        rows = [vars(entry) | {"folder": str(entry.folder)} for entry in found]
        show_json({"folder": str(location()), "entries": rows})
        return
    width = max((len(entry.kind) for entry in found), default=0)
    for entry in found:
        name = entry.model + f" on {entry.base}" * (entry.base not in ("", entry.model))
        name = name if name.isprintable() else ascii(name)
        echo(f"{size(entry.bytes):>10}  {entry.kind:{width}}  {name or entry.folder.name}")
    echo(f"{_total(found)} in {location()}", err=True)


@cache.command("clear")
def _clear(
    model: Annotated[
        str | None, Argument(help="Only the entries of this hub id, or of this path and below.")
    ] = None,
) -> None:
    """Remove entries. They are built again when needed, and downloads are kept."""
    from kvdecode.files.cache import entries, forget, remove

    chosen = [entry for entry in entries() if model is None or _is_of(entry, model)]
    if model is not None and not chosen:
        raise ModelError(f"The cache has nothing of {model!r}. See `kvdecode cache list`.")
    forget(model)
    removed, refusals = [], []
    for entry in chosen:
        try:
            remove(entry.folder)
            removed.append(entry)
        except OSError as error:
            refusals.append(f"{entry.folder} cannot be removed: {error.strerror}.")
    echo(f"Removed {_total(removed)}", err=True)
    if refusals:
        raise ModelError("\n".join(refusals))


def _is_of(entry: "Entry", model: str) -> bool:
    if not model:
        return False  # an unset shell variable, which as a path would mean the working folder
    names = entry.model, entry.base
    return model in names or any(Path(n).is_relative_to(Path(model).resolve()) for n in names)


def _total(entries: "list[Entry]") -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun}, {size(sum(entry.bytes for entry in entries))}"
