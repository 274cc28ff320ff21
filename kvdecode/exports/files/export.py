"""A foreign export, once its files are found and checked."""

from dataclasses import dataclass
from pathlib import Path

CONVERTIBLE = ("fp32", "fp16", "bf16")
"""The precisions from which rewriting can make any other."""


@dataclass(frozen=True)
class Export:
    graph: Path
    start_graph: Path | None
    """For a two-file decoder, the one without a past."""
    text_folders: tuple[Path, ...]
    """Where its configs and tokenizer may be, the nearest first."""
    model: str
    """Its hub id or its path, by which the user knows its entries in the cache."""
    branch: str = ""
    """On the hub, its revision and its file."""
    embedding: Path | None = None
    """If the decoder takes embeddings, the graph that makes them from ids."""

    @property
    def graphs(self) -> list[Path]:
        return [self.graph, self.start_graph] if self.start_graph else [self.graph]

    @property
    def files(self) -> list[Path]:
        """Every ONNX file."""
        return [*self.graphs, self.embedding] if self.embedding else self.graphs
