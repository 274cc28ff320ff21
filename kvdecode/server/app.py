"""The routes."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvdecode.errors import RequestError
from kvdecode.llm import LLM
from kvdecode.params import is_whole
from kvdecode.server.access import Access
from kvdecode.server.api import chat, completions, schemas, tokenize
from kvdecode.server.api.anthropic.reply import count_tokens, create_message
from kvdecode.server.api.anthropic.schemas import CountTokensBody, MessagesBody
from kvdecode.server.api.responses.reply import create_response
from kvdecode.server.api.responses.schemas import ResponsesBody
from kvdecode.server.errors import as_api_error, speaks_anthropic
from kvdecode.server.json_output import json_response
from kvdecode.server.service import Prepare, Service

_POSTS: dict[str, tuple[type[schemas.Body], Prepare[Any]]] = {
    "/v1/chat/completions": (schemas.ChatBody, chat.create_chat_completion),
    "/v1/completions": (schemas.CompletionBody, completions.create_completion),
    "/v1/responses": (ResponsesBody, create_response),
    "/v1/messages": (MessagesBody, create_message),
    "/v1/messages/count_tokens": (CountTokensBody, count_tokens),
    "/tokenize": (schemas.TokenizeBody, tokenize.tokenize),
    "/detokenize": (schemas.DetokenizeBody, tokenize.detokenize),
}
_REFERENCE = "#/components/schemas/{model}"


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, so FastAPI has to be told of their schemas."""
        _, found = models_json_schema(
            [(body, "validation") for body, _ in _POSTS.values()], ref_template=_REFERENCE
        )
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(found["$defs"])
        return document


class _Guard:
    """Checks each request's access, and lets no exception out to a log that would print its text.

    It is plain ASGI, so that it adds nothing to the way of a token.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            self._access.check(scope)
            await self._app(scope, receive, send)
        except Exception as error:
            await as_api_error(error).response(scope)(scope, receive, send)


def create_app(
    llm: LLM,
    *,
    name: str | None = None,
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
    allowed_hosts: Sequence[str] | None = None,
    max_body: int = 4 * 2**20,
    max_queue: int = 256,
    max_memory: int = 2**30,
) -> FastAPI:
    """An ASGI application that serves `llm`. It needs no lifespan, and never closes the model.

    docs/server.md describes the arguments.
    """
    limits = {"max_body": max_body, "max_queue": max_queue, "max_memory": max_memory}
    for limit, value in limits.items():
        if not is_whole(value) or value < 0:
            raise RequestError(f"{limit} must be a whole number of 0 or more, not {value!r}.")
    service = Service(llm, name, **limits)

    # FastAPI's pages of documentation would load scripts from another site.
    app = _App(title="kvdecode", version="1", docs_url=None, redoc_url=None)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_middleware(_Guard, Access(api_key, cors_origins, allowed_hosts))
    if cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )

    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvdecode",
        "max_model_len": llm.stats().max_length,
    }
    adapted = {each: card | {"id": each, "parent": service.name} for each in service.adapters}

    for path, (body, prepare) in _POSTS.items():
        route = app.post(path, name=prepare.__name__, openapi_extra=_takes(body))
        route(service.endpoint(body, prepare))

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        cards = [card, *adapted.values()]
        if not speaks_anthropic(request.scope):
            return json_response({"object": "list", "data": cards})
        ends = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"data": map(_anthropic_card, cards), **ends})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str, request: Request) -> Response:
        service.check_name(model)
        found = adapted.get(model, card)
        return json_response(_anthropic_card(found) if speaks_anthropic(request.scope) else found)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        service.check_open()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        write, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(write(service.metrics.registry), media_type=media_type)

    return app


def _anthropic_card(card: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": card["id"],
        "type": "model",
        "display_name": card["id"],
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(card["created"])),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope)


def _takes(body: type[schemas.Body]) -> dict[str, Any]:
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
