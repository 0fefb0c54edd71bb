"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import jaxlogreg

ROOT = Path(jaxlogreg.__file__).parent
LAYERS = (
    *("backends", "matrices", "data", "inputs", "models", "optimization", "solvers", "diagnosis"),
    *("api", "model_selection", "stats", "comparison", "plot", "sklearn", "cli"),
)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def find_imports(nodes):
    """Yield the package's modules that the `from` statements among `nodes` import."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxlogreg."):
            parent = node.module.removeprefix("jaxlogreg.")
            for alias in node.names:
                yield f"{parent}.{alias.name}" if f"{parent}.{alias.name}" in MODULES else parent


def test_no_layer_imports_a_later_one():
    ranks = {layer: rank for rank, layer in enumerate(LAYERS)}
    violations = [
        (module, imported)
        for module, path in MODULES.items()
        for imported in find_imports(ast.walk(ast.parse(path.read_text())))
        if ranks.get(imported.split(".")[0], 0) > ranks.get(module.split(".")[0], len(ranks))
    ]
    assert violations == []


def test_imports_have_no_cycle():
    graph = {
        module: set(find_imports(ast.parse(path.read_text()).body))
        for module, path in MODULES.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)
