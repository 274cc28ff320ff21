"""The one way in which rewriting gives up."""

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


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusalError(reason)
