"""`kvdecode chat`."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from kvdecode.cli import lines, print_reply
from kvdecode.cli.options import UNNAMED, Adapter, Model, ModelOptions, SamplingOptions
from kvdecode.errors import ContextOverflowError, KVDecodeError, RequestError
from kvdecode.params import Message, SamplingParams
from kvdecode.platforms import END_OF_INPUT
from kvdecode.results import Delta

if TYPE_CHECKING:
    from kvdecode.context import Context
    from kvdecode.llm import LLM

_HELP = f"""\
/reset      Start again
/save PATH  Save the chat
/load PATH  Continue a saved chat
/help       Show this list
/exit       Leave, as {END_OF_INPUT} does
Ctrl-C stops a reply. Type // to start a message with a slash."""


def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    adapter: Adapter = None,
    sampling: SamplingOptions,
    loading: ModelOptions,
) -> None:
    """Talk to a model, a message a line. Type /help for the commands."""
    adapters = {} if adapter is None else {UNNAMED: adapter}
    params = sampling.params(*adapters)
    opening = [] if system is None else [{"role": "system", "content": system}]
    descriptor = lines.stdin()
    with loading.load(model, adapters) as llm:
        # A missing template or a bad option would fail every turn, so it is an error now.
        llm.stream([*opening, {"role": "user", "content": "a"}], params).close()
        session = _Chat(llm, opening, params)
        for line in _typed() if sys.stdin.isatty() else lines.read_lines(descriptor, "stdin"):
            try:
                if (text := line.text()).strip() == "/exit":
                    break
                session.take(text)
            except KVDecodeError as error:
                echo(f"Error: {error}", err=True)
            except KeyboardInterrupt:
                echo("Stopped.", err=True)


def _typed() -> Iterator[lines.Line]:
    with suppress(ImportError):
        importlib.import_module("readline")  # This gives `input` its editing and history.
    echo("Type /help for the commands.", err=True)
    redirected = sys.stdout is None or not sys.stdout.isatty()
    while True:
        try:
            if redirected:
                echo("> ", err=True, nl=False)
            if (text := input("" if redirected else "> ")).strip():
                yield lines.Line(1, text)
        except UnicodeDecodeError:
            echo("Error: That is not text in the terminal's encoding. Type it again.", err=True)
        except KeyboardInterrupt:
            echo(f"\nType /exit or {END_OF_INPUT} to leave.", err=True)
        except EOFError:
            echo(err=True)
            return


class _Chat:
    def __init__(self, llm: "LLM", opening: Iterable[Message], params: SamplingParams) -> None:
        self._llm = llm
        self._opening = opening
        self._params = params
        self._context = llm.context(adapter=params.adapter)

    def take(self, text: str) -> None:
        if not text.startswith("/") or text.startswith("//"):
            self._say(text.removeprefix("/"))
            return
        match text.strip().split(maxsplit=1):
            case ["/help"]:
                echo(_HELP, err=True)
            case ["/reset"]:
                self._adopt(self._llm.context(adapter=self._params.adapter))
                echo("Started again.", err=True)
            case ["/save" | "/load" as command, name]:
                try:
                    (self._save if command == "/save" else self._load)(_path(name))
                except OSError as error:
                    raise RequestError(f"{name} cannot be used: {error.strerror}.") from None
            case ["/save" | "/load" as command]:
                raise RequestError(f"{command} needs a path, as in {command} chat.safetensors.")
            case _:
                raise RequestError(f"{text!r:.60} is not a command. These are:\n{_HELP}")

    def _say(self, text: str) -> None:
        """The turn runs on a fork, so a message that gets no reply leaves no trace."""
        opening = [] if self._context.token_ids else self._opening
        capacity = self._llm.stats().max_length
        shifts = self._params.overflow == "shift"
        turn = self._context.fork()
        try:
            turn.append(
                [*opening, {"role": "user", "content": text}], overflow=self._params.overflow
            )
            with closing(turn.stream(self._params)) as deltas:
                print_reply.show(self._adopting(turn, deltas), apart=True)
        except ContextOverflowError:
            reason = (
                "too few even without the earlier turns. Shorten it"
                if shifts
                else f"and the chat has {len(self._context.token_ids)}. Shorten it, /save and "
                "/reset, or run with --overflow shift"
            )
            raise RequestError(
                f"That message does not fit: the context holds {capacity} tokens, {reason}."
            ) from None
        finally:
            if turn is not self._context:
                turn.close()
        if len(turn.token_ids) >= capacity and not shifts:
            echo(f"The context is full, at {capacity} tokens. Use /reset to go on.", err=True)

    def _adopting(self, turn: "Context", deltas: Iterable[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            if delta.token_ids and turn is not self._context:
                self._adopt(turn)
            yield delta

    def _adopt(self, context: "Context") -> None:
        previous, self._context = self._context, context
        previous.close()

    def _save(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size and not _is_saved_chat(path):
            raise RequestError(f"{path} exists, and is not a saved chat. Choose another name.")
        self._context.save(path)
        echo(f"Saved {path}.", err=True)

    def _load(self, path: Path) -> None:
        self._adopt(self._llm.restore(path, adapter=self._params.adapter))
        echo(f"Loaded {path}: {len(self._context.token_ids)} tokens.", err=True)


def _path(name: str) -> Path:
    """Quotes and ~ work as they do in a shell, but spaces need no quotes."""
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        name = name[1:-1]
    if "\0" in name:
        raise RequestError("A path cannot hold a NUL character.")
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise RequestError(f"The home folder in {name} is unknown. Give the whole path.") from None


def _is_saved_chat(path: Path) -> bool:
    import safetensors

    from kvdecode.context.saved import FORMAT

    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "np") as file:
        return bool((file.metadata() or {}).get("format") == FORMAT)
    return False
