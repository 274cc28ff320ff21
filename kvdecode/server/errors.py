"""Any exception as an error of OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from kvdecode.engine.generation import NOTHING_TO_DRAW
from kvdecode.errors import ContextOverflowError, KVDecodeError, RequestError
from kvdecode.server.json_output import json_response

_log = logging.getLogger("kvdecode.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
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

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def closed() -> ApiError:
    return ApiError(503, "The model has been closed. Try again later.", code="model_closed")


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client. A fault of the server's is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        message = f"{error.detail}. /openapi.json lists the routes."
        return ApiError(error.status_code, message, headers=error.headers)
    if isinstance(error, RequestError) or str(error) == NOTHING_TO_DRAW:
        overflows = isinstance(error, ContextOverflowError)
        return ApiError(400, str(error), code="context_length_exceeded" if overflows else None)
    # Only the kind and the place: an exception's text may quote the prompt.
    kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s at:\n%s", kind, place.rstrip())
    if isinstance(error, KVDecodeError):
        return ApiError(500, str(error))
    return ApiError(500, f"The server failed with {kind}. Its log says where.")
