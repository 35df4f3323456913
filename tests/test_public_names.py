"""The public names and their arguments, which every release must keep.

public_names.txt has a line for each. A line may be added, and a callable may gain an argument with
a default; nothing is ever taken away. `python tests/test_public_names.py` prints the present list.
"""

import ast
import importlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import fastlin
from fastlin._solvers import Report

PINNED = Path(__file__).with_name("public_names.txt")
#: Classes that only fastlin makes, so that their constructors are private.
RESULTS = {"Posterior", "Prediction", "Linearization", "Report", "Guard", "Verdict"}
RESULTS |= {"Comparison", "FreeEnergy", "Kernel", "Thresholds", "Scores", "Evaluation"}


def modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def arguments(function):
    """In order, without annotations, and with `...` for each default."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def assigned(owner):
    """The attributes that a class's methods set."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("fastlin")


def members(cls, listed):
    """Those from fastlin's own code, less what comes from a base that is in `listed`."""
    names = set()
    for owner in filter(is_ours, cls.__mro__):
        if owner is not cls and owner in listed:
            break
        names |= {*vars(owner), *inspect.get_annotations(owner), *assigned(owner)}
    for name in sorted(names):
        if not name.startswith("_") and not name.endswith("_request"):  # scikit-learn adds those
            value = getattr(cls, name, None)
            yield name + (arguments(value) if inspect.isfunction(value) else "")


def surface():
    first_seen = {}
    exported = [(m.__name__, n, getattr(m, n)) for m in modules(fastlin) for n in m.__all__]
    listed = {value for _, _, value in exported}
    for module, name, value in [*exported, ("fastlin.Posterior", "report", Report)]:
        path = f"{module}.{name}"
        if inspect.ismodule(value):
            yield path
        elif first_seen.setdefault(value, path) != path:
            yield f"{path} = {first_seen[value]}"
        elif not inspect.isclass(value):
            yield path + arguments(value)
        else:
            made_by_users = value.__name__ not in RESULTS and not issubclass(value, Exception)
            yield path + (arguments(value) if made_by_users else "")
            yield from (f"{path}.{member}" for member in members(value, listed))


def test_the_public_names_are_the_pinned_ones():
    present, pinned = set(surface()), set(PINNED.read_text().splitlines())
    assert sorted(pinned - present) == [], "gone or changed"
    assert sorted(present - pinned) == [], "new: make it private, or document and pin it"


def test_public_modules_define_nothing_outside_all():
    for module in modules(fastlin):
        tree = ast.parse(inspect.getsource(module))
        defined = {s.name for s in tree.body if isinstance(s, ast.FunctionDef | ast.ClassDef)}
        for statement in tree.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                defined |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        assert {name for name in defined if not name.startswith("_")} <= set(module.__all__)


if __name__ == "__main__":
    print(*surface(), sep="\n")
