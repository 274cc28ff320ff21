"""`--prompt`: text with the names of columns in braces."""

import re
import unicodedata
from collections.abc import Sequence

from kvdecode.cli.batch.cells import as_text
from kvdecode.cli.batch.rows import InputRow
from kvdecode.errors import RequestError

# Not `str.format`, to which a dot, a colon or a bracket in a name is an operation.
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_DOUBLING = "For a brace itself, write {{ or }}."
_LISTED = 40


class Template:
    """Without a text, the prompt is the column called `prompt`."""

    def __init__(self, text: str | None) -> None:
        self._is_given = text is not None
        self._text = "{prompt}" if text is None else text
        self.names: list[str] = []
        for found in _BRACES.finditer(self._text):
            if found[1] and found[1].strip():
                self.names.append(found[1])
            elif found[0] not in ("{{", "}}"):
                raise RequestError(
                    f"--prompt has {found[0]!r} at character {found.start() + 1}, which names no "
                    f"column. {_DOUBLING}"
                )
        if not self.names:
            raise RequestError("--prompt names no column. Put one in braces, as in {review}.")
        self.columns: dict[str, str] = {}
        """The column that each name stands for, once it is bound."""

    def fits(self, columns: Sequence[str]) -> bool:
        return set(map(folded, self.names)) <= set(map(folded, columns))

    def bind(self, columns: Sequence[str], source: str) -> None:
        """Letter case, spaces and underscores count only where columns differ in nothing else."""
        for name in self.names:
            found = [name] if name in columns else [c for c in columns if folded(c) == folded(name)]
            if len(found) > 1:
                raise RequestError(
                    f"The column {name!r:.80} is ambiguous: {source} has {_listed(found)}. "
                    "Spell one exactly in --prompt."
                )
            if not found:
                raise RequestError(
                    f"{source} has no column {name!r:.80}. It has: {_listed(columns)}. "
                    + self._cure(columns)
                )
            self.columns[name] = found[0]

    def fill(self, row: InputRow) -> InputRow:
        """The request for a row of cells. It has no other field, so no column is a setting."""
        if isinstance(cells := row.content, str):
            return row
        if missing := [column for column in self.columns.values() if column not in cells]:
            reason = f"The row has no {missing[0]!r:.80}. It has: {_listed(list(cells))}."
            return InputRow(row.index, row.line, reason, RequestError(reason))
        if not self._is_given and isinstance(given := cells[self.columns["prompt"]], list):
            is_chat = any(isinstance(item, dict) for item in given)
            return InputRow(row.index, row.line, {"messages" if is_chat else "prompt": given})

        def piece(found: re.Match[str]) -> str:
            return as_text(cells[self.columns[found[1]]]) if found[1] else found[0][0]

        return InputRow(row.index, row.line, {"prompt": _BRACES.sub(piece, self._text)})

    def _cure(self, columns: Sequence[str]) -> str:
        if not self._is_given:
            return 'Say how to make a prompt from them, as with --prompt "Label: {NAME}".'
        cure = f"Correct --prompt. {_DOUBLING}"
        if [*columns] == ["prompt"]:  # as for a pipe, or Excel's "Unicode Text", which is a .txt
            cure += " If it is a table whose name does not say so, add --format csv or tsv."
        return cure


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(f"{name!r:.80}" for name in names[:_LISTED]) + rest or "none"
