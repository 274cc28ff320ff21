"""Checks each request's access, and lets no exception out to a log that would print its text."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvdecode.server.access import Access
from kvdecode.server.errors import as_api_error


class Guard:
    """Plain ASGI, so that it adds nothing to the way of a token."""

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
            await as_api_error(error).response()(scope, receive, send)
