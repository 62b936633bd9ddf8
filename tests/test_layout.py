"""What holds the layers apart, beside the import contract in pyproject.toml."""

import ast
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

import ulpfreeze

PACKAGE = Path(ulpfreeze.__file__).parent
PRIVATE = re.compile("_(?!_|replace$).*")  # a named tuple's `_replace` is public
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def private_names(tree):
    """The names that a module defines, and those that it takes from others."""
    defined, taken = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if own else taken).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            taken.update(alias.name for alias in node.names)
    return [{n for n in names if PRIVATE.fullmatch(n)} for names in (defined, taken)]


def trespasses(trees):
    layers, uses = defaultdict(set), []
    for path, tree in trees.items():
        defined, taken = private_names(tree)
        for name in defined:
            layers[name].add(path.parts[0])
        uses += [(path, name) for name in taken]
    return [(str(p), name) for p, name in uses if layers[name] and p.parts[0] not in layers[name]]


def test_no_layer_reads_anothers_private_names():
    assert trespasses(TREES) == []
    prying = {Path("ranks/prying.py"): ast.parse("tally._groups.clear()")}
    assert trespasses(TREES | prying) == [("ranks/prying.py", "_groups")]


def test_stack_frames_are_inspected_in_one_place():
    pattern = re.compile(r"_getframe|currentframe|f_back|f_locals|inspect\.stack")
    assert [str(p) for p, tree in TREES.items() if pattern.search(ast.unparse(tree))] == [
        "support/frames.py"
    ]


def public_callables():
    for module in (ulpfreeze, ulpfreeze.optim, ulpfreeze.analytic):
        for name in module.__all__:
            value = getattr(module, name)
            # These are only ever returned, or raised.
            made_for_users = name in (
                "InputError",
                "Prediction",
                "Trial",
                "Export",
                "Recording",
                "Histogram",
                "ProbeFreeze",
            )
            if callable(value) and not made_for_users and not hasattr(value, "_fields"):
                yield pytest.param(value, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("value", list(public_callables()))
def test_a_public_docstring_names_its_arguments_and_errors(value):
    arguments = [name for name in inspect.signature(value).parameters if name[0] != "_"]
    words = set(re.findall(r"\w+", value.__doc__))
    assert [name for name in [*arguments, "InputError"] if name not in words] == []
