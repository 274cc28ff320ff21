"""Tells callers apart, whether this server, a proxy or a host application checks who they are."""

import hmac
import re
import secrets

from starlette.requests import Request

# Words in the names of headers and query parameters that say who calls, such as X-Api-Key and
# X-Forwarded-User. One too many only costs hits in the cache, and one too few shows a prompt.
_IDENTIFYING = re.compile(
    r"(?!user-agent$|idempotency-key$)(.*[-_])?"
    r"(auth\w*|(api)?key|token|jwt|secret|cert|user(name|id)?|email|identity|principal|tenant"
    r"|org(anization)?|project|consumer|client[-_]id)([-_].*)?",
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
            sorted(cookie for cookie in cookies if cookie and not _PASSING.match(cookie)),
            _identifying(request.headers.items()),
            _identifying(request.query_params.multi_items()),
        ]
        return hmac.digest(self._secret, ascii(found).encode(), "sha256")


def cache_scope(caller: bytes, salt: str | None) -> str:
    """The library's `cache_salt` for a request of `caller` whose body has `salt`."""
    return hmac.digest(caller, ascii(salt).encode(), "sha256").hex()


def _identifying(fields: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Repeats of a name keep their order, because a proxy may check only the first or the last."""
    found = [field for field in fields if _IDENTIFYING.fullmatch(field[0][:100])]
    return sorted(found, key=lambda field: field[0])
