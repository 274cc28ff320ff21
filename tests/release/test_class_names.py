"""A search for a class's name finds one class."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "kvdecode"


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path.relative_to(SOURCE).as_posix())
    assert homes["LLM"] == ["llm.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
