"""`kvdecode eval`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from kvdecode.cli.options import Model, ModelOptions
from kvdecode.errors import RequestError


def evaluate(
    model: Model,
    harness: Annotated[
        list[str] | None,
        Argument(metavar="...", help="The options of `lm-eval run`, such as --tasks and --limit."),
    ] = None,
    *,
    think_end_token: Annotated[
        str | None, Option(help="Score only what follows this text or token id, such as </think>.")
    ] = None,
    loading: ModelOptions,
) -> None:
    """Score a model with lm-evaluation-harness."""
    if model.startswith("-") or not harness:
        raise RequestError("Give the model first, and then tasks: kvdecode eval MODEL --tasks piqa")

    from kvdecode.integrations.lm_eval.command import run

    usual = asdict(ModelOptions())
    chosen = {name: value for name, value in asdict(loading).items() if value != usual[name]}
    if think_end_token is not None:
        chosen["think_end_token"] = think_end_token
    run({"pretrained": model, **chosen}, harness)
