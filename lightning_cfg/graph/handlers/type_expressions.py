"""Serialize classes and type expressions such as ``int | None`` and ``list[int]``."""

import collections
import types
import typing
from typing import Any

from lightning_cfg import make
from lightning_cfg.graph.handlers.objects import is_plain_named_tuple
from lightning_cfg.reflection.generated_types import is_tuple_with_mixins
from lightning_cfg.reflection.handler_results import Call, Symbol
from lightning_cfg.reflection.registry import Handler
from lightning_cfg.reflection.stored_names import find_stored_name

# The entries that an empty class statement creates.
_EMPTY_CLASS_ENTRIES = frozenset(
    {"__dict__", "__doc__", "__firstlineno__", "__module__", "__static_attributes__", "__weakref__"}
)
_NAMED_TUPLE_ENTRIES = {
    *vars(collections.namedtuple("Empty", "")),
    *("__annotate_func__", "__annotations_cache__", "__classdictcell__", "__orig_bases__"),
    *_EMPTY_CLASS_ENTRIES,
}


def is_generated_tuple_class(cls: type) -> bool:
    """Return whether ``cls`` is a tuple class that has no importable name and no code of its own."""
    if type(cls) is not type or not issubclass(cls, tuple) or find_stored_name(cls):
        return False
    if "_fields" not in vars(cls):
        return vars(cls).keys() <= _EMPTY_CLASS_ENTRIES and is_tuple_with_mixins(cls.__bases__)
    return is_plain_named_tuple(cls) and vars(cls).keys() - set(vars(cls)["_fields"]) <= _NAMED_TUPLE_ENTRIES


def _serialize_class(cls: Any) -> Call | Symbol:
    if cls is types.NoneType:
        return Call(make.constant, ("types.NoneType",))
    if not is_generated_tuple_class(cls):
        return Symbol(cls)
    if "_fields" in vars(cls):
        return Call(make.named_tuple_class, (cls.__name__, cls._fields, tuple(cls._field_defaults.values())))
    return Call(make.tuple_subclass, (cls.__name__, cls.__bases__))


def _serialize_alias(alias: Any) -> Call:
    if type(alias).__module__ == "typing" and type(alias) is not types.UnionType:
        origin, arguments = alias.__reduce__()[1]  # Unlike `get_origin`, this keeps `List` apart from `list`.
    else:
        origin, arguments = typing.get_origin(alias), typing.get_args(alias)
    return Call(make.subscript, (origin, _simplify_arguments(arguments)))


def _simplify_arguments(argument: Any) -> Any:
    """Replace each ``NoneType`` and ``ForwardRef`` with the value that subscription converts to it."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_simplify_arguments, argument))
    if type(argument).__name__ == "ForwardRef":
        return argument.__forward_arg__
    return None if argument is types.NoneType else argument


HANDLERS: dict[str, Handler] = {
    "builtins.type": _serialize_class,
    "types.GenericAlias": _serialize_alias,
    "typing.Union": _serialize_alias,
    "typing._GenericAlias": _serialize_alias,
}
