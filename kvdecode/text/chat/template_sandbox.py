"""Jinja's sandbox, which keeps a template from Python, made to keep it within a budget too.

Whatever repeats looks at the clock, whatever makes a value reports it, and whatever reads all of a
value measures it first. Nothing is computed while compiling, when there is no budget.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro, markup_join, str_join
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from kvdecode.text.chat import template_costs
from kvdecode.text.chat.template_budget import ITEM, budget

T = TypeVar("T")

_SHALLOW_FILTERS = {
    *("count", "d", "default", "first", "items", "last", "length", "list", "reverse"),
    *("map", "reject", "rejectattr", "select", "selectattr"),  # What these call is metered.
}
_DEEP_TESTS = {
    *("in", "==", "eq", "equalto", "!=", "ne", "lower", "upper", "filter", "test"),
    *(">", "gt", "greaterthan", ">=", "ge", "<", "lt", "lessthan", "<=", "le"),
}
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, finalize=_finalize, **options)
        del self.globals["lipsum"]
        plain: dict[str, Any] = self.filters | filters
        self.filters = {
            name: _metered(function, template_costs.FILTERS.get(name), name in _SHALLOW_FILTERS)
            for name, function in plain.items()
        } | {"<made>": _made, "<measured>": _measured, "<concatenated>": _concatenated}
        tests: dict[str, Any] = self.tests
        for name in _DEEP_TESTS:
            tests[name] = _metered(tests[name], None, False)
        for name in ("odd", "even", "divisibleby"):  # They apply % to anything, a string too.
            tests[name] = _metered(tests[name], _remainder, False)

    def bounded(self, source: str) -> jinja2.Template:
        return self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins all output with this, a macro's and a block's too."""
        current, kept, size = budget.get(), [], 0
        for piece in pieces:
            kept.append(piece)
            current.allow(size := size + len(piece) + 1)
        return current.made("".join(kept))

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) not in (str, int):
            _measured(argument)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        current = budget.get()
        if operator == "+":
            return current.made(left + right)
        current.allow(template_costs.operated(operator, left, right))
        return current.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = budget.get()
        current.tick()
        if not isinstance(function, Macro | LoopContext | jinja2.Undefined):
            args = tuple(map(_measured_whole, args))
            named = {key: _measured(kwargs[key]) for key in kwargs.keys() - _JINJA_KEYWORDS}
            current.allow(self._cost(getattr(function, "__wrapped__", function), args, named))
        return current.made(super().call(context, function, *args, **kwargs))

    def _cost(self, function: Any, args: tuple[Any, ...], named: dict[str, Any]) -> int:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if isinstance(owner, list | tuple | set):
            _measured(owner)
        if isinstance(owner, str) and name == "format":
            return template_costs.formatted(self, owner, args, named)
        if isinstance(owner, str) and name == "format_map" and args:
            return template_costs.formatted(self, owner, (), args[0])
        cost = template_costs.METHODS.get(name)
        return cost(owner, *args, **named) if cost else 0


class _Metering(NodeTransformer):
    """Routes through the budget what Jinja would compile to plain Python."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        tick = _through("<made>", nodes.Const(None, lineno=node.lineno))
        node.body.insert(0, nodes.ExprStmt(tick, lineno=node.lineno))
        if node.test is not None:
            node.test = _through("<made>", node.test)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("<concatenated>", nodes.List(node.nodes, lineno=node.lineno))

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _through("<made>", node) if isinstance(node.arg, nodes.Slice) else node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _through("<measured>", node.key)
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        sides: list[Any] = [node, *node.ops]
        if sum(not isinstance(side.expr, nodes.Const) for side in sides) > 1:
            for side in sides:
                side.expr = _through("<measured>", side.expr)
        return _through("<made>", node)


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _made(value: T) -> T:
    return budget.get().made(value)


def _measured(value: T) -> T:
    budget.get().size_of(value)
    return value


def _measured_whole(value: Any) -> Any:
    """An iterator has to be read to be measured."""
    return _measured(list(value) if _is_lazy(value) else value)


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, LoopContext)


def _remainder(value: object, num: object = 2) -> int:
    return template_costs.operated("%", value, num)


@jinja2.pass_eval_context
def _finalize(context: nodes.EvalContext, value: object) -> str:
    text = value if isinstance(value, str) else _made(str(_measured(value)))
    if context.autoescape:  # Jinja then makes a copy of its own.
        budget.get().made_unseen(len(text))
    return text


@jinja2.pass_eval_context
def _concatenated(context: nodes.EvalContext, parts: list[object]) -> str:
    current = budget.get()
    current.allow(sum(map(current.size_of, parts)))
    return current.made(markup_join(parts) if context.autoescape else str_join(parts))


def _metered(
    function: Callable[..., Any], cost: Callable[..., int] | None, is_shallow: bool
) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some a context of its own.

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        current = budget.get()
        unread = first + is_shallow
        args = (*args[:unread], *map(_measured_whole, args[unread:]))
        kwargs = {key: _measured_whole(value) for key, value in kwargs.items()}
        if cost is not None:
            current.allow(cost(*args[first:], **kwargs))
        result = function(*args, **kwargs)
        return _counted(result) if _is_lazy(result) else current.made(result)

    return run


def _counted(items: Iterator[T]) -> Iterator[T]:
    current = budget.get()
    for count, item in enumerate(items):
        current.allow(ITEM * count)
        yield current.made(item)
