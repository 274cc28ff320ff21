"""A string's `format` and `pattern`, as patterns without lookaheads, which llguidance lacks.

They may match less than the original, and never more.
"""

import re
from typing import Any

from kvdecode.errors import RequestError

BUILT_IN = ("duration", "hostname", "ipv4", "ipv6")
"""Formats that llguidance enforces well. Its others allow a second 60, or a URL without a host."""

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_LEAP}|{_LEAP}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = _HEX + "{1,4}"
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"({_GROUP}:){{7}}:"]
    + [
        (f"({_GROUP}:){{{left}}}" if left else ":") + f":({_GROUP}(:{_GROUP}){{0,{6 - left}}})?"
        for left in range(7)
    ]
)
_INTERFACE4, _INTERFACE6 = rf"{_IPV4}/(3[0-2]|[12]?\d)", rf"({_IPV6})/(12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_EMAIL = rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@({_LABEL}\.)+[A-Za-z]{{2,24}}"
_PORT = r"(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_PATH = rf"([A-Za-z0-9_.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_HOST = rf"(({_LABEL}\.)*[A-Za-z](-?[A-Za-z0-9])*|{_IPV4}|\[({_IPV6})\])"
_PLACE = rf"://([A-Za-z0-9_.~-]+(:[A-Za-z0-9_.~-]+)?@)?{_HOST}(:{_PORT})?([/?]{_PATH})?(#{_PATH})?"
_URI = rf"[a-z][a-z0-9+.-]*{_PLACE}|(file:///|(data|doi|geo|mailto|tel|urn):\w){_PATH}"
_LONGEST_HTTP_URL = 2083
"""By this `maxLength` alone, pydantic's `HttpUrl` differs from any URL."""

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"PT?(\d{1,6}[A-Z]T?)+",
    "email": _EMAIL,
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    **dict.fromkeys(("uri", "multi-host-uri"), _URI),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _INTERFACE4),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _INTERFACE6),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_INTERFACE4}|{_INTERFACE6}"),
    "uuid": "H{8}(-H{4}){3}-H{12}".replace("H", _HEX),
    **{
        f"uuid{n}": "H{8}-H{4}-NH{3}-[89abAB]H{3}-H{12}".replace("H", _HEX).replace("N", n)
        for n in "1345678"
    },
    **{
        name: "(C{4})*(C{2}==|C{3}=)?".replace("C", f"[A-Za-z0-9{last}]")
        for name, last in (("base64", "+/"), ("base64url", "_-"))
    },
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}

_ZOD_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
_COMPLEMENTS = {
    r"(?!\.)": r"^([^.][\s\S]*)?$",
    r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$",
    r"(?!^[-+.]*$)": "[^-+.]",
}
_MOST_LOOKAHEADS = 16
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)


def patterns_of(schema: dict[str, Any], where: str) -> list[str]:
    """What a string must match, all of it, beside a format that is built in."""
    name, pattern = schema.get("format", ""), schema.get("pattern", "")
    if not (isinstance(name, str) and isinstance(pattern, str)):
        raise RequestError(f"{where:.200} has a format or a pattern that is not a string.")
    if (name, pattern) == ("duration", _ZOD_DURATION):
        pattern = ""
    patterns = _without_lookaheads(_decimal(pattern) or pattern, where) if pattern else []
    # zod's times may lack a zone or seconds, and its base64url has no padding.
    is_spelt_out = _ZOD_CLOCK in pattern or (pattern and name == schema.get("contentEncoding"))
    if (name, schema.get("maxLength")) == ("uri", _LONGEST_HTTP_URL):
        patterns.append(f"^https?{_PLACE}$")
    elif name in _FORMATS and not is_spelt_out:
        patterns.append(f"^({_FORMATS[name]})$")
    return patterns


def _decimal(pattern: str) -> str | None:
    """In place of pydantic's, which lets any text follow the digits if it limits them."""
    if not pattern.startswith(_PYDANTIC_DECIMAL):
        return None
    rest = pattern.removeprefix(_PYDANTIC_DECIMAL)
    counts = [int(count) for count in re.findall(r"\{[01],(\d{1,2})\}", rest)]
    match re.sub(r"\{[01],\d{1,2}\}", "N", rest), counts:
        case r"(?:\dN|(?=[\d.]N0*$)\dN\.\dN0*$)", [whole, _, _, places]:
            shapes = [(whole, places)]
        case r"(?:\dN|(?=[\d.]N0*$)\d*\.\d*0*$)", [digits, _]:
            shapes = [(whole, digits - whole) for whole in range(digits + 1)]
        case _:
            return None
    numbers = (
        (rf"\d{{1,{whole}}}" if whole else "0")
        + (rf"(\.\d{{1,{places}}}){'?' * bool(whole)}" if places else "")
        for whole, places in shapes
    )
    return f"^-?({'|'.join(numbers)})$"


def _without_lookaheads(pattern: str, where: str) -> list[str]:
    """One that follows the `^` is another pattern for the whole text to match."""
    pieces = _PIECE.findall(pattern)
    patterns: list[str] = []
    while pieces[0] == "^" and len(patterns) < _MOST_LOOKAHEADS and (end := _lookahead_end(pieces)):
        group = "".join(pieces[1:end])
        if pieces[1] == "(?=":
            body = "".join(pieces[2 : end - 1])
            patterns.append(f"^({body})" if "|" in pieces[2:end] else f"^{body}")
        else:
            patterns.append(_COMPLEMENTS.get(group, group))
        del pieces[1:end]
    patterns.append("".join(pieces))
    if any(piece.startswith("(?") for each in patterns for piece in _PIECE.findall(each)):
        raise RequestError(
            f"{where:.200} has the pattern {pattern!r:.80}, whose look-around cannot be enforced. "
            "Write it without, or as (?=...) right after the ^."
        )
    return patterns


def _lookahead_end(pieces: list[str]) -> int | None:
    if pieces[1:2] not in (["(?="], ["(?!"]):
        return None
    depth = 0
    for end, piece in enumerate(pieces[1:], 2):
        depth += piece.startswith("(") - (piece == ")")
        if not depth:
            return None if pieces[end : end + 1] in (["?"], ["*"], ["+"], ["{"]) else end
    return None
