"""Serialize instances of classes that have no handler, by the protocol of ``pickle`` and ``copy``."""

import collections
import copyreg
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from lightning_cfg import make
from lightning_cfg.graph.nodes import ATTRIBUTE, ITEMS, NEW, RAW_STATE, SLOT, SPECIAL
from lightning_cfg.reflection.handler_results import Call, Instance, Member, Symbol
from lightning_cfg.reflection.stored_names import cache_per_class

_PICKLE_PROTOCOL = 4


def is_plain_named_tuple(cls: type) -> bool:
    """Return whether ``cls`` is a named tuple whose constructor only stores its arguments."""
    owner = next((base for base in cls.__mro__ if "__new__" in vars(base)), object)
    return issubclass(cls, tuple) and "_fields" in vars(owner) and cls.__init__ is object.__init__


def is_plain_dataclass(cls: Any) -> bool:
    """Return whether ``cls`` is a dataclass whose constructor only stores its arguments."""
    code = getattr(cls.__init__, "__code__", None)
    return (
        "__dataclass_fields__" in vars(cls)
        and code is not None
        and code.co_filename == "<string>"  # The constructor is generated.
        and not hasattr(cls, "__post_init__")
        and (cls.__setattr__ is object.__setattr__ or cls.__dataclass_params__.frozen)
        and all(field.init for field in dataclasses.fields(cls))
    )


def is_copied_annotation(state: Mapping[str, Any], name: str) -> bool:
    """Return whether ``state[name]`` is the ``__annotate__`` function that ``update_wrapper`` copied.

    That function has no importable name. ``make`` copies it from ``__wrapped__`` again.
    """
    return name == "__annotate__" and state.get(name) is getattr(state.get("__wrapped__"), name, state)


def serialize_named_tuple(target: Any) -> Call:
    return Call(type(target), kwargs=target._asdict())


def serialize_dataclass(target: Any) -> Any:
    names = [field.name for field in dataclasses.fields(target)]
    if is_plain_dataclass(type(target)) and set(getattr(target, "__dict__", names)) == set(names):
        return Call(type(target), kwargs={name: getattr(target, name) for name in names})
    return serialize_by_protocol(target)


def serialize_dict_subclass(target: dict[Any, Any]) -> Instance:
    # The protocol would call the constructor of a subclass of OrderedDict or defaultdict.
    base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    attributes = getattr(target, "__dict__", {})
    if attributes is target:  # `self.__dict__ = self` makes each item an attribute.
        members = _make_members(SLOT, {"__dict__": target})
    else:
        members = _make_members(ATTRIBUTE, attributes) + _make_members(SLOT, get_slot_values(target))
    return Instance(type(target), [*members, Member(ITEMS, SPECIAL, dict(base.items(target)))])


def serialize_by_protocol(target: Any) -> Instance | Call | Symbol:
    """Return the handler result that is equivalent to the pickle of ``target``."""
    cls = type(target)
    reduce = copyreg.dispatch_table.get(cls)
    reduced: Any = reduce(target) if reduce else target.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # A global, such as a sentinel or a Cython function.
        return Symbol(target)
    factory, args = reduced[:2]
    state, items, entries = (*reduced[2:], None, None, None)[:3]
    members = _split_state(cls, state)
    if items is not None:
        members.append(Member(ITEMS, SPECIAL, list(items)))
    elif entries is not None:
        members.append(Member(ITEMS, SPECIAL, dict(entries)))
    if factory is copyreg.__newobj__:  # type: ignore[attr-defined]
        if len(args) == 1:
            return Instance(cls, members)
        factory = make.new
    call = Call(factory, args)
    return Instance(cls, [Member(NEW, SPECIAL, call), *members]) if members else call


def get_slot_values(target: Any) -> dict[str, Any]:
    """Return the value of each slot of ``target`` that is set."""
    return {name: getattr(target, name) for name in get_slot_names(type(target)) if hasattr(target, name)}


@cache_per_class
def get_slot_names(cls: type) -> list[str]:
    """Return the slots of ``cls`` and of its bases."""
    items = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, value in items if type(value) is types.MemberDescriptorType and name[:2] != "__"]


def _split_state(cls: type, state: Any) -> list[Member]:
    if state is None:
        return []
    if type(state) is dict and all(type(key) is str for key in state):
        return _make_members(ATTRIBUTE, state)
    if hasattr(cls, "__setstate__"):
        return [Member(RAW_STATE, SPECIAL, state)]
    attributes, slots = state
    return _make_members(ATTRIBUTE, attributes or {}) + _make_members(SLOT, slots)


def _make_members(role: str, state: dict[str, Any]) -> list[Member]:
    return [Member(name, role, state[name]) for name in state if not is_copied_annotation(state, name)]
