"""When a request ends: as its caller asks, or else as the model's generation config does."""

from dataclasses import dataclass

from kvdecode.engine.prompts import Prompts
from kvdecode.params import SamplingParams, as_texts
from kvdecode.text import GenerationConfig


@dataclass(frozen=True)
class Ending:
    max_tokens: int | None
    """None if the sequence shifts and nothing limits it."""
    stop: tuple[str, ...]
    stop_ids: frozenset[int]
    min_tokens: int
    withheld: frozenset[int]
    """The ids that cannot be drawn before `min_tokens`."""
    forced: dict[int, int]
    """The tokens that replace a draw, by how many new tokens come before them."""

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        prompts: Prompts,
        length: int,
        format_ids: frozenset[int],
        *,
        shifts: bool,
        guided: bool,
    ) -> "Ending":
        """For a prompt of `length` tokens. The model neither forces nor cuts a `guided` text.

        `format_ids` end a reply as the model's EOS does.
        """
        config = prompts.config
        most = params.max_tokens
        if most is None and (most := _default_most(config, length, shifts)) is not None:
            most = max(most, params.min_tokens or 0)
        if not shifts:
            room = prompts.max_length - length
            most = room if most is None else min(most, room)

        own = prompts.eos_ids.union(token for token in format_ids if token < prompts.vocab_size)
        eos_ids = frozenset() if params.ignore_eos else own
        stop_ids = withheld = eos_ids.union(map(int, params.stop_token_ids or ()))
        if (least := params.min_tokens) is None:
            least, withheld = _default_least(config, length), eos_ids

        forced = {}
        if config.forced_bos_token_id and length == 1 and not guided:
            forced[0] = config.forced_bos_token_id[0]
        may_force_eos = config.forced_eos_token_id and not (params.ignore_eos or guided)
        if may_force_eos and most is not None and most > (params.min_tokens or 0):
            forced[most - 1] = min(config.forced_eos_token_id)
        stop = config.stop_strings if params.stop is None and not guided else as_texts(params.stop)
        return cls(most, stop, stop_ids, least, withheld, forced)


def _default_most(config: GenerationConfig, length: int, shifts: bool) -> int | None:
    """`max_length` counts the prompt. It cannot bind one that is already longer, or that shifts."""
    if config.max_new_tokens is not None:
        return config.max_new_tokens
    if config.max_length is None or config.max_length <= length or shifts:
        return None
    return config.max_length - length


def _default_least(config: GenerationConfig, length: int) -> int:
    if config.min_new_tokens is not None:
        return config.min_new_tokens
    return max(config.min_length - length, 0)
