"""The `kvdecode` command. Each command imports what is heavy only when it runs."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from kvdecode.cli.batch.command import batch
from kvdecode.cli.bench.command import bench
from kvdecode.cli.build import build
from kvdecode.cli.cache import cache
from kvdecode.cli.chat import chat
from kvdecode.cli.doctor import doctor
from kvdecode.cli.evaluate import evaluate
from kvdecode.cli.generate import generate
from kvdecode.cli.inspect import inspect
from kvdecode.cli.options import Command, with_groups
from kvdecode.cli.serve import serve
from kvdecode.errors import KVDecodeError

__all__ = ["main"]

# Without rich, help starts sooner, and brackets in an argument are never taken for markup.
_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (generate, chat, batch, serve, build, inspect, doctor, bench):
    _app.command(cls=Command)(with_groups(_command))
_app.add_typer(cache, name="cache")
_app.command("eval", context_settings={"ignore_unknown_options": True})(with_groups(evaluate))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import distributions

        installed = next(iter(distributions(name="kvdecode")), None)
        typer.echo(f"kvdecode {installed.version if installed else '(not installed)'}")
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Fast text generation on ONNX Runtime."""


def main() -> None:
    """Run a command. Typer itself turns Ctrl-C into status 130, and a closed pipe into 1."""
    warnings.formatwarning = lambda message, *_where, **_line: f"Warning: {message}\n"
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows gives a pipe or a file its code page.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        # Typer would expand *, ~ and %NAME% in a prompt on Windows, even between quotes.
        _app(prog_name="kvdecode", windows_expand_args=False)
    except (KVDecodeError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        # Output that a full disk refused would fail again, noisily, in the flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
