"""/tokenize and /detokenize."""

import sys
from array import array
from collections.abc import Callable, Iterator
from functools import partial

from kvdecode.server.api.chat import plain_messages
from kvdecode.server.api.conversation import ChatRequest
from kvdecode.server.api.schemas import DetokenizeBody, TokenizeBody
from kvdecode.server.api.tasks import Order
from kvdecode.server.errors import ApiError
from kvdecode.server.json_output import pieces

_PART = 256 * 1024
"""Characters that are tokenized at once, which takes over 100 bytes for each."""
_OVERLAPS = range(2048, 2048 + 128)
"""A run of one character splits by where it begins, so several beginnings are tried."""
_OF_MESSAGES = "messages", "tools", "template_args", "chat_template_kwargs"


def tokenize(order: Order, body: TokenizeBody) -> Iterator[str]:
    prompts = order.llm.engine.prompts
    if body.messages is not None and body.prompt is None and not body.add_special_tokens:
        functions = [tool.function for tool in body.tools or ()]
        chat = ChatRequest(body=body, messages=plain_messages(body.messages), functions=functions)
        ids = array("i", chat.tokens(order))
    elif body.prompt is not None and not any(getattr(body, name) for name in _OF_MESSAGES):
        continues = body.add_special_tokens is False
        ids = in_parts(partial(prompts.encode, continues=continues, any_length=True), body.prompt)
    else:
        raise ApiError(
            400,
            "Give either prompt, which may have add_special_tokens, or messages, which may have "
            "tools and template_args.",
        )
    order.claim.hold(sys.getsizeof(ids))
    return pieces({"tokens": iter(ids), "count": len(ids), "max_model_len": prompts.max_length})


def detokenize(order: Order, body: DetokenizeBody) -> Iterator[str]:
    text = order.llm.detokenize(body.tokens, skip_special_tokens=bool(body.skip_special_tokens))
    order.claim.hold(sys.getsizeof(text))
    return pieces({"prompt": text})


def in_parts(encode: Callable[[str], list[int]], text: str, part: int = _PART) -> "array[int]":
    """`encode(text)`. A cut changes only the tokens next to it, which is checked at each."""
    ids = array("i", encode(text[:part]))
    for cut in range(part, len(text), part):
        for overlap in _OVERLAPS:
            start = max(cut - overlap, 0)
            seam = array("i", encode(text[start:cut]))
            middle = min(len(seam) // 2 + 1, len(seam))
            if ids[len(ids) - len(seam) + middle :] == seam[middle:]:
                break
        else:
            raise _uncuttable(cut)
        longer = array("i", encode(text[start : cut + part]))
        if longer[:middle] != seam[:middle]:
            raise _uncuttable(cut)
        ids[len(ids) - len(seam) + middle :] = longer[middle:]
    return ids


def _uncuttable(cut: int) -> ApiError:
    message = f"The prompt is too long to tokenize whole, and cannot be cut at character {cut}."
    return ApiError(413, f"{message} Send it in parts.", param="prompt", code="request_too_large")
