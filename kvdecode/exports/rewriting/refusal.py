"""The one way in which rewriting gives up."""

import re

FAULTS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)
"""What Python and numpy raise over operands and shapes that no known decoder has."""


class RefusalError(Exception):
    """The export is to be run as it is. The message is a clause that says why."""


def lacks_memory(error: BaseException | None) -> bool:
    """Whether it comes of a lack of memory, which may not last."""
    if error is None:
        return False
    said = re.search("bad_alloc|failed to allocate|cannot allocate", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(said) or lacks_memory(error.__cause__)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusalError(reason)
