"""/tokenize and /detokenize."""

from kvdecode.llm import LLM
from kvdecode.server.conversation import plain_arguments, plain_messages, plain_tools
from kvdecode.server.errors import ApiError
from kvdecode.server.protocol import DetokenizeBody, TokenizeBody
from kvdecode.server.wire import encode


def tokenize(llm: LLM, body: TokenizeBody) -> str:
    if body.messages is not None and body.prompt is None and not body.add_special_tokens:
        messages, tools = plain_messages(body.messages), plain_tools(body.tools)
        ids = llm.tokenize(messages, tools=tools, template_args=plain_arguments(body.template_args))
    elif body.prompt is not None and not (body.messages or body.tools or body.template_args):
        ids = llm._prompts.encode(
            body.prompt, continues=body.add_special_tokens is False, any_length=True
        )
    else:
        raise ApiError(
            400,
            "Give either prompt, which may have add_special_tokens, or messages, which may have "
            "tools and template_args.",
        )
    return encode({"tokens": ids, "count": len(ids), "max_model_len": llm._prompts.max_length})


def detokenize(llm: LLM, body: DetokenizeBody) -> str:
    text = llm.detokenize(body.tokens, skip_special_tokens=bool(body.skip_special_tokens))
    return encode({"prompt": text})
