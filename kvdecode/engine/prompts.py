"""From any kind of prompt to token ids that the model can take."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kvdecode.engine.bans import Bans
from kvdecode.engine.pages import Namespace
from kvdecode.errors import PromptTooLongError, RequestError
from kvdecode.loading import Loaded
from kvdecode.params import Message, Prompt, SamplingParams, is_whole
from kvdecode.text import Tokenizer
from kvdecode.text.grammar import open_compiler

if TYPE_CHECKING:
    from kvdecode.text.grammar.compiler import Compiler


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Prompts:
    def __init__(self, loaded: Loaded, max_length: int) -> None:
        self._takes_ids, self._why_limited = loaded.runner.hidden_size is None, loaded.why_limited
        self._tokenizer = loaded.tokenizer
        self.has_text = loaded.tokenizer is not None
        self.vocab_size = vocab_size = loaded.runner.vocab_size
        self.config = config = loaded.config.within(vocab_size)
        self.max_length = max_length
        self.eos_ids = frozenset(token for token in config.eos_ids if 0 <= token < vocab_size)
        self.bans = Bans(config, loaded.tokenizer)
        self.adapters = {name: adapter.digest for name, adapter in loaded.adapters.items()}
        """Their digests by name. That of None, if any, is for requests that name none."""
        self._grammars: Compiler | None = None
        if config.unfollowed:
            warnings.warn(
                f"These settings of the model are not followed: {'; '.join(config.unfollowed)}.",
                stacklevel=3,
            )

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                "This model has no tokenizer.json, nor vocab.json and merges.txt, so it works only "
                "with token ids. To use text, pass tokenizer= with a hub id or a folder that has "
                "them. A SentencePiece tokenizer.model is not read: transformers converts it with "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        return self._tokenizer

    @property
    def grammars(self) -> "Compiler":
        # `cached_property` would hold a lock, which a forked child could never take.
        if self._grammars is None:
            self._grammars = open_compiler(self.tokenizer, self.vocab_size, self.eos_ids)
        return self._grammars

    @property
    def adds_bos(self) -> bool:
        return self.tokenizer.encode("")[:1] == [self.config.bos_id]

    def namespace(self, params: SamplingParams) -> Namespace:
        if params.adapter is not None and params.adapter not in self.adapters:
            names = ", ".join(repr(name) for name in self.adapters if name) or "none"
            raise RequestError(
                f"There is no adapter {params.adapter!r:.80}. This model has {names}. Load it with "
                "LLM(model, adapters={NAME: PATH}), or --adapter NAME=PATH."
            )
        return Namespace(params.cache_salt, self.adapters.get(params.adapter))

    def encode(
        self,
        prompt: Prompt,
        tools: Sequence[Message] | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        *,
        continues: bool = False,
        any_length: bool = False,
    ) -> list[int]:
        """Text that `continues` a sequence gets no BOS."""
        self.check_takes_ids()
        capacity = None if any_length else self.max_length
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(continue_final_message, bool | None):
            raise RequestError("continue_final_message must be True or False.")
        if is_chat(given):
            last = given[-1]
            ids = self.tokenizer.encode_chat(
                given,
                add_generation_prompt=not (
                    continues and isinstance(last, Mapping) and last.get("role") == "assistant"
                ),
                tools=tools,
                template_args=template_args,
                continue_final_message=bool(continue_final_message),
                capacity=capacity,
            )
        elif tools is not None or template_args is not None:
            raise RequestError("tools and template_args need a prompt that is a list of messages.")
        elif continue_final_message:
            raise RequestError("continue_final_message needs a prompt that is a list of messages.")
        elif isinstance(given, str):
            ids = self.tokenizer.encode(given, not continues, capacity)
        elif isinstance(given, Sequence) and not isinstance(given, bytes | bytearray):
            ids = list(given)
            if ids and isinstance(ids[0], str | list | tuple | np.ndarray):
                raise RequestError(
                    f"The prompt holds {ids[0]!r:.60}, which is not a token id. Give one prompt, "
                    "or for a list of them call generate_batch."
                )
        else:
            raise RequestError(
                "A prompt is a string, a list of token ids or a list of messages, "
                f"not {type(given).__name__}."
            )
        return self.check_ids(ids, "The prompt")

    def started(self, ids: list[int]) -> list[int]:
        """The ids, or BOS in place of none."""
        self.check_takes_ids()
        if ids:
            return ids
        if self.config.bos_id is None:
            raise RequestError(
                "The prompt is empty, and this model has no BOS token to start from."
            )
        return self.check_ids([self.config.bos_id], "The model's bos_token_id")

    def check_takes_ids(self) -> None:
        if not self._takes_ids:
            raise RequestError(
                "This graph takes hidden states, not tokens. Feed it with "
                "llm.context().append_embeddings(array)."
            )

    def check_ids(self, ids: Iterable[Any], where: str) -> list[int]:
        checked = []
        for token in ids:
            if type(token) is not int and not is_whole(token):
                raise RequestError(f"{where} holds {token!r:.60}, which is not a token id.")
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{where} holds the token id {token}, but the model's vocabulary has "
                    f"{self.vocab_size} tokens."
                )
            checked.append(int(token))
        return checked

    def check_length(self, length: int, room: int = 0) -> None:
        if length + room > self.max_length:
            reason = "leaves no room for a new one in" if length == self.max_length else "exceeds"
            raise PromptTooLongError(
                f"The prompt has {length} tokens, which {reason} the capacity of "
                f"{self.max_length}. Shorten it, or raise max_length or kv_memory if the model "
                f"allows more. {self._why_limited}".rstrip(),
                length,
                self.max_length - room,
            )
