"""Loading a model without an engine, for the commands that describe it."""

from dataclasses import asdict, fields

from kvdecode import loading, runtime
from kvdecode.calibration_samples import calibration_for
from kvdecode.check import Trial
from kvdecode.cli.options import ModelOptions


def load_runner(
    model: str, options: ModelOptions, audit: list[Trial] | None = None
) -> loading.Loaded:
    shaping = {field.name for field in fields(runtime.Options)}
    return loading.load(
        model,
        runtime.Options(**{k: v for k, v in asdict(options).items() if k in shaping}),
        precision=options.precision,
        calibration=calibration_for(
            model,
            options.calibration,
            options.threads,
            options.revision,
            options.tokenizer,
            options.base,
            options.variant,
        ),
        rewrite=options.rewrite,
        revision=options.revision,
        variant=options.variant,
        tokenizer=options.tokenizer,
        base=options.base,
        audit=audit,
    )
