"""`kvdecode build`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from kvdecode.cli.options import Calibration, Model, Precision, Revision, Threads


def build(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", help="A new or empty folder, or an earlier build.")
    ],
    precision: Precision = "auto",
    calibration: Calibration = None,
    threads: Threads = None,
    revision: Revision = None,
) -> None:
    """Write a self-contained, device-neutral model folder."""
    from kvdecode.calibration_samples import calibration_for
    from kvdecode.files import locate
    from kvdecode.weights import build

    samples = calibration_for(model, calibration, threads, revision)
    build(locate(model, revision), output, precision, samples)
    echo(f"Built {output}", err=True)
