"""Decides who may call, and lets no exception out to a log that would print its text."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvdecode.errors import RequestError
from kvdecode.server.errors import ApiError, as_api_error


class Access:
    """A key admits anyone who has it. Without one, it is web pages that are kept out."""

    def __init__(
        self, api_key: str | None, origins: Sequence[str], hosts: Sequence[str] | None
    ) -> None:
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise RequestError("The API key must be printable ASCII, not empty and with no spaces.")
        for name, values in (("cors_origins", origins), ("allowed_hosts", hosts)):
            if isinstance(values, str):
                raise RequestError(f"{name} must be a list of strings, not one string.")
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", origin):
                raise RequestError(
                    f"{origin!r} is not an origin. Write it as a browser does, such as "
                    "http://localhost:3000, or allow all with *."
                )
        self._key = None if api_key is None else _digest(api_key)
        self._origins = frozenset(origins)
        self._hosts = None if hosts is None else {_host_name(host) for host in hosts}

    def check(self, scope: Scope) -> None:
        if scope["path"] in ("/health", scope.get("root_path", "") + "/health"):
            return
        headers = Headers(scope=scope)
        self._check_host(headers.get("host", "localhost"))
        if self._key is None:
            self._check_origin(headers)
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), self._key):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_host(self, host: str) -> None:
        """A page can have its own name resolve to this server, and then counts as same-origin."""
        name = _host_name(host)
        if self._hosts is None or name in self._hosts or name == "localhost":
            return
        try:
            ipaddress.ip_address(name)
        except ValueError:
            raise ApiError(
                403,
                f"This server does not answer to the name {name!r:.80}. Call it by its address, "
                "or start it with --allow-host or --api-key.",
                code="host_not_allowed",
            ) from None

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides the answer: a page on any site can still make a browser post."""
        origin = headers.get("origin")
        if (
            origin is not None
            and self._origins.isdisjoint((origin, "*"))
            and origin.partition("://")[2] != headers.get("host")
            and headers.get("sec-fetch-site") != "same-origin"
        ):
            raise ApiError(
                403,
                f"Pages from {origin!r:.80} may not call this server. Allow it with --cors-origin.",
                code="origin_not_allowed",
            )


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
        except ClientDisconnect:
            pass
        except Exception as error:
            await as_api_error(error).response()(scope, receive, send)


def _digest(key: str) -> bytes:
    """Digests are all as long, so the time to compare them does not even tell the length."""
    return hashlib.sha256(key.encode()).digest()


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").lower()
