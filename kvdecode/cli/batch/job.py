"""The order of a run's work. All that can be refused without the model is, before it loads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from typer import echo

from kvdecode.cli.batch.export import TableWriter
from kvdecode.cli.batch.identity import JobIdentity
from kvdecode.cli.batch.journal import Journal
from kvdecode.cli.batch.output import Output
from kvdecode.cli.batch.rows import Defaults, RowFormat, table_format
from kvdecode.cli.batch.seeds import DiskCounter, seeded
from kvdecode.cli.batch.source import InputFile
from kvdecode.cli.batch.window import complete
from kvdecode.engine.calls import explain_silence
from kvdecode.errors import RequestError
from kvdecode.progress import row_progress
from kvdecode.results import Completion

if TYPE_CHECKING:
    from kvdecode.llm import LLM


def run(
    model: str,
    name: str,
    target: str,
    format: RowFormat,
    prompt: str | None,
    defaults: Defaults,
    load: Callable[[], "LLM"],
) -> None:
    written = table_format(target) or RowFormat.JSONL
    if written is RowFormat.PARQUET:
        import_module("kvdecode.cli.batch.parquet")
    with ExitStack() as stack:
        source = InputFile(name, format, prompt, stack, copies=written is not RowFormat.JSONL)
        rows = source.rows
        if source.is_openai:
            if written is not RowFormat.JSONL:
                raise RequestError(f"{name} is an OpenAI Batch file, so OUT must be JSON Lines.")
            from kvdecode.cli.batch import openai_files

            rows = openai_files.checked(rows, stack.enter_context(closing(DiskCounter())))
        kind = Journal if source.table or source.is_openai else Output
        output = stack.enter_context(kind(target, source.stat))
        llm = stack.enter_context(load())
        if (seed := defaults.params.seed) is not None:
            rows = seeded(rows, seed, stack.enter_context(closing(DiskCounter())))
        rows = output.resume(rows, JobIdentity(llm, defaults))
        if kept := output.rows:
            echo(f"Resuming: {output.path} already has {kept} finished rows.", err=True)
        left = None if source.count is None else source.count - kept
        results: Iterator[tuple[Any, ...]] = complete(llm, rows, defaults)
        if source.is_openai:
            requests = openai_files.Requests(llm, model, defaults)
            results = stack.enter_context(closing(requests.complete(rows)))
        if not defaults.chat:
            results = _explaining_silence(results, llm, source.unit)
        with row_progress("Generating", left) as advance:
            for result in results:
                output.write(*result)
                advance(1)
        if isinstance(output, Journal) and source.table:
            has_text = llm.engine.prompts.has_text
            output.publish(
                TableWriter(source, source.table, output, written, has_text=has_text).write
            )
        elif isinstance(output, Journal):
            output.publish(partial(openai_files.write, output))

    echo(
        f"{target} has {output.rows} rows: {output.rows - kept} new. "
        f"{output.rows - output.failures} done, {output.failures} failed, "
        f"{output.cut} cut short by max_tokens or the context.",
        err=True,
    )
    if output.failures:
        raise RequestError(
            f"{output.failures} of {output.rows} rows failed. Mend them and run the command again, "
            f"which retries only those. The first is {source.unit} {output.first_failure}"
        )


def _explaining_silence(
    results: Iterator[tuple[Any, ...]], llm: "LLM", unit: str
) -> Iterator[tuple[Any, ...]]:
    """At the first such row, so that a long job can be stopped early."""
    why = None
    for result in results:
        row, reply, *_ = result
        if why is None and isinstance(reply, Completion):
            why = explain_silence(llm.engine.prompts, row.cells.get("prompt"), reply)
            if why:
                cure = "Add --chat, and name another file for the results."
                echo(f"{unit.title()} {row.line} has an empty reply. {why} {cure}", err=True)
        yield result
