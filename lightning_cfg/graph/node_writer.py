"""Convert containers and handler results to nodes."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_cfg import make
from lightning_cfg.graph.handlers.arrays import is_large_array, serialize_large_array
from lightning_cfg.graph.handlers.objects import serialize_by_protocol
from lightning_cfg.graph.handlers.runtime_objects import is_small_frame
from lightning_cfg.graph.handlers.selection import select_builtin_handler
from lightning_cfg.graph.handlers.tensors import is_blob
from lightning_cfg.graph.nodes import NEW, Node, NodeInterner, NodePath, is_scalar
from lightning_cfg.reflection.blobs import BUFFER_TYPE
from lightning_cfg.reflection.handler_results import (
    Buffer,
    Call,
    Composed,
    InnerFunction,
    Instance,
    Omitted,
    Opaque,
    Symbol,
)
from lightning_cfg.reflection.registry import Handler
from lightning_cfg.reflection.stored_names import find_stored_name, get_qualified_name

HANDLER_RESULT_TYPES = frozenset({Buffer, Call, Composed, InnerFunction, Instance, Omitted, Opaque, Symbol})

_MAX_INLINE_TEXT_LENGTH = 2048


class NodeWriter(ABC):
    """The part of the serializer that handles everything but modules and tensors.

    Args:
        external: Whether large values become blob nodes.

    Attributes:
        data: The value of each blob node, by path.
        symbols: The object behind each stored name.
        locations: The canonical path of each serialized object, and the object, by ``id``. Holding the
            object prevents the reuse of its ``id``.
    """

    def __init__(self, external: bool) -> None:
        self.data: dict[NodePath, Any] = {}
        self.symbols: dict[str, Any] = {}
        self.locations: dict[int, tuple[NodePath, Any]] = {}
        interner = NodeInterner()
        self._make_node, self._make_value = interner.make_node, interner.make_value
        self._external = external
        self._unfinished_calls: set[NodePath] = set()
        # The number of enclosing modules, and that number at the innermost user's handler and plain object.
        self._module_depth = self._handler_depth = 0
        self._object_depth = -1
        self._names: dict[Any, str | None] = {}
        self._builtin_handlers: dict[tuple[type, bool], Handler] = {}

    @abstractmethod
    def visit(self, target: Any, path: NodePath, is_result: bool = False) -> Node:
        """Return the node for ``target``. If ``is_result``, no user's handler is applied to it again."""

    def _is_inline(self, value: Any) -> bool:
        """Return whether ``value`` is a scalar that the document itself holds."""
        if type(value) is str:
            return not self._external or len(value) <= _MAX_INLINE_TEXT_LENGTH
        return is_scalar(value)

    def _visit_builtin(self, target: Any, path: NodePath) -> Node:
        """Return the node for a container, or for an object that no user's handler accepts."""
        cls = type(target)
        if cls in (list, dict):
            self.locations[id(target)] = (path, target)
        if self._external and (cls is str or is_blob(target)):
            return self._make_blob(cls.__name__, target, path)
        if cls in (list, tuple):
            children = [self.visit(item, (*path, str(index))) for index, item in enumerate(target)]
            return self._make_node(cls.__name__, None, (), tuple(children))
        if cls is dict and _has_simple_keys(target):
            return self._visit_items("dict", None, target.items(), path)
        return self._apply_handler(self._select_handler(target), target, path)

    def _select_handler(self, target: Any) -> Handler:
        if type(target) in HANDLER_RESULT_TYPES:
            return lambda result: result
        if self._external and is_large_array(target):
            return serialize_large_array
        # In an object such as a normalizer, a small DataFrame holds fitted statistics and not a dataset.
        if self._object_depth == self._module_depth and is_small_frame(target):
            return serialize_by_protocol
        key = (type(target), self._module_depth > self._handler_depth)
        if key not in self._builtin_handlers:
            self._builtin_handlers[key] = select_builtin_handler(*key)
        return self._builtin_handlers[key]

    @contextmanager
    def _enter_user_handler(self) -> Iterator[None]:
        """Treat a Fiddle config as the object that it builds, down to the next module."""
        previous_depth, self._handler_depth = self._handler_depth, self._module_depth
        try:
            yield
        finally:
            self._handler_depth = previous_depth

    def _apply_handler(self, handler: Handler, target: Any, path: NodePath) -> Node:
        result = handler(target)
        is_declined = result is target and type(target) not in HANDLER_RESULT_TYPES
        if is_declined or isinstance(result, Symbol | Omitted | Opaque) or _is_immutable(target):
            return self._visit_result(result, path)
        self.locations[id(target)] = (path, target)
        if isinstance(result, Instance) and all(member.key != NEW for member in result.members):
            return self._visit_result(result, path)
        self._unfinished_calls.add(path)
        try:
            return self._visit_result(result, path)
        finally:
            self._unfinished_calls.discard(path)

    def _visit_result(self, result: Any, path: NodePath) -> Node:
        """Return the node for the return value of a handler."""
        match result:
            case Call(target, args, kwargs, partial=True) if self._get_name(target) is None:
                return self._visit_result(Call(make.partial, (target, *args), kwargs), path)
            case Call(target, args, kwargs, partial):
                arguments = [*enumerate(args), *kwargs.items()]
                return self._visit_named("partial" if partial else "call", target, arguments, path)
            case Instance():
                return self._visit_instance(result, path)
            case Symbol(target):
                return self._visit_named("symbol", target, (), path)
            case InnerFunction(outer, keywords):
                return self._visit_named("function", outer, keywords.items(), path)
            case Composed(cls, data):
                return self._make_node("composed", self._get_name(cls), (), (self.visit(data, (*path, "0")),))
            case Buffer(data):
                return self._make_blob(BUFFER_TYPE, data, path)
            case Omitted(code) if not self._module_depth:  # A call must not receive None in its place.
                return self._make_opaque(code, "runtime_object")
            case Omitted(code, replacement):
                children = tuple(self.visit(value, (*path, "0")) for value in replacement)
                return self._make_node("omitted", code, (), children)
            case Opaque(type_name, reason):
                return self._make_opaque(type_name, reason)
        return self.visit(result, path, is_result=True)

    def _visit_instance(self, instance: Instance, path: NodePath) -> Node:
        items = [(member.key, member.value) for member in instance.members]
        roles = "".join(member.role for member in instance.members)
        previous_depth = self._object_depth
        if not issubclass(instance.cls, dict):
            self._object_depth = self._module_depth
        try:
            return self._visit_named("object", instance.cls, items, path, roles)
        finally:
            self._object_depth = previous_depth

    def _visit_named(
        self, kind: str, target: Any, items: Iterable[tuple[Any, Any]], path: NodePath, roles: str = ""
    ) -> Node:
        """Return a node whose head is the stored name of ``target``."""
        if (name := self._get_name(target)) is None:
            return self._make_opaque(
                get_qualified_name(target) or get_qualified_name(type(target)), "no_name"
            )
        return self._visit_items(kind, name, items, path, roles)

    def _visit_items(
        self, kind: str, head: Any, items: Iterable[tuple[Any, Any]], path: NodePath, roles: str = ""
    ) -> Node:
        keys, children = [], []
        for key, value in items:
            keys.append(key)
            children.append(self.visit(value, (*path, str(key))))
        return self._make_node(kind, head, tuple(keys), tuple(children), roles)

    def _get_name(self, target: Any) -> str | None:
        """Return the stored name of ``target``, or None if it has none that is unique in the graph."""
        if target not in self._names:
            # A local class has no importable name, but the caller of `load` can supply the class.
            name = find_stored_name(target) or (
                get_qualified_name(target) if isinstance(target, type) else ""
            )
            self._names[target] = name if name and self.symbols.setdefault(name, target) == target else None
        return self._names[target]

    def _make_opaque(self, type_name: str, reason: str) -> Node:
        return self._make_node("opaque", type_name, (), (self._make_value(reason),))

    def _make_blob(self, type_name: str, value: Any, path: NodePath) -> Node:
        self.data[path] = value
        return self._make_node("blob", f"{type_name}[{len(value)}]")


def _has_simple_keys(target: dict[Any, Any]) -> bool:
    """Return whether every key is a string or an integer, and is distinct as a path segment."""
    types = set(map(type, target))
    if int in types and not all(map(is_scalar, target)):
        return False
    return types <= {str, int} and (len(types) < 2 or len(set(map(str, target))) == len(target))


def _is_immutable(target: Any) -> bool:
    """Return whether ``target`` hashes by value, so that a copy is equivalent to a reference."""
    cls: Any = type(target)
    hashes_by_value = cls.__hash__ not in (None, object.__hash__) and not hasattr(target, "__dict__")
    return hashes_by_value or isinstance(target, enum.Enum)
