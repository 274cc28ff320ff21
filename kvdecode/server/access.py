"""Decides who may call."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import Scope

from kvdecode.errors import RequestError
from kvdecode.server.errors import ApiError

# Nobody outside the local network can own one of these, and those inside need no page to get in.
_PRIVATE_NAME = re.compile(r"[^.]+|.+\.(local|internal|home\.arpa)")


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
        self._check_host(scope, headers)
        if self._key is None:
            self._check_origin(headers)
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(hmac.compare_digest(_digest(key.strip()), self._key) for key in keys):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or as "
                "x-api-key: KEY.",
                code="invalid_api_key",
            )

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        name = _host_name(headers.get("host", "localhost"))
        if name == "localhost" or name.endswith(".localhost") or _address(name):
            return
        if self._hosts is not None:
            is_allowed = name in self._hosts
        else:
            is_allowed = (
                self._key is not None
                or not self._origins.isdisjoint((headers.get("origin"), "*"))
                or not _may_be_rebound(name, scope, headers)
            )
        if not is_allowed:
            raise ApiError(
                403,
                f"This server does not answer to the name {name!r:.80}, which a web page could "
                "have pointed at it. Call it by its address, or start it with --allow-host or "
                "--api-key (in create_app, allowed_hosts or api_key).",
                code="host_not_allowed",
            )

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides the answer: a page on any site can still make a browser post."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:  # A page's images and scripts name none. A link is the user's own doing.
            navigates = headers.get("sec-fetch-mode") == "navigate"
            is_foreign = site in ("cross-site", "same-site") and not navigates
        else:
            is_foreign = origin.partition("://")[2] != headers.get("host") and site != "same-origin"
        if is_foreign and self._origins.isdisjoint((origin, "*")):
            source = "other sites" if origin is None else f"{origin!r:.80}"
            raise ApiError(
                403,
                f"Pages from {source} may not call this server. Allow it with --cors-origin.",
                code="origin_not_allowed",
            )


def _may_be_rebound(name: str, scope: Scope, headers: Headers) -> bool:
    """A page can have its own name resolve to this server, and then counts as same-origin.

    It can add almost any header, `X-Forwarded-Proto` included, and so can choose the scope's
    scheme. It has no say in `Origin` and `Sec-Fetch-*`, and can only leave `Referer` out.
    """
    origin = headers.get("origin")
    page = origin or headers.get("referer", "")
    if page.startswith("https://") and headers.get("sec-fetch-site") == "same-origin":
        return False  # The browser has checked that this server holds the name's certificate.
    arrival = _address((scope.get("server") or [""])[0])
    is_local = arrival is not None and arrival.is_loopback
    if not is_local and _PRIVATE_NAME.fullmatch(name):
        return False
    if origin is not None or scope["method"] not in ("GET", "HEAD"):
        return origin is not None  # Browsers name the origin with every other method.
    # Node's fetch sends Accept-Language too, but no browser sends Sec-Fetch-Mode without TLS.
    is_browser = "sec-fetch-mode" not in headers and (
        "accept-language" in headers or headers.get("user-agent", "").startswith("Mozilla/")
    )
    return is_local or is_browser


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(re.sub(r"^::ffff:(?=\d+\.)", "", name))
    return None


def _digest(key: str) -> bytes:
    """Digests are all as long, so the time to compare them does not even tell the length."""
    return hashlib.sha256(key.encode()).digest()


def _host_name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").lower()
