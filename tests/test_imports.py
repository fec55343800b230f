"""What the import contract in pyproject.toml cannot say."""

import ast
import graphlib
from pathlib import Path

import grimp

import hostprep


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("hostprep", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_the_runtime_assigns_within_no_subscript():
    """Python 3.9 refuses that, and neither ruff nor `feature_version` says so."""
    package = Path(hostprep.__file__).parent
    for path in (*package.glob("runtime/**/*.py"), *package.glob("protocol/*.py")):
        subscripts = (
            node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Subscript)
        )
        assert not any(isinstance(node.slice, ast.NamedExpr) for node in subscripts), path
