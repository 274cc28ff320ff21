"""The stubs describe the compiled modules, which mypy cannot look into."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STUBS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("kvdecode/**/*.pyi"))


def declared(body):
    for node in body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name, node
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                yield name, node


def compare_parameters(stub, function):
    """pybind11 starts a docstring with the signature, and calls positional-only ones arg0..."""
    signature = function.__doc__.splitlines()[0]
    actual = [argument.arg for argument in ast.parse(f"def {signature}: ...").body[0].args.args]
    assert len(stub.args.posonlyargs + stub.args.args) == len(actual), signature
    assert [argument.arg for argument in stub.args.args] == actual[len(stub.args.posonlyargs) :]


def compare(body, actual):
    stubs = dict(declared(body))
    public = {name for name in vars(actual) if not name.startswith("_")}
    assert public <= stubs.keys()
    for name, stub in stubs.items():
        member = getattr(actual, name)
        if isinstance(stub, ast.ClassDef):
            compare(stub.body, member)
        elif inspect.isroutine(member) and (member.__doc__ or "").startswith(f"{name}("):
            compare_parameters(stub, member)


@pytest.mark.parametrize("path", STUBS)
def test_a_stub_has_the_modules_names_and_parameters(path):
    module = importlib.import_module(path.removesuffix(".pyi").replace("/", "."))
    compare(ast.parse((ROOT / path).read_text()).body, module)
