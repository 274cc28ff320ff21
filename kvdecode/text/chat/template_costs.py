"""What a call in a chat template may cost, where that can be far more than its arguments' size.

Nothing can stop a call once it has begun, so it is judged first. A cost is the size of the result,
or, for a call whose time is quadratic, a size that stands for that time.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2.sandbox import SandboxedEnvironment, SandboxedFormatter

from kvdecode.text.chat.template_budget import ITEM, budget, shallow_size

_PRINTF_WIDTHS = re.compile(r"[%)][-#0 +]*+(\d*+)(?:\.(\d++))?")


def _size(value: object) -> int:
    return budget.get().size_of(value)


def _text(value: object) -> Any:
    return value if isinstance(value, str | bytes) else str(value)


def _count(value: object) -> int:
    return abs(value) if isinstance(value, int) else 0


def _padded(_: object, /, width: object = 0, *__: object, length: object = 0, **___: object) -> int:
    return _count(width) + _count(length)


def _indented(s: object, width: object = 4, *_: object, **__: object) -> int:
    each = len(width) if isinstance(width, str) else _count(width)
    return (len(str(s).splitlines()) + 1) * each


def _replaced(s: object, old: object, new: object, count: object = None) -> int:
    places: int = _text(s).count(_text(old))
    return len(_text(new)) * (min(places, count) if type(count) is int and count >= 0 else places)


def _joined(value: Any, d: object = "", attribute: object = None) -> int:
    return len(value) * len(_text(d))


def _wrapped(
    s: str,
    width: int = 79,
    break_long_words: bool = True,
    wrapstring: str | None = None,
    break_on_hyphens: bool = True,
) -> int:
    longest = max(map(len, re.findall(r"\S+|\s+", str(s))), default=0)
    breaks = 2 * len(s) // max(width, 1) + len(s.splitlines())
    return breaks * _size(wrapstring) + longest**2 // max(width, 1) // 256


def _searched(text: object, /, chars: object = None, *_: object, **named: object) -> int:
    """Each character of the text may be compared with each of the argument's."""
    return _size(text) * _size(named.get("sep", chars)) // 256


def _recoded(text: Sequence[Any], /, encoding: object = "", *_: object, **__: object) -> int:
    return len(text) ** 2 if re.search("(?i)idna|puny", str(encoding)) else 0


def _summed(iterable: Any, attribute: object = None, start: object = 0) -> int:
    is_numbers = isinstance(start, int | float)
    return 0 if is_numbers else len(iterable) * (_size(iterable) + _size(start)) // 1024


def _hashed(*collections: object, **_: object) -> int:
    """Keys can be chosen so that all their hashes collide."""
    return sum(len(keys) for keys in collections if isinstance(keys, Sequence)) ** 2 // 64


def _printf(form: object, /, *values: object, **named: object) -> int:
    text = form.decode("latin-1") if isinstance(form, bytes) else str(form)
    widths = sum(int(n[:20]) for pair in _PRINTF_WIDTHS.findall(text) for n in pair if n)
    stars = sum(map(_count, values)) if re.search(r"[-%#0 +.]\*", text) else 0
    return widths + stars + text.count("%(") * max(map(_size, named.values()), default=0)


class _DryRun(SandboxedFormatter):
    """Formats a field at a time, and adds up their sizes."""

    size = 0

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        _size(value)
        return super().convert_field(value, conversion)

    def format_field(self, value: Any, format_spec: str) -> Any:
        budget.get().allow(self.size + sum(int(n[:20]) for n in re.findall(r"\d+", format_spec)))
        text = budget.get().made(super().format_field(value, format_spec))
        self.size += len(text)
        return text


def formatted(
    environment: SandboxedEnvironment, form: str, values: Sequence[Any], named: Mapping[str, Any]
) -> int:
    return len(_DryRun(environment).vformat(form, values, named))


def operated(operator: str, left: Any, right: Any) -> int:
    """For any operator but `+`, whose result is never more than twice its larger operand."""
    if isinstance(left, int | float) and isinstance(right, int | float):
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.get().allow_bits(max(left.bit_length() - 1, 0) * right)
        return 0
    size = max(_size(left), _size(right))
    if operator == "*":
        times, repeated = (left, right) if isinstance(left, int) else (right, left)
        return _count(times) * shallow_size(repeated) if isinstance(repeated, Sequence) else 0
    if operator == "%" and isinstance(left, str | bytes):
        if isinstance(right, dict):
            return _printf(left, **{str(key): value for key, value in right.items()})
        return _printf(left, *(right if isinstance(right, tuple) else [right]))
    return _hashed(left, right) if operator == "-" else size


def _translated(text: Sequence[Any], table: object, *_: object, **__: object) -> int:
    entries = list(table.values()) if isinstance(table, dict) else table
    return (
        len(text) * max(map(_size, entries), default=0) if isinstance(entries, list | tuple) else 0
    )


def _expanded(text: str | bytes, tabsize: object = 8) -> int:
    return (text.count("\t") if isinstance(text, str) else text.count(b"\t")) * _count(tabsize)


def _batched(value: object, linecount: object, fill_with: object = None) -> int:
    return 0 if fill_with is None else ITEM * _count(linecount)


def _tags(value: object) -> int:
    return str(value).count("<") * _size(value) // 1024


FILTERS: dict[str, Callable[..., int]] = {
    "batch": _batched,
    "center": _padded,
    "format": _printf,
    "indent": _indented,
    "join": _joined,
    "pprint": lambda value: _size(value) ** 2 // 256,
    "replace": _replaced,
    "round": lambda _, precision=0, method=None: _count(precision) ** 2,
    "slice": lambda _, slices, fill_with=None: 8 * ITEM * _count(slices),
    "striptags": _tags,
    "sum": _summed,
    "trim": _searched,
    "urlize": lambda value, *more, **named: _size([value, more, named]) ** 2 // 16,
    "wordwrap": _wrapped,
}

METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    **dict.fromkeys(("strip", "lstrip", "rstrip"), _searched),
    **dict.fromkeys(("rfind", "rindex", "rpartition", "rsplit"), _searched),
    **dict.fromkeys(("encode", "decode"), _recoded),
    **dict.fromkeys(("dict", "Namespace", "fromkeys"), _hashed),
    "expandtabs": _expanded,
    "join": lambda separator, parts: _joined(parts, separator),
    "replace": _replaced,
    "striptags": _tags,
    "translate": _translated,
}
"""By name. The first argument is the object, and None for a function."""
