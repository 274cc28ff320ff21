"""Any exception as an error in the shape of its client's protocol."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from kvdecode.engine.generation import NOTHING_TO_DRAW
from kvdecode.errors import ContextOverflowError, KVDecodeError, PromptTooLongError, RequestError
from kvdecode.server.json_output import json_response

_log = logging.getLogger("kvdecode.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers or _HEADERS.get(status)

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def body_for(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        return self.anthropic_body() if speaks_anthropic(scope) else self.body()

    def response(self, scope: Scope) -> Response:
        return json_response(self.body_for(scope), self.status, self.headers)


class _TooLong(ApiError):
    """In the words by which each protocol's clients know that they must shorten a conversation."""

    def __init__(self, error: PromptTooLongError) -> None:
        opening = (
            f"This model's maximum context length is {error.limit} tokens. However, you requested "
            f"{error.tokens} tokens. Your input exceeds the context window."
        )
        super().__init__(400, f"{opening} {error}", code="context_length_exceeded")
        self._anthropic = ApiError(
            400, f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {error}"
        )

    def anthropic_body(self) -> dict[str, Any]:
        return self._anthropic.anthropic_body()


def speaks_anthropic(scope: Mapping[str, Any]) -> bool:
    """By the route, or by a header where the protocols share one."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if path.startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return bool(path.startswith("/v1/messages"))


def closed() -> ApiError:
    return ApiError(503, "The model has been closed. Try again later.", code="model_closed")


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client. A fault of the server's is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        message = f"{error.detail}. /openapi.json lists the routes."
        return ApiError(error.status_code, message, headers=error.headers)
    if isinstance(error, PromptTooLongError):
        return _TooLong(error)
    if isinstance(error, RequestError) or str(error) == NOTHING_TO_DRAW:
        overflows = isinstance(error, ContextOverflowError)
        return ApiError(400, str(error), code="context_length_exceeded" if overflows else None)
    # Only the kind and the place: an exception's text may quote the prompt.
    kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s at:\n%s", kind, place.rstrip())
    if isinstance(error, KVDecodeError):
        return ApiError(500, str(error))
    return ApiError(500, f"The server failed with {kind}. Its log says where.")
