"""The command's arguments."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from kvdecode.cli.batch.rows import Defaults, RowFormat
from kvdecode.cli.options import UNNAMED, ModelOptions, SamplingOptions, named_adapters
from kvdecode.errors import RequestError


def batch(
    names: Annotated[
        list[str],
        Argument(metavar="[MODEL] IN OUT", help="A model, the prompts (- is stdin), the results."),
    ],
    *,
    model: Annotated[str | None, Option(help="The model, in place of MODEL.")] = None,
    prompt: Annotated[
        str | None,
        Option(metavar="TEMPLATE", help='Make each prompt from columns: "Label: {review}".'),
    ] = None,
    format: Annotated[
        RowFormat, Option(help="Of IN, if its suffix does not say. text is a prompt a line.")
    ] = RowFormat.AUTO,
    chat: Annotated[bool, Option("--chat", help="Send text prompts as a user's message.")] = False,
    system: Annotated[str | None, Option(help="The system message, with --chat.")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A LoRA adapter for the rows that name it, or that name none. Repeatable.",
        ),
    ] = None,
    sampling: SamplingOptions,
    loading: ModelOptions,
) -> None:
    """Complete a table or a file of prompts. Run it again to resume, or to retry."""
    from kvdecode.cli.batch.job import run  # The other commands need no sqlite3 or lock.

    names = names if model is None else [model, *names]
    if len(names) != 3:
        raise BadParameter("Give MODEL IN OUT, or IN OUT with --model MODEL.")
    if system is not None and not chat:
        raise RequestError("--system is a chat message. Add --chat, or put it in the prompts.")
    model, source, target = names
    adapters = named_adapters(adapter or [], needs_names=False)
    defaults = Defaults(sampling.params(UNNAMED if UNNAMED in adapters else None), chat, system)

    run(model, source, target, format, prompt, defaults, lambda: loading.load(model, adapters))
