"""A reply on stdout, as UTF-8 whatever the locale, and its figures on stderr."""

import errno
import sys
from collections.abc import Iterable
from typing import cast

from typer import secho

from kvdecode import platforms
from kvdecode.errors import RequestError
from kvdecode.results import Completion, Delta


def show(deltas: Iterable[Delta], apart: bool = False) -> Completion:
    """Write a request's text to stdout as it comes, then a newline, and its figures to stderr.

    With `apart`, stdout gets only the content, and the reasoning goes to stderr, dimmed.
    """
    if sys.stdout is None:
        raise RequestError("stdout is closed, so the text has nowhere to go. Redirect it.")
    completion, is_reasoning = None, False
    try:
        for delta in deltas:
            if apart and delta.reasoning:
                secho(delta.reasoning, err=True, nl=False, dim=True)
                is_reasoning = True
            if is_reasoning and (delta.content or delta.completion):
                secho("\n", err=True)
                is_reasoning = False
            _write(delta.content if apart else delta.text)
            completion = delta.completion
    finally:
        _write("\n")
    if sys.stderr is not None:
        print(_figures(cast(Completion, completion)), file=sys.stderr)
    return cast(Completion, completion)


def _write(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except OSError as error:
        if error.errno == platforms.CLOSED_PIPE:
            error.errno = errno.EPIPE  # which Typer knows
        raise


def _figures(completion: Completion) -> str:
    parts = [f"tokens: {completion.prompt_tokens} prompt, {len(completion.token_ids)} new"]
    if completion.tokens_per_second is not None:
        parts.insert(0, f"{completion.tokens_per_second:.1f} tokens/s")
    if completion.time_to_first_token is not None:
        parts.append(f"first token: {completion.time_to_first_token * 1000:.0f} ms")
    return " | ".join([*parts, f"finish: {completion.finish_reason}"])
