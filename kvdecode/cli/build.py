"""`kvdecode build`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from kvdecode.cli.options import Base, Calibration, Model, Precision, Revision, Threads, Variant


def build(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", help="A new or empty folder, or an earlier build.")
    ],
    precision: Precision = "auto",
    calibration: Calibration = None,
    threads: Threads = None,
    revision: Revision = None,
    variant: Variant = None,
    base: Base = None,
) -> None:
    """Write a self-contained, device-neutral model folder."""
    from kvdecode.calibration_samples import calibration_for
    from kvdecode.errors import RequestError
    from kvdecode.gguf_files import GgufSource
    from kvdecode.weights import build, find_tuned

    source, unused = find_tuned(model, revision, variant, "weights", base)
    if unused is not None:
        raise RequestError(
            f"{source.name} has no GGUF file of the variant {unused!r}, and an ONNX export needs "
            "no build. Leave --variant out."
        )
    samples = calibration_for(model, calibration, threads, revision, base=base, variant=variant)
    build(source, output, precision, samples)
    if isinstance(source, GgufSource) and "tokenizer.json" not in source.files():
        echo(f"{source.name} has no usable tokenizer. Run the folder with --tokenizer.", err=True)
    echo(f"Built {output}", err=True)
