"""`kvdecode build`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from kvdecode.cli.options import Model, Precision, Revision


def build(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", help="A new or empty folder, or an earlier build.")
    ],
    precision: Precision = "auto",
    revision: Revision = None,
) -> None:
    """Write a self-contained, device-neutral model folder."""
    from kvdecode import builder, hub

    builder.build(hub.locate(model, revision), output, precision)
    echo(f"Built {output}", err=True)
