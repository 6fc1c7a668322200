"""Imports point one way."""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

import lit_reason

ROOT = Path(lit_reason.__file__).parent
MODULES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
# A part may import only from the layers after its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"workflows"},
    {"serve", "compression"},
    {"predict"},
    {"preflight", "exporting"},
    {"module"},
    {"stored_config", "preparing"},
    {"config"},
    {"methods", "runs"},
    {"strategies", "evaluation"},
    {"callbacks", "llm"},
    {"step", "recipes"},
    {"sampling", "analysis"},
    {"data", "model", "rl"},
    {"tasks"},
    {"grading", "storage", "kernels", "client", "sandbox"},
    {"settings", "ranks"},
    {"records", "errors", "exiting", "seeds", "terminal", "progress", "__init__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def _imported(node, for_types=False):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
    elif for_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child, for_types)


@functools.cache
def imports(module):
    """All that it may import when it runs, inside functions too."""
    return set(_imported(ast.parse(MODULES[module].read_text("utf-8"))))


def part_of(module):
    return module.split(".")[1]


def test_imports_point_one_way():
    backwards = [
        (module, other)
        for module in MODULES
        for other in imports(module) & MODULES.keys()
        if part_of(other) != part_of(module) and DEPTH[part_of(other)] <= DEPTH[part_of(module)]
    ]
    assert not backwards


def circle(sources):
    """Modules that import each other, counting imports inside functions and for type checking; None if none do."""
    named = {module.removesuffix(".__init__"): ast.parse(source) for module, source in sources.items()}
    graph = {module: set(_imported(tree, for_types=True)) & named.keys() - {module} for module, tree in named.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]


def test_no_modules_import_each_other_in_a_circle():
    assert circle({module: path.read_text("utf-8") for module, path in MODULES.items()}) is None


@pytest.mark.parametrize("back", ["def f():\n    import p.a", "if TYPE_CHECKING:\n    from p import a"])
def test_a_hidden_circle_is_found(back):
    assert set(circle({"p.a": "from p.b import x", "p.b": "import p.c", "p.c": back})) == {"p.a", "p.b", "p.c"}


@pytest.mark.parametrize(
    ("part", "barred"),
    [
        ("grading", {"lightning", "torch", "transformers"}),
        ("tasks", {"lightning", "torch", "transformers"}),
        ("analysis", {"lightning", "torch", "transformers"}),
        ("rl", {"lightning"}),
        ("sampling", {"lightning"}),
        ("model", {"lightning"}),
        ("recipes", {"lightning", "torch", "transformers"}),
    ],
)
def test_a_part_does_not_reach_a_heavy_library_by_any_path(part, barred):
    reached, pending = set(), {module for module in MODULES if part_of(module) == part}
    assert pending
    while pending:
        reached |= pending
        pending = set().union(*map(imports, pending & MODULES.keys())) - reached
    assert not barred & {name.partition(".")[0] for name in reached}
