"""`kvdecode generate`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option, echo

from kvdecode.cli import lines, print_reply
from kvdecode.cli.options import UNNAMED, Adapter, Model, ModelOptions, SamplingOptions
from kvdecode.errors import RequestError
from kvdecode.files import open_text
from kvdecode.params import CONSTRAINTS


def generate(
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="Text, or - to read it from stdin.")],
    *,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: Annotated[str | None, Option(help="The system message, with --chat.")] = None,
    adapter: Adapter = None,
    sampling: SamplingOptions,
    loading: ModelOptions,
) -> None:
    """Complete a prompt. The text streams to stdout, and figures follow on stderr."""
    from kvdecode.engine.calls import explain_silence

    if system is not None and not chat:
        raise RequestError("--system is a chat message. Add --chat, or put it in the prompt.")
    adapters = {} if adapter is None else {UNNAMED: adapter}
    params = sampling.params(*adapters)
    if prompt == "-":
        with open_text(lines.stdin(), "stdin", RequestError, whole=True) as text:
            prompt = text.read()
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})

    with (
        loading.load(model, adapters) as llm,
        closing(llm.stream(messages if chat else prompt, params)) as deltas,
    ):
        is_held = any(getattr(params, name) is not None for name in CONSTRAINTS)
        completion = print_reply.show(deltas, apart=is_held)
        if not chat and (why := explain_silence(llm.engine.prompts, prompt, completion)):
            echo(f"{why} Add --chat.", err=True)
