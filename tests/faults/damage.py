"""Hypothesis strategies that damage a JSON document in one or two places."""

import copy

from hypothesis import strategies as st

_EDGES = [None, True, 0, 1, -1, 2, 33, 2**31, 2**63, 10**400, 1.0, 0.5, float("inf"), float("nan")]
_EDGES += ["", "a", "7", "\0", "\ud800", "../a", "a" * 300, [], [0], [[]], {}, {"a": "a"}]


def _places(value):
    """Every container and key in a document."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def damaged(draw, document):
    root = [copy.deepcopy(document)]
    for _ in range(draw(st.integers(1, 2))):
        holder, key = draw(st.sampled_from(list(_places(root))))
        how = draw(st.sampled_from(["replace", "replace", "replace", "rename", "remove"]))
        if how == "replace" or holder is root:
            holder[key] = copy.deepcopy(draw(st.sampled_from(_EDGES)))
        elif how == "rename" and isinstance(holder, dict):
            holder[f"{key}x"] = holder.pop(key)
        else:
            del holder[key]
    return root[0]
