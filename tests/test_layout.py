"""The source has no circles of imports."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import kvgrove

PACKAGE = Path(kvgrove.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(path):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if name != "kvgrove._core":
                    yield name if name in MODULES else node.module


def test_no_modules_import_each_other():
    graph = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}

    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)  # Or CycleError.
