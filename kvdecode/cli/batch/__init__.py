"""`kvdecode batch`: `rows` reads the input, `window` runs it, and `output` keeps the results."""

from kvdecode.cli.batch.command import batch

__all__ = ["batch"]
