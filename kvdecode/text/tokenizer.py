"""A model's tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvdecode.after_fork import no_fork
from kvdecode.errors import RequestError
from kvdecode.text._stream import TextStream
from kvdecode.text.replies.dialect import Dialect
from kvdecode.text.token_bytes import Spelling
from kvdecode.text.tokenizer_config import named_tokens, read_templates
from kvdecode.text.tokenizer_files import find_tokenizer, read_tokenizer
from kvdecode.text.tokenizer_json import TokenizerJson

if TYPE_CHECKING:
    from kvdecode.text.chat.encoder import ChatEncoder


class Tokenizer:
    """Turns text and conversations into ids, and ids into text. Threads can share one."""

    def __init__(
        self,
        backend: TokenizerJson,
        named: dict[str, str],
        templates: dict[str, str],
        response_template: object = None,
    ) -> None:
        self.backend = backend
        self.named = named
        self.templates = templates
        self.dialect = Dialect(templates, backend.added, response_template)
        self._specials_in: dict[str, dict[int, str]] = {}
        self._spellings: dict[frozenset[int], Spelling] = {}
        self._chat: ChatEncoder | None = None
        self.special_ids = frozenset(backend.specials)
        self.vocab_size = backend.vocab_size
        self.bos_id = backend.token_to_id(named["bos_token"]) if "bos_token" in named else None
        self.eos_id = backend.token_to_id(named["eos_token"]) if "eos_token" in named else None

    @classmethod
    def load(cls, folders: Path | Sequence[Path], model: Sequence[Path] = ()) -> "Tokenizer | None":
        """The tokenizer that these folders have, nearest first. `model`'s have its config."""
        folder = find_tokenizer([folders] if isinstance(folders, Path) else folders)
        if folder is None:
            return None
        backend, settings = read_tokenizer(folder, model)
        templates = read_templates(folder, settings)
        return cls(backend, named_tokens(settings), templates, settings.get("response_template"))

    def fits(self, vocab_size: int) -> bool:
        """Whether a model with so many tokens can read every text and conversation.

        It may lack special tokens that nothing writes, as Gemma 3's text models lack the image's.
        """
        used = {self.bos_id, self.eos_id, *self.encode("")}
        templates = "".join(self.templates.values())
        for token_id in range(vocab_size, self.vocab_size):
            text = self.backend.specials.get(token_id)
            if text is None or token_id in used or text in templates:
                return False
        return True

    def encode(
        self, text: str, add_special_tokens: bool = True, capacity: int | None = None
    ) -> list[int]:
        """The ids of `text`. One that spells out its own BOS is not given a second."""
        ids = self.backend.encode(text, add_special_tokens, capacity)
        start = self.backend.automatic_start
        if add_special_tokens and start and ids[:2] == start * 2:
            del ids[0]
        return ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        capacity: int | None = None,
    ) -> list[int]:
        """The ids of a conversation. Only the template can write a special token."""
        if not self.templates:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. Pass the prompt "
                "as a string, or use an instruction-tuned model."
            )
        if self._chat is None:
            with no_fork:  # Importing jinja2 takes tens of ms.
                from kvdecode.text.chat.encoder import ChatEncoder

            self._chat = ChatEncoder(self.backend, self.named, self.templates, self.dialect.calls)
        return self._chat.encode(
            messages, add_generation_prompt, tools, template_args, capacity, continue_final_message
        )

    def decode(self, ids: Iterable[int], skip_special: bool = True) -> str:
        """The text of `ids`. Models pad their vocabularies; the ids of the padding have no text."""
        return self.backend.decode([int(i) for i in ids if 0 <= i < self.vocab_size], skip_special)

    def specials_in(self, marks: Iterable[str]) -> dict[int, str]:
        """The special tokens that a format's marks spell, by id."""
        if (joined := "\0".join(marks)) not in self._specials_in:
            specials = self.backend.specials.items()
            self._specials_in[joined] = {i: text for i, text in specials if text in joined}
        return self._specials_in[joined]

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text that has begun. A special token adds nothing."""
        piece = self.spelling().piece(token_id, False)
        return bytes([piece]) if isinstance(piece, int) else piece or b""

    def stream(
        self, context_ids: Sequence[int], stop: Sequence[str], shown: frozenset[int] = frozenset()
    ) -> TextStream:
        """A decoder for the tokens that follow `context_ids`, which ends at any of `stop`."""
        stop_bytes = _stop_bytes(stop)
        joined = "\0".join(stop)
        specials = self.backend.specials.items() if stop else ()
        spelt = {i: text.encode() for i, text in specials if text in joined}
        return TextStream(self.spelling(shown), context_ids, stop_bytes, spelt)

    def spelling(self, shown: frozenset[int] = frozenset()) -> Spelling:
        """Of the special tokens, only those `shown` have text."""
        if shown not in self._spellings:
            self._spellings[shown] = Spelling(self.backend, shown)
        return self._spellings[shown]


def _stop_bytes(stop: Sequence[str]) -> list[bytes]:
    if isinstance(stop, str) or not all(isinstance(text, str) and text for text in stop):
        raise RequestError(f"stop must be a list of strings that are not empty, not {stop!r}.")
    try:
        return [text.encode() for text in stop]
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The stop string {error.object!a} holds a lone surrogate. Use whole characters."
        ) from None
