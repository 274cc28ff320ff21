"""The arguments that an integration hands on to `LLM`."""

import inspect
from collections.abc import Iterable

from kvdecode.errors import RequestError
from kvdecode.llm import LLM


def check_names(names: Iterable[str]) -> None:
    known = [name for name in inspect.signature(LLM).parameters if name != "model"]
    for name in names:
        if name not in known:
            raise RequestError(
                f"There is no option {name!r}. Those of the model are: {', '.join(known)}."
            )
