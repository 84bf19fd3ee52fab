"""Reproduce the function fingerprints of format 1 from today's source.

Format 1 hashed a code object's ``co_names`` and ``co_consts`` as the Python of that run compiled them. This
module derives both from the syntax tree, in the evaluation order of Python 3.10 to 3.13.
"""

import ast
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from lightning_cfg.reflection.bytecode import get_operations
from lightning_cfg.reflection.fingerprints import FunctionSyntax, find_syntax

_FOLDED_NODES = (ast.BinOp, ast.Constant, ast.Subscript, ast.Tuple, ast.UnaryOp)
_FOLDED_PARTS = (*_FOLDED_NODES, ast.Load, ast.operator, ast.unaryop)
_CONSTANT_OPERATION_COUNT = 3  # RESUME, one load and RETURN_VALUE.
_MIN_FOLDED_LIST_LENGTH = 3
_MAX_CONSTANT_KEY_COUNT = 16
_FIELD_ORDER: dict[type, tuple[str, ...]] = {
    ast.AnnAssign: ("value", "target"),
    ast.Assign: ("value", "targets"),
    ast.For: ("iter", "target", "body", "orelse"),
    ast.FunctionDef: ("decorator_list", "args"),
    ast.Lambda: ("args",),
    ast.NamedExpr: ("value", "target"),
    ast.arguments: ("defaults", "kw_defaults"),
    ast.comprehension: ("iter", "target", "ifs"),
}


def compute_format_1_addresses(candidates: Sequence[CodeType], minor_version: int) -> list[str | None]:
    """Return the ``which`` argument that format 1 stored for each of the same-name functions of one method.

    Args:
        candidates: The functions, in the order of their definition.
        minor_version: The minor version of the Python that wrote the file.

    Returns:
        ``"<hash> <position>/<count>"`` among the functions with an equal hash, or None without source.
    """
    hashes = [_compute_hash(code, minor_version) for code in candidates]
    return [
        value and f"{value} {hashes[: index + 1].count(value)}/{hashes.count(value)}"
        for index, value in enumerate(hashes)
    ]


def _compute_hash(code: CodeType, minor_version: int) -> str | None:
    if (syntax := find_syntax(code)) is None:
        return None
    collector = _Collector(code, syntax, inlines_comprehensions=minor_version >= 12)
    constants = [value for _, value in collector.constants if isinstance(value, int | float | str)]
    content = (code.co_varnames[: code.co_argcount], code.co_freevars, tuple(collector.names), constants)
    return hashlib.sha256(repr(content).encode()).hexdigest()[:8]


class _Collector(ast.NodeVisitor):
    """Collects the global and attribute names and the constants of one function, in order of first use."""

    def __init__(self, code: CodeType, syntax: FunctionSyntax, inlines_comprehensions: bool) -> None:
        self.names: dict[str, None] = {}
        self.constants: dict[tuple[type, Any], None] = {}
        self._code = code
        self._inlines_comprehensions = inlines_comprehensions
        self._variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._visit_all(syntax.body)

    def visit(self, node: ast.AST) -> None:
        if value := _fold_constant(node):
            self.constants[type(value[0]), value[0]] = None
        else:
            super().visit(node)

    def generic_visit(self, node: ast.AST) -> None:
        self._visit_all(*(getattr(node, name, None) for name in _FIELD_ORDER.get(type(node), node._fields)))

    def visit_Name(self, node: ast.Name) -> None:
        if node.id not in self._variables:
            self.names[node.id] = None

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.visit(node.value)
        is_mangled = node.attr not in self._code.co_names
        mangled_names = (name for name in self._code.co_names if is_mangled and name.endswith(node.attr))
        self.names[next(mangled_names, node.attr)] = None

    def visit_List(self, node: ast.List | ast.Set) -> None:
        if len(node.elts) < _MIN_FOLDED_LIST_LENGTH or not all(map(_fold_constant, node.elts)):
            self.generic_visit(node)

    visit_Set = visit_List

    def visit_Compare(self, node: ast.Compare) -> None:
        *operands, last = node.left, *node.comparators
        is_membership = isinstance(node.ops[-1], ast.In | ast.NotIn)
        self._visit_all(operands, _to_iterated_form(last) if is_membership else last)

    def visit_For(self, node: ast.For | ast.comprehension) -> None:
        self.generic_visit(type(node)(**{**vars(node), "iter": _to_iterated_form(node.iter)}))

    visit_comprehension = visit_For

    def visit_Dict(self, node: ast.Dict) -> None:
        has_constant_keys = 1 < len(node.keys) < _MAX_CONSTANT_KEY_COUNT and all(
            map(_fold_constant, node.keys)
        )
        for key, value in zip(node.keys, node.values, strict=True):
            self._visit_all(None if has_constant_keys else key, value)

    def visit_Call(self, node: ast.Call) -> None:
        self._visit_all(node.func, node.args)
        is_unpacking = any(isinstance(argument, ast.Starred) for argument in node.args)
        is_unpacking |= any(keyword.arg is None for keyword in node.keywords)
        # With unpacking, each run of keywords is compiled as a dict.
        names = [None, *(keyword.arg for keyword in node.keywords), None]
        for index, keyword in enumerate(node.keywords):
            if is_unpacking and keyword.arg and not (names[index] or names[index + 2]):
                self.visit(ast.Constant(keyword.arg))
            self.visit(keyword.value)

    def visit_GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp) -> None:
        if isinstance(node, ast.GeneratorExp) or not self._inlines_comprehensions:
            self.visit(_to_iterated_form(node.generators[0].iter))
        else:
            self._visit_all(node.generators, *(getattr(node, name, None) for name in ("elt", "key", "value")))

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp

    def _visit_all(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, list):
                self._visit_all(*value)
            elif isinstance(value, ast.AST):
                self.visit(value)


def _to_iterated_form(node: ast.expr) -> ast.expr:
    """Return the tuple that the compiler substitutes for a list or set that is only iterated."""
    return ast.Tuple(node.elts, ast.Load()) if isinstance(node, ast.List | ast.Set) else node


def _fold_constant(node: ast.AST | None) -> tuple[Any, ...]:
    """Return the value of an expression of literals in a 1-tuple, or ``()`` for any other node."""
    if isinstance(node, _FOLDED_NODES) and all(isinstance(part, _FOLDED_PARTS) for part in ast.walk(node)):
        # The compiler folds the expression, so it is a constant of the code and nothing is evaluated.
        with suppress(SyntaxError):
            tree = ast.fix_missing_locations(ast.Expression(node))
            operations = get_operations(compile(tree, "<constant>", "eval"))
            if len(operations) <= _CONSTANT_OPERATION_COUNT:
                return (operations[1].argument,)
    return ()
