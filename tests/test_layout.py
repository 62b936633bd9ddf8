"""Rules for the source that the import contract in pyproject.toml cannot express."""

import ast
import importlib
import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import pytest

import ulpfreeze

PACKAGE = Path(ulpfreeze.__file__).parent
PRIVATE = re.compile("_(?!_|replace$|asdict$).*")  # those two are a named tuple's public methods
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def private_names(tree):
    """Return the private names that a module defines, and those that it uses from elsewhere."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if on_self else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
    return [{n for n in names if PRIVATE.fullmatch(n)} for names in (defined, used)]


def cross_layer_uses(trees):
    layers, uses = defaultdict(set), []
    for path, tree in trees.items():
        defined, used = private_names(tree)
        for name in defined:
            layers[name].add(path.parts[0])
        uses += [(path, name) for name in used]
    return [(str(p), name) for p, name in uses if layers[name] and p.parts[0] not in layers[name]]


def test_no_layer_reads_anothers_private_names():
    assert cross_layer_uses(TREES) == []
    violation = {Path("ranks/violation.py"): ast.parse("tally._groups.clear()")}
    assert cross_layer_uses(TREES | violation) == [("ranks/violation.py", "_groups")]


def test_stack_frames_are_inspected_in_one_place():
    pattern = re.compile(r"_getframe|currentframe|f_back|f_locals|inspect\.stack")
    assert [str(p) for p, tree in TREES.items() if pattern.search(ast.unparse(tree))] == [
        "support/frames.py"
    ]


# Users receive or catch instances of these classes, and never construct one.
NOT_CONSTRUCTED = {
    "Export",
    "Histogram",
    "InputError",
    "Prediction",
    "ProbeFreeze",
    "Recording",
    "Trial",
}
FRAMEWORKS = ("transformers", "lightning", "pytorch_lightning")


def package_of(value):
    return value.__module__.partition(".")[0]


def public_methods(cls):
    """Yield the public methods that ulpfreeze defines for a class, inherited ones included.

    A callback's hooks are skipped, since only its framework calls them.
    """
    hooks = {name for base in cls.__mro__ if package_of(base) in FRAMEWORKS for name in vars(base)}
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        if name.startswith("_") or name in hooks:
            continue
        owner = next(base for base in cls.__mro__ if name in vars(base))
        if package_of(owner) == "ulpfreeze":
            yield name, method


def public_callables(module):
    """Yield each name, its value, and whether its docstring must list InputError."""
    for name in module.__all__:
        value = getattr(module, name)
        is_named_tuple = hasattr(value, "_fields")
        if not callable(value) or is_named_tuple:
            continue
        if name not in NOT_CONSTRUCTED:
            yield name, value, True
        if inspect.isclass(value):
            for method_name, method in public_methods(value):
                yield f"{name}.{method_name}", method, "InputError" in inspect.getsource(method)


def docstring_problems(value, raises):
    """Return what the docstring lacks of the Google form, with Args, Returns and Raises."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    if not docstring:
        return ["no docstring"]
    sections = {
        heading: textwrap.dedent(body)
        for heading, body in re.findall(r"^(\w+):\n((?: {4}.*\n?)+)", docstring, re.MULTILINE)
    }
    signature = inspect.signature(value)
    arguments = [name for name in signature.parameters if name != "self" and name[0] != "_"]
    documented = re.findall(r"^\*{0,2}(\w+):\s+\S", sections.get("Args", ""), re.MULTILINE)
    problems = [f"Args lacks {name}" for name in arguments if name not in documented]

    # A function that takes **options may document each of them.
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        problems += [f"{name} is not an argument" for name in documented if name not in arguments]
    returns = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    if returns and not sections.keys() & {"Returns", "Yields"}:
        problems.append("no Returns")
    if raises and not re.search(r"^InputError:\s+\S", sections.get("Raises", ""), re.MULTILINE):
        problems.append("Raises lacks InputError")
    return problems


@pytest.mark.parametrize(
    "module", ["ulpfreeze", "ulpfreeze.analytic", "ulpfreeze.callbacks", "ulpfreeze.optim"]
)
def test_public_docstrings_have_args_returns_and_raises(module):
    problems = [
        f"{name}: {problem}"
        for name, value, raises in public_callables(importlib.import_module(module))
        for problem in docstring_problems(value, raises)
    ]
    assert not problems, "\n".join(problems)


def test_a_docstring_that_only_mentions_its_arguments_is_refused():
    def halve(x: float, rounding: str) -> float:
        """Halve `x`. Raises InputError for an unknown `rounding`.

        Args:
            x: A number. rounding: How to round.
            seed: Since removed.
        """

    assert docstring_problems(halve, raises=True) == [
        "Args lacks rounding",
        "seed is not an argument",
        "no Returns",
        "Raises lacks InputError",
    ]
