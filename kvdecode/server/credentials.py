"""Tells callers apart, whether this server, a proxy or a host application checks who they are."""

import hmac
import re
import secrets

from starlette.requests import Request

# Any header or query parameter may say who calls, so all count but these, which are about the
# message, its way or its trace. One too few here only costs hits in the cache.
_IMPERSONAL = re.compile(
    r"accept(-.*)?|content-.*|connection|keep-alive|te|transfer-encoding|expect|cache-control"
    r"|pragma|priority|date|user-agent|referer|via|cdn-loop|sec-(fetch|ch)-.*|x-stainless-.*"
    r"|(x-)?forwarded(-for|-port|-proto)?|x-real-(ip|port)|cf-(ray|connecting-ip|visitor)"
    r"|(x-)?b3(-.*)?|baggage|x-datadog-.*|x-amz-cf-id|x-azure-ref|x-envoy-(attempt|expected)-.*"
    r"|(.*-)?(trace(parent|state|-?id|-context)?|(request|correlation|call)-(id|start|timeout))"
    r"|(x-)?idempotency-key"
    # What Anthropic's clients and coding agents say of their versions, features and turns.
    r"|(anthropic|openai)-(beta|version)|beta|x-app|originator|x-openai-subagent"
    r"|x-codex-(turn-(metadata|state)|(window|parent-thread)-id|beta-features)"
    r"|x-claude-code-((session|prompt|(parent-)?agent)-id|agent-type|request-class)"
    r"|x-claude-code-(compaction|context-compacted|prev-tool-durations)",
    re.IGNORECASE,
)
# Cookies of load balancers and analytics, which change from one request to the next.
_PASSING = re.compile(r"AWSALB(TG)?(CORS)?=|AWSALBAPP-|__cf_bm=|_ga_\w+=")


class Credentials:
    """Only keyed digests leave here, so nobody can guess a credential from one, or forge one."""

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)

    def identify(self, request: Request) -> bytes:
        """The same for all requests that carry the same credentials, or none."""
        cookies = map(str.strip, ";".join(request.headers.getlist("cookie")).split(";"))
        found = [
            request.scope.get("root_path"),
            sorted(cookie for cookie in cookies if cookie and not _PASSING.match(cookie)),
            _identifying([field for field in request.headers.items() if field[0] != "cookie"]),
            _identifying(request.query_params.multi_items()),
        ]
        return hmac.digest(self._secret, ascii(found).encode(), "sha256")


def cache_scope(caller: bytes, salt: str | None) -> str:
    """The library's `cache_salt` for a request of `caller` whose body has `salt`."""
    return hmac.digest(caller, ascii(salt).encode(), "sha256").hex()


def _identifying(fields: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Repeats of a name keep their order, because a proxy may check only the first or the last."""
    found = [field for field in fields if not _IMPERSONAL.fullmatch(field[0][:100])]
    return sorted(found, key=lambda field: field[0])
