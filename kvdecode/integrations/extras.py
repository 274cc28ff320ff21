"""One clear message for an extra that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvdecode.errors import KVDecodeError


class _MissingExtraError(KVDecodeError, ImportError):
    pass


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps the imports from the extra's packages."""
    try:
        yield
    except ImportError as error:
        raise _MissingExtraError(
            f'This needs more packages ({error}). Run: pip install "kvdecode[{extra}]"'
        ) from error
