"""Serialize small values of the standard library and of torch as the calls that create them."""

import argparse
import base64
import collections
import datetime
import decimal
import enum
import fractions
import logging
import pathlib
import re
import types
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lightning_cfg import make
from lightning_cfg.graph.handlers.objects import serialize_by_protocol
from lightning_cfg.graph.handlers.runtime_objects import get_owner_code
from lightning_cfg.graph.nodes import RAW_STATE, SPECIAL
from lightning_cfg.reflection import codes
from lightning_cfg.reflection.handler_results import Call, Instance, Member, Omitted, Symbol
from lightning_cfg.reflection.module_classes import is_runtime_hook
from lightning_cfg.reflection.omitted_value import OmittedValue
from lightning_cfg.reflection.registry import Handler
from lightning_cfg.reflection.stored_names import get_qualified_name


def omit_with_placeholder(path: str, code: str) -> Omitted:
    """Return the result that replaces the attribute at ``path`` with an ``OmittedValue``."""
    return Omitted(code, (Call(make.omitted_value, (path, code)),))


def _serialize_set(target: set[Any] | frozenset[Any]) -> Call:
    # Sorted, so that the same set gives the same document in every process.
    return Call(type(target), (sorted(target, key=repr),) if target else ())


def _serialize_ordered_dict(target: dict[Any, Any]) -> Call:
    # Hook tables have this type. A callback's hook keeps its key, because a handle may refer to it.
    items = {
        key: Omitted(codes.HOOK_OF + code, (make.no_hook,)) if (code := get_owner_code(value)) else value
        for key, value in target.items()
        if not is_runtime_hook(value)
    }
    return Call(collections.OrderedDict, (items,))


def _serialize_hook_handle(target: RemovableHandle) -> Instance:
    # A handle refers weakly to hook tables. A table that does not hold its hook is not recorded.
    main_table, *extra_tables = (
        table if (table := reference()) and target.id in table else None
        for reference in (target.hooks_dict_ref, *target.extra_dict_ref)
    )
    state = (main_table, target.id, tuple(filter(None, extra_tables)))
    return Instance(RemovableHandle, [Member(RAW_STATE, SPECIAL, state)])


def _serialize_path(target: pathlib.PurePath) -> Any:
    if type(target).__module__.partition(".")[0] != "pathlib":
        return serialize_by_protocol(target)
    return Call(pathlib.Path if isinstance(target, pathlib.Path) else type(target), (str(target),))


def _serialize_namespace(target: argparse.Namespace | types.SimpleNamespace) -> Call:
    return Call(type(target), kwargs=dict(vars(target)))


def _serialize_date_or_time(target: datetime.date | datetime.time) -> Any:
    zone = getattr(target, "tzinfo", None)
    if zone is not None and type(zone) is not datetime.timezone:
        return serialize_by_protocol(target)
    return Call(type(target).fromisoformat, (target.isoformat(),))


def _serialize_generator(target: torch.Generator) -> Call:
    return Call(make.generator, (str(target.device), bytes(target.get_state().tolist())))


def _serialize_by_arguments(target: Any) -> Call:
    return Call(type(target), tuple(target.__reduce__()[1]))


_HANDLER_BY_CLASS: dict[type, Handler] = {
    argparse.Namespace: _serialize_namespace,
    bytearray: lambda target: Call(bytearray, (bytes(target),)),
    bytes: lambda target: Call(make.from_base64, (base64.b64encode(target).decode(),)),
    collections.Counter: lambda target: Call(collections.Counter, (dict(target),)),
    collections.defaultdict: lambda target: Call(
        collections.defaultdict, (target.default_factory, dict(target))
    ),
    collections.deque: lambda target: Call(collections.deque, (list(target), target.maxlen)),
    collections.OrderedDict: _serialize_ordered_dict,
    complex: lambda target: Call(complex, (target.real, target.imag)),
    datetime.date: _serialize_date_or_time,
    datetime.datetime: _serialize_date_or_time,
    datetime.time: _serialize_date_or_time,
    datetime.timedelta: _serialize_by_arguments,
    decimal.Decimal: _serialize_by_arguments,
    # Only a dict with keys that are neither text nor integers reaches this handler.
    dict: lambda target: Call(dict, ([list(pair) for pair in target.items()],)),
    fractions.Fraction: _serialize_by_arguments,
    frozenset: _serialize_set,
    int: lambda target: Call(int, (hex(target), 16)),  # Only a very large integer.
    OmittedValue: lambda target: omit_with_placeholder(*target._arguments),
    range: _serialize_by_arguments,
    re.Pattern: lambda target: Call(re.compile, (target.pattern, target.flags)),
    RemovableHandle: _serialize_hook_handle,
    set: _serialize_set,
    slice: _serialize_by_arguments,
    torch.Generator: _serialize_generator,
    torch.Size: lambda target: Call(torch.Size, (list(target),)),
    torch.device: lambda target: Call(torch.device, (str(target),)),
    torch.dtype: Symbol,
    torch.layout: Symbol,
    torch.memory_format: Symbol,
    torch.qscheme: Symbol,
    types.EllipsisType: lambda target: Call(make.constant, ("builtins.Ellipsis",)),
    types.MappingProxyType: lambda target: Call(make.read_only, (dict(target),)),
    types.SimpleNamespace: _serialize_namespace,
}

EXACT_HANDLERS: dict[str, Handler] = {
    **{get_qualified_name(cls): handler for cls, handler in _HANDLER_BY_CLASS.items()},
    "builtins.frozendict": lambda target: Call(type(target), (dict(target),)),
}

INHERITED_HANDLERS: dict[str, Handler] = {
    get_qualified_name(enum.Enum): lambda target: Call(type(target), (target.value,)),
    get_qualified_name(logging.Logger): lambda target: Call(logging.getLogger, (target.name,)),
    get_qualified_name(pathlib.PurePath): _serialize_path,
}
