"""Identify the code of a lambda or inner function by a hash that is the same in every Python version."""

import ast
import bisect
import dis
import functools
import hashlib
import linecache
import warnings
from collections.abc import Mapping
from types import CodeType
from typing import Any

from lightning_cfg.reflection.bytecode import get_operations, iter_nested_code

type FunctionSyntax = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef

SOURCE_PREFIX = "source:"
BYTECODE_PREFIX = "bytecode:"

# These fields do not affect what a function computes.
_IGNORED_FIELDS = frozenset({"annotation", "ctx", "kind", "returns", "type_comment"})


def compute_fingerprint(code: CodeType) -> str:
    """Return the fingerprint of the syntax tree of ``code``, or of its bytecode if there is no source.

    Comments, docstrings, annotations, formatting and line numbers do not affect it. Neither do the
    function's default values, which a graph stores.
    """
    syntax = find_syntax(code)
    if syntax is None:
        return compute_bytecode_fingerprint(code)
    parameters = {**vars(syntax.args), "defaults": [], "kw_defaults": []}
    content = [type(syntax).__name__, _dump_syntax(ast.arguments(**parameters)), _dump_syntax(syntax.body)]
    return SOURCE_PREFIX + _hash_content([*content, sorted(code.co_freevars)])


def compute_bytecode_fingerprint(code: CodeType) -> str:
    """Return a fingerprint that needs no source, and can differ between Python versions."""
    return BYTECODE_PREFIX + _hash_content(_dump_bytecode(code))


@functools.lru_cache(maxsize=4096)
def find_syntax(code: CodeType) -> FunctionSyntax | None:
    """Return the definition in the source file that compiles to ``code``, or None.

    The bytecode is compared, because the file may have been edited since it was imported.
    """
    linecache.checkcache(code.co_filename)
    candidates = _index_functions("".join(linecache.getlines(code.co_filename))).get(code.co_qualname, [])
    candidates = sorted(candidates, key=lambda candidate: candidate[0].co_firstlineno != code.co_firstlineno)
    bytecode = _dump_bytecode(code)
    return next((syntax for compiled, syntax in candidates if _dump_bytecode(compiled) == bytecode), None)


@functools.lru_cache(maxsize=8)
def _index_functions(source: str) -> Mapping[str, list[tuple[CodeType, FunctionSyntax]]]:
    """Compile ``source``, and return the code and syntax of each inner function by qualified name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    syntax_by_position = {
        (node.lineno, node.col_offset): node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef)
    }
    functions: dict[str, list[tuple[CodeType, FunctionSyntax]]] = {}
    for parent in iter_nested_code(module):
        if not any(isinstance(constant, CodeType) for constant in parent.co_consts):
            continue
        # The instruction that loads a function's code has the position of its definition.
        for _, code, instruction in get_operations(parent):
            position: Any = instruction.positions
            syntax = syntax_by_position.get((position.lineno, position.col_offset))
            if isinstance(code, CodeType) and syntax:
                functions.setdefault(code.co_qualname, []).append((code, syntax))
    return functions


def _dump_syntax(node: Any) -> Any:
    """Return nested lists without empty fields, so that a field added by a later Python has no effect."""
    if isinstance(node, ast.Constant):
        return _dump_constant(node.value)
    if isinstance(node, list):
        return [_dump_syntax(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return [type(node).__name__, *([name, _dump_syntax(value)] for name, value in sorted(fields) if value)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dump_bytecode(code: CodeType) -> list[Any]:
    operations = get_operations(code)
    offsets = [operation.instruction.offset for operation in operations]
    to_index = functools.partial(bisect.bisect_left, offsets)
    instructions = [
        [name, to_index(argument) if instruction.opcode in dis.hasjrel else _dump_constant(argument)]
        for name, argument, instruction in operations
    ]
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = [list(map(to_index, (entry.start, entry.end, entry.target))) for entry in entries]
    counts = [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & 0xFF]
    return [counts, code.co_varnames, code.co_freevars, instructions, handlers]


def _dump_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _dump_bytecode(value)
    if isinstance(value, frozenset):  # Its order depends on the hash seed.
        return sorted(map(ascii, value))
    return hex(value) if type(value) is int else ascii(value)


def _hash_content(content: Any) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
