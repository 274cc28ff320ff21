"""Programs written against a release keep working, so a line of interface.txt never goes.

To add to the interface, run this file, and check that the diff has only new lines.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

from kvdecode import LLM, AsyncLLM, cli
from kvdecode.engine.engine import Engine
from kvdecode.server import create_app
from kvdecode.server.metrics import Metrics

PINNED = Path(__file__).with_name("interface.txt")
MODULES = [
    "kvdecode",
    "kvdecode.server",
    "kvdecode.integrations.lm_eval",
    "kvdecode.integrations.ray_data",
    "kvdecode.integrations.ray_serve",
]
MADE_BY_THE_LIBRARY = {"Completion", "Context", "Delta", "Engine", "Stats", "TokenLogprob"}
# Members of `llm.engine` that only kvdecode's own ways in use, and that no page describes.
INTERNAL = {"async_driver", "closed", "complete", "identity", "prompts", "score"}


def arguments(name, function):
    """A line for each, so that a new keyword is a new line, and a moved argument a changed one."""
    yield f"{name}()"
    given = [
        p
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "unknown")
    ]
    for place, parameter in enumerate(given):
        plain = parameter.replace(annotation=parameter.empty)
        where = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({where}{plain})"


def is_public(kind, attribute):
    if kind is Engine and attribute in INTERNAL:
        return False
    return attribute == "__enter__" or not attribute.startswith("_")


def members(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        return
    if kind.__name__ not in MADE_BY_THE_LIBRARY:
        yield from arguments(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for attribute, member in vars(kind).items():
        if not is_public(kind, attribute):
            continue
        if isinstance(member, property):
            yield f"{name}.{attribute}"
        elif inspect.isfunction(member):
            waits = "await " * inspect.iscoroutinefunction(member)
            yield from arguments(f"{waits}{name}.{attribute}", member)


def options(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from options(f"{name} {word}", inner)


def routes(app):
    """Each with the fields of its body."""
    yield from (f"{method} {route.path}" for route in app.routes for method in route.methods)
    document = app.openapi()
    for path, operations in document["paths"].items():
        if "post" in operations:
            reference = operations["post"]["requestBody"]["content"]["application/json"]["schema"]
            schema = document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]
            required = schema.get("required", ())
            for name in schema["properties"]:
                yield f"POST {path} {name}{' (required)' * (name in required)}"


def interface():
    lines = [*members("kvdecode.LLM.engine", Engine)]
    with LLM(PINNED.with_name("stored") / "0.1/bf16", device="cpu", threads=1) as llm:
        lines += routes(create_app(llm))
        for made in (llm, llm.context(), AsyncLLM(llm), llm.engine):
            public = (name for name in vars(made) if is_public(type(made), name))
            lines += (f"kvdecode.{type(made).__name__}.{name}" for name in public)
        lines += (f"GET /metrics {m.name} {m.type}" for m in Metrics(llm).registry.collect())
    lines += options("$ kvdecode", typer.main.get_command(cli._app))
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            describe = members if inspect.isclass(value) else arguments
            lines += describe(f"{module.__name__}.{name}", value)
    return set(lines)


def test_the_public_interface_is_the_pinned_one():
    pinned, present = set(PINNED.read_text().splitlines()), interface()
    assert not pinned - present, "These have gone or changed, which breaks users' programs."
    assert not present - pinned, "These are new. Make them private, or pin them for good."


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(interface())))
