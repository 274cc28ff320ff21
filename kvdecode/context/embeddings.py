"""Rows of hidden states as a context's tokens, and back."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvdecode.errors import RequestError
from kvdecode.runtime import Embedding


def as_embeddings(array: ArrayLike, hidden_size: int | None) -> list[int]:
    if hidden_size is None:
        raise RequestError(
            "This model takes tokens, not hidden states. Use append. If its embedding is a file of "
            "its own, an empty context takes hidden states, but one context cannot hold both."
        )
    try:
        rows = np.array(array, np.float32, ndmin=2)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The embeddings are not an array of numbers: {error}.") from None
    if rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.shape[1:] != (hidden_size,):
        raise RequestError(f"The embeddings have shape {rows.shape}, not (rows, {hidden_size}).")
    if not np.isfinite(rows).all():
        raise RequestError("The embeddings hold a NaN or an infinity.")
    return list(map(Embedding, rows))


def stacked(tokens: list[int]) -> NDArray[np.float32] | None:
    rows = [token.row for token in tokens if isinstance(token, Embedding)]
    return np.stack(rows) if rows else None
