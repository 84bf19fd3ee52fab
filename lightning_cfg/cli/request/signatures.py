"""Read constructor signatures, and adapt config values to their parameters."""

import dataclasses
import enum
import inspect
import os
import pkgutil
from collections import abc
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints, is_typeddict

from torch import nn

from lightning_cfg.config.merging import AppendedList
from lightning_cfg.config.nodes import Node, from_plain
from lightning_cfg.integration.lightning_cli import resolve_parameters

_STRING_CONTAINERS = (Union, UnionType, list, tuple, set, abc.Sequence)
_DATA_CONTAINERS = (*_STRING_CONTAINERS, frozenset, dict, abc.Mapping, abc.MutableMapping, abc.Iterable)
_DATA_TYPES = (inspect.Parameter.empty, Any, ..., None, NoneType, bool, int, float, str)


class Parameter(NamedTuple):
    """A parameter's annotation and default. Either is ``inspect.Parameter.empty`` if it has none."""

    annotation: Any = inspect.Parameter.empty
    default: Any = inspect.Parameter.empty

    @property
    def is_string(self) -> bool:
        """Whether it accepts only strings, or lists of them. Without an annotation, the default decides."""
        is_untyped = self.annotation is inspect.Parameter.empty
        return _is_string_type(type(self.default) if is_untyped else self.annotation)

    @property
    def is_data(self) -> bool:
        """Whether jsonargparse never takes a string in its value for the name of a class or function."""
        return _is_data_type(self.annotation, frozenset())

    @property
    def is_dataclass(self) -> bool:
        """Whether it accepts a dataclass, whose fields a config can set separately."""
        return any(map(dataclasses.is_dataclass, (self.annotation, *get_args(self.annotation))))


def get_parameters(target: Any) -> dict[str, Parameter]:
    """Return the parameters that a config can set for a class, a function or the ``class_path`` of one.

    The result is empty for an invalid ``class_path``, which jsonargparse reports.
    """
    with suppress(ImportError, AttributeError, TypeError, ValueError):
        return {
            parameter.name: Parameter(parameter.annotation, parameter.default)
            for parameter in resolve_parameters(_find_class(target) if isinstance(target, str) else target)
            if parameter.kind not in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
            and not parameter.name.startswith("_")
        }
    return {}


def adapt_arguments(node: Node, target: Any = None) -> Node:
    """Adapt ``node`` to the parameters of ``target``, and of each class that it names.

    An unquoted scalar for a string parameter, such as ``no`` or ``1.10``, keeps its spelling. ``key+``
    appends to the parameter's default if no file sets the list.
    """
    if type(node.value) is list:
        return dataclasses.replace(node, value=[adapt_arguments(item) for item in node.value])
    if type(node.value) is not dict:
        return node
    if "class_path" in node.value:
        # jsonargparse rejects the null that clears a parent's arguments.
        spec = {key: child for key, child in node.value.items() if child.value is not None}
        if "init_args" in spec:
            spec["init_args"] = adapt_arguments(spec["init_args"], node.value["class_path"].value)
        return dataclasses.replace(node, value=spec)
    parameters = get_parameters(target) if target else {}
    arguments = {
        key: _adapt_value(child, parameters.get(key, Parameter())) for key, child in node.value.items()
    }
    return dataclasses.replace(node, value=arguments)


def _find_class(class_path: str) -> Any:
    """Import ``class_path``. A bare class name is searched among the imported ``nn.Module`` classes."""
    if "." in class_path:
        return pkgutil.resolve_name(class_path)
    classes = [nn.Module]
    for cls in classes:
        classes += type.__subclasses__(cls)
    (match,) = {cls for cls in classes if cls.__name__ == class_path}
    return match


def _adapt_value(node: Node, parameter: Parameter) -> Node:
    if isinstance(node, AppendedList) and isinstance(parameter.default, list | tuple):
        node = dataclasses.replace(node, value=[*from_plain(parameter.default, "default").value, *node.value])
    return _restore_spelling(node) if parameter.is_string else adapt_arguments(node)


def _restore_spelling(node: Node) -> Node:
    if type(node.value) is list:
        return dataclasses.replace(node, value=list(map(_restore_spelling, node.value)))
    if node.spelling is None or node.value is None:
        return node
    return dataclasses.replace(node, value=node.spelling)


def _is_string_type(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin is Literal:
        return all(type(choice) in (str, NoneType) for choice in get_args(annotation))
    if origin in _STRING_CONTAINERS:
        members = [member for member in get_args(annotation) if member not in (NoneType, ...)]
        return bool(members) and all(map(_is_string_type, members))
    return annotation is str or (inspect.isclass(annotation) and issubclass(annotation, os.PathLike))


def _is_data_type(annotation: Any, enclosing: frozenset[type]) -> bool:
    origin = get_origin(annotation) or annotation
    if origin is Literal or annotation in _DATA_TYPES:
        return True
    if origin in _DATA_CONTAINERS:
        return all(_is_data_type(member, enclosing) for member in get_args(annotation))
    if not inspect.isclass(annotation) or annotation in enclosing:
        return False
    if dataclasses.is_dataclass(annotation) or is_typeddict(annotation):
        with suppress(NameError):
            fields = get_type_hints(annotation).values()
            return all(_is_data_type(field, enclosing | {annotation}) for field in fields)
    return issubclass(annotation, enum.Enum | os.PathLike)
