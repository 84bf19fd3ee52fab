"""Create type expressions and tuple classes from stored arguments, without running a class's own code."""

import typing
from typing import Any

from lightning_cfg.errors import GraphError

_MAX_EXPRESSION_SIZE = 1000
_CONSTRUCTION_METHODS = frozenset({"__del__", "__init__", "__init_subclass__", "__new__"})


def is_typing_constant(target: Any) -> bool:
    """Return whether ``target`` is a construct such as ``Optional``, ``List``, ``Any`` or ``Sequence``."""
    if isinstance(target, type):
        is_abstract = target.__module__ == "collections.abc"
        return is_abstract or target in (typing.Any, typing.Union, type(None), object)
    return type(target).__module__ == "typing" and type(target).__name__ in (
        *("_CallableType", "_SpecialForm", "_SpecialGenericAlias", "_TupleType", "_TypedCacheSpecialForm"),
        *("ParamSpec", "TypeVar", "TypeVarTuple"),
    )


def check_type_expression(origin: Any, arguments: Any) -> None:
    """Raise ``GraphError`` unless ``origin[arguments]`` is a type expression of bounded size."""
    if not is_typing_constant(origin):
        owners = (base for base in getattr(origin, "__mro__", ()) if "__class_getitem__" in vars(base))
        is_generic = type(origin) is type or typing.Generic in getattr(origin, "__mro__", ())
        owner_module = next(owners, GraphError).__module__
        if not is_generic or owner_module not in (
            "builtins",
            "collections",
            "collections.abc",
            "re",
            "typing",
        ):
            raise GraphError(f"Expected a generic type to subscript, got a {type(origin).__name__}.")
    # Subscription hashes its arguments, and a file can share one argument any number of times.
    pending = [arguments]
    for _ in range(_MAX_EXPRESSION_SIZE):
        if not pending:
            return
        item = pending.pop()
        pending += item if isinstance(item, list | tuple) else typing.get_args(item)
    raise GraphError(f"A type expression has more than {_MAX_EXPRESSION_SIZE} parts, which is the limit.")


def is_tuple_with_mixins(bases: tuple[Any, ...]) -> bool:
    """Return whether ``bases`` are tuple classes, and mixins that take no part in construction."""
    if not all(type(base) is type for base in bases) or not any(issubclass(base, tuple) for base in bases):
        return False
    ancestors = {ancestor for base in bases for ancestor in base.__mro__} - {object, tuple}
    return all(
        _CONSTRUCTION_METHODS & vars(cls).keys() <= ({"__new__"} if "_fields" in vars(cls) else set())
        for cls in ancestors
    )
