"""The command's arguments, and the order of its work."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, echo

from kvdecode.cli import lines
from kvdecode.cli.batch.identity import JobIdentity
from kvdecode.cli.batch.rows import Defaults, RowFormat, read_rows
from kvdecode.cli.batch.window import complete
from kvdecode.cli.options import UNNAMED, ModelOptions, SamplingOptions, named_adapters
from kvdecode.errors import RequestError
from kvdecode.progress import progress


def batch(
    names: Annotated[
        list[str],
        Argument(metavar="[MODEL] IN OUT", help="A model, the prompts (- is stdin), the results."),
    ],
    *,
    model: Annotated[str | None, Option(help="The model, in place of MODEL.")] = None,
    format: Annotated[
        RowFormat, Option(help="Of IN: JSON Lines, or a prompt a line.")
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
    """Complete a file of prompts into JSON Lines. Run it again to resume, or to retry."""
    from kvdecode.cli.batch.output import Output  # The other commands need no sqlite3 or lock.

    names = names if model is None else [model, *names]
    if len(names) != 3:
        raise BadParameter("Give MODEL IN OUT, or IN OUT with --model MODEL.")
    if system is not None and not chat:
        raise RequestError("--system is a chat message. Add --chat, or put it in the prompts.")
    model, source, target = names
    adapters = named_adapters(adapter or [], needs_names=False)
    defaults = Defaults(sampling.params(UNNAMED if UNNAMED in adapters else None), chat, system)

    with ExitStack() as stack:
        descriptor = _open(source, stack)
        total = _count(descriptor, source)
        rows = read_rows(lines.read_lines(descriptor, source), source, format)
        output = stack.enter_context(Output(target, os.fstat(descriptor)))
        llm = stack.enter_context(loading.load(model, adapters))
        rows = output.resume(rows, JobIdentity(llm, defaults))
        if kept := output.rows:
            echo(f"Resuming: {target} already has {kept} finished rows.", err=True)
        with progress("Generating", None if total is None else total - kept) as advance:
            for row, result in complete(llm, rows, defaults):
                output.write(row, result)
                advance(1)

    echo(f"{target} has {output.rows} rows: {output.rows - kept} new.", err=True)
    if output.failures:
        raise RequestError(
            f"{output.failures} of {output.rows} rows failed. Mend them and run the command again, "
            f"which retries only those. {output.first_failure}"
        )


def _open(source: str, stack: ExitStack) -> int:
    if source == "-":
        return lines.stdin()
    try:
        return stack.enter_context(Path(source).open("rb")).fileno()
    except OSError as error:
        raise RequestError(f"The input {source} cannot be read: {error.strerror}.") from None


def _count(descriptor: int, source: str) -> int | None:
    """How many rows the progress bar has to go. A pipe cannot be read twice."""
    if not os.isatty(2) or not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return None
    start = os.lseek(descriptor, 0, os.SEEK_CUR)
    total = sum(1 for _ in lines.read_lines(descriptor, source))
    os.lseek(descriptor, start, os.SEEK_SET)
    return total
