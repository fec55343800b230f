"""Whether a statement of the script's can be moved behind a library's import without a difference."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator

# Calls that only read, make a value or write to a log.
_FUNCTIONS = re.compile(
    r"print|open|int|float|str|bool|len|list|dict|set|tuple|frozenset|range|sorted|min|max|property"
    r"|(static|class)method|(dataclasses\.)?(dataclass|field)|(pathlib\.)?Path|(typing\.)?TypeVar"
    r"|(collections\.)?namedtuple|re\.compile|json\.(dumps?|loads?)|(logging\.)?getLogger"
    r"|time\.(time|monotonic|perf_counter)|(datetime\.)+now|os\.(getpid|getenv|getcwd|environ\.get|path\.\w+)"
)
_METHODS = re.compile(
    r"write|flush|close|read|read_text|strip|split|join|format|exists|resolve|absolute|touch"
)
_IMPORTS = (ast.Import, ast.ImportFrom)
_FUNCTION_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def is_inert(statement: ast.stmt, own_names: Collection[str]) -> bool:
    """`own_names` are those that the script's own code has defined so far."""
    for node in _executed(statement):
        if isinstance(node, (*_IMPORTS, ast.Raise, ast.While, ast.Delete, ast.AugAssign)):
            return False
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            return False
        called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
        if not all(_is_harmless(getattr(each, "func", each), own_names) for each in called):
            return False
    return True


def defined_by(statement: ast.stmt) -> list[str]:
    return [statement.name] if isinstance(statement, (ast.FunctionDef, ast.ClassDef)) else []


def is_never_run(statement: ast.stmt, is_main: bool) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    test = ast.unparse(statement.test)
    return test in ("TYPE_CHECKING", "typing.TYPE_CHECKING") or (
        not is_main and test == "__name__ == '__main__'"
    )


def _is_harmless(function: ast.expr, own_names: Collection[str]) -> bool:
    if any(isinstance(node, ast.Name) and node.id in own_names for node in ast.walk(function)):
        return False
    is_method = isinstance(function, ast.Attribute) and _METHODS.fullmatch(function.attr)
    return bool(is_method or _FUNCTIONS.fullmatch(ast.unparse(function)))


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """A function's body does not run as it is defined."""
    yield node
    parts = (
        [node.args, *getattr(node, "decorator_list", [])]
        if isinstance(node, _FUNCTION_DEFINITIONS)
        else ast.iter_child_nodes(node)
    )
    for part in parts:
        yield from _executed(part)
