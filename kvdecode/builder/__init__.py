"""From a checkpoint to a folder that users keep, or to a cached graph that is ready to run.

Every start imports this module, so it imports the rest only when there is something to build.
"""

from pathlib import Path

from kvdecode import manifest
from kvdecode.builder.record import PRECISIONS, RECORD_FILE, Record
from kvdecode.errors import RequestError
from kvdecode.hub import Source, cached

__all__ = ["build", "prepare"]


def prepare(source: Source, precision: str) -> Path:
    """The cache entry with the model's manifest, CPU graphs, packed weights and text files."""
    _check(precision)
    key = {"source": source.key(), "precision": precision, "version": manifest.VERSION}
    if source.folder is not None and (source.folder / RECORD_FILE).exists():
        record = Record.read(source.folder)
        record.check_precision(precision, source.name)
        key |= {"precision": record.precision, "fingerprint": record.fingerprint}

    def make(entry: Path) -> None:
        from kvdecode.builder import cpu_graph, sources

        weights, folder = sources.open_weights(source, precision)
        cpu_graph.write(weights, entry)
        sources.copy_text_files(folder, entry)

    return cached(key, make)


def build(source: Source, output: Path, precision: str) -> None:
    """Write a self-contained, device-neutral folder, which can be a source in its turn."""
    from kvdecode.builder import built, sources

    _check(precision)
    with built.replacing(output) as staging:
        weights, folder = sources.open_weights(source, precision)
        sources.copy_text_files(folder, staging)
        built.write(weights, staging)


def _check(precision: str) -> None:
    if precision not in ("auto", *PRECISIONS):
        raise RequestError(
            f"precision is {precision!r}. Use one of: auto, {', '.join(PRECISIONS)}."
        )
