"""The default policy: what a file may do with a class or function that is not in ``trusted=``."""

import dataclasses
import enum
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import nn
from torch.distributions.utils import lazy_property

from lightning_cfg.graph.handlers.objects import get_slot_names, is_plain_dataclass, is_plain_named_tuple
from lightning_cfg.graph.nodes import ATTRIBUTE, ITEMS, NEW, RAW_STATE, SLOT, Node
from lightning_cfg.graph.trust.call_costs import get_cost_check
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.module_classes import find_module_blocker
from lightning_cfg.reflection.registry import registry
from lightning_cfg.reflection.stored_names import get_qualified_name, resolve_name

# The attributes that `functools.update_wrapper` sets.
_WRAPPER_ATTRIBUTES = frozenset({*functools.WRAPPER_ASSIGNMENTS, "__annotations__", "__wrapped__"})


def find_default_violation(node: Node, target: Any) -> str | None:
    """Return why ``node``, whose name resolves to ``target``, requires trust, or None if it does not."""
    if node.kind in ("module", "object"):
        return _find_state_violation(node, target)
    if node.kind == "function":
        is_allowed = allowlist.is_allowlisted(target) or _is_model_code(target, is_enclosing=True)
        return None if is_allowed else "contains an inner function that would run"
    if _is_value_class(target):
        return None
    if not (allowlist.is_allowlisted(target) or _is_model_code(target, is_enclosing=False)):
        return "would be called"
    if node.kind != "call" or get_cost_check(target) or _get_owner_class(target) in registry.classes:
        return None
    return "calling it could take any amount of time or memory"


def find_shadowed_method(cls: type, names: Iterable[str]) -> str | None:
    """Return the first of the attribute ``names`` that would replace a method of ``cls``."""
    for name in names:
        if name.startswith("__") and name.endswith("__") and name not in _WRAPPER_ATTRIBUTES:
            return name
        attribute = inspect.getattr_static(cls, name, None)
        if inspect.isroutine(attribute) and not isinstance(
            attribute, functools.cached_property | lazy_property
        ):
            return name
    return None


def _is_value_class(target: Any) -> bool:
    """Return whether ``target`` is a class that only stores its arguments or has a registered handler."""
    return isinstance(target, type) and (
        target in registry.classes
        or (issubclass(target, enum.Enum) and bool(target.__members__))
        or is_plain_named_tuple(target)
        or (is_plain_dataclass(target) and _is_inert(target))
    )


def _find_state_violation(node: Node, cls: type) -> str | None:
    if cls in registry.classes:
        return None
    setstate = getattr(cls, "__setstate__", None)
    if setstate is not None and not allowlist.is_safe_setstate(setstate):
        return "its own __setstate__ would run"
    if node.kind == "module":
        if (
            allowlist.is_torch_internal(cls)
            or find_module_blocker(cls)
            or hasattr(cls, "__del__")
            or node.get(RAW_STATE)
        ):
            return "is not a plain module"
    elif not (allowlist.is_restorable(cls) or _is_record_class(cls)):
        return "is not a module, a dataclass or a plain dict"
    elif node.get(NEW):
        return "would have its state set after a call created it"
    if unknown_slots := [
        key for key, _ in node.iter_role_items(SLOT) if key not in ("__dict__", *get_slot_names(cls))
    ]:
        return f"setting {unknown_slots[0]}, which is not a slot, could run a property"
    name = find_shadowed_method(
        cls, (key for key in _list_attribute_names(node) if key not in allowlist.PATCHED_METHODS)
    )
    return name and f"an attribute would replace its method {name}"


def _list_attribute_names(node: Node) -> list[str]:
    members = dict(node.iter_role_items(ATTRIBUTE + SLOT))
    instance_dict, items = members.get("__dict__"), node.get(ITEMS)
    if (
        instance_dict
        and items
        and (instance_dict.kind, instance_dict.head, items.kind) == ("ref", ".", "dict")
    ):  # `self.__dict__ = self`
        del members["__dict__"]
        members.update(items.items())
    return list(members)


def _is_record_class(cls: Any) -> bool:
    # A custom `__getitem__` can turn a stored string into an import or an attribute access.
    is_plain_dict = issubclass(cls, dict) and cls.__getitem__ in (dict.__getitem__, OrderedDict.__getitem__)
    return (is_plain_dict or dataclasses.is_dataclass(cls)) and _is_inert(cls)


def _is_inert(cls: type) -> bool:
    """Return whether an instance runs no finalizer, and is not a callable object of a framework."""
    return not hasattr(cls, "__del__") and not (
        allowlist.is_framework(cls) and any("__call__" in vars(base) for base in cls.__mro__)
    )


def _get_owner_class(function: Any) -> type | None:
    owner = resolve_name(get_qualified_name(function).rpartition(".")[0])
    return owner if isinstance(owner, type) else None


def _is_model_code(target: Any, *, is_enclosing: bool) -> bool:
    """Return whether ``target`` is a method of a module class that computes, rather than loads or saves."""
    if not isinstance(target, FunctionType):
        return False
    owner, name = _get_owner_class(target), get_qualified_name(target).rpartition(".")[2]
    if owner is None:
        return False
    if allowlist.is_framework(owner):
        is_model = issubclass(owner, nn.Module) or owner.__name__.endswith("Mixin")
        return (
            is_model
            and not allowlist.is_torch_internal(owner)
            and allowlist.is_model_method(name, is_enclosing=is_enclosing)
        )
    return issubclass(owner, nn.Module) and (is_enclosing or not name.startswith("__"))
