"""List the items of the plain Python objects that can hold parameters."""

import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from functools import partial
from types import MappingProxyType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

#: Returns the keys and values of a container.
type ItemReader = Callable[[Any], Iterable[tuple[object, object]]]

SCALAR_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None)})
SEQUENCE_TYPES = (list, tuple, deque, UserList)

# The objects of these packages, such as a Trainer, a dataset or an optimizer, are not part of a model.
_RUNTIME_PACKAGES = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "logging", "threading"}
)


def get_item_reader(cls: type) -> ItemReader | None:
    """Return the function that lists the items of a ``cls`` instance, or None if it is not traversed."""
    if issubclass(cls, dict | UserDict | MappingProxyType) or _is_frozendict(cls):
        return _read_mapping_items
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda value: zip(value._fields, value, strict=True)
    if any(base.__module__.partition(".")[0] in _RUNTIME_PACKAGES for base in cls.__mro__):
        return None
    if issubclass(cls, (*SEQUENCE_TYPES, set, frozenset)):
        return _read_sequence_items
    if issubclass(cls, partial):
        return lambda value: [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if cls is MethodType:
        return lambda value: [("__self__", value.__self__)]
    if issubclass(cls, SimpleNamespace) or dataclasses.is_dataclass(cls):
        return _make_attribute_reader(cls)
    is_dataset = hasattr(cls, "__getitem__") and hasattr(cls, "__len__")
    is_standard_library = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    if is_dataset or is_standard_library or issubclass(cls, type | ModuleType):
        return None
    return _make_attribute_reader(cls)


def _is_frozendict(cls: type) -> bool:
    # By name, because the GPU tests run on Python 3.12.
    return any((base.__module__, base.__name__) == ("builtins", "frozendict") for base in cls.__mro__)


def _read_mapping_items(mapping: Any) -> Iterable[tuple[object, object]]:
    return () if SCALAR_TYPES.issuperset(map(type, mapping.values())) else list(mapping.items())


def _read_sequence_items(sequence: Any) -> Iterable[tuple[object, object]]:
    return () if SCALAR_TYPES.issuperset(map(type, sequence)) else enumerate(list(sequence))


def _make_attribute_reader(cls: type) -> ItemReader:
    slot_names = [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and "__slots__" in vars(base)
    ]
    return lambda value: [
        *(vars(value).items() if cls.__dictoffset__ else ()),
        *((name, getattr(value, name, None)) for name in slot_names),
    ]
