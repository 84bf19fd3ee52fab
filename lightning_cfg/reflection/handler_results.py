"""The results that a handler returns to specify how an object is rebuilt."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Call:
    """Rebuild by calling ``target``. Equivalent to ``fdl.Config``, without importing Fiddle."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    partial: bool = False


@dataclass
class Composed:
    """Rebuild by passing ``data`` to the ``Decomposer`` of ``cls``."""

    cls: type
    data: Any


@dataclass
class Symbol:
    """Rebuild by resolving the name of ``target``."""

    target: Any


@dataclass
class InnerFunction:
    """Rebuild from the code inside the function ``outer``, with arguments for ``make.inner_function``."""

    outer: Any
    arguments: dict[str, Any]


class Member(NamedTuple):
    """One item of an object's state. The roles are defined in ``graph/nodes.py``."""

    key: str
    role: str
    value: Any


@dataclass
class Instance:
    """Rebuild by setting ``members`` on an uninitialized instance of ``cls``."""

    cls: type
    members: list[Member]


@dataclass
class Omitted:
    """Omit the object on purpose. ``replacement`` is empty, or holds the value that is stored instead."""

    code: str
    replacement: tuple[Any, ...] = ()


@dataclass
class Opaque:
    """Record that the object cannot be rebuilt. ``reason`` is a code of ``codes.format_blocker``."""

    type_name: str
    reason: str


@dataclass
class Buffer:
    """Store the one-dimensional ``uint8`` tensor ``data`` as a blob."""

    data: Any
