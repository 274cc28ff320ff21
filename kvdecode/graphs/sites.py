"""Where in a built graph an adapter can be added."""

from dataclasses import dataclass

FILE_NAME = "sites.json"


@dataclass(frozen=True, kw_only=True)
class Site:
    """A product or a lookup."""

    modules: dict[str, int]
    """The outputs of each that it fuses."""
    is_lookup: bool = False
    of_results: bool = False
    """It has only the tokens whose logits are wanted."""

    stage: int = 0
    """On the CPU."""
    gated: bool = False

    input: str = ""
    """On a GPU."""
    output: str = ""
    dtype: str = ""
    factor: float = 1.0
    """The output is the product times this."""
