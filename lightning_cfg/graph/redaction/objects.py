"""Removal of secrets from arbitrary objects, such as hyperparameters, without changing the originals.

An object is searched through ``__reduce_ex__``, so the search covers exactly what pickling it would store.
"""

import dataclasses
import enum
import types
from collections import OrderedDict, defaultdict
from typing import Any

from lightning_cfg.graph.redaction.names import Sensitivity, classify_items, classify_members
from lightning_cfg.graph.redaction.redactor import REDACTED, Redactor

_SCALAR_TYPES = (str, int, bytes)
_COLLECTION_TYPES = (list, tuple, set, frozenset)
_PLAIN_CONTAINER_TYPES = frozenset({*_COLLECTION_TYPES, dict, OrderedDict})
_ATOMIC_TYPES = (type(None), bool, float, type, enum.Enum, types.FunctionType, types.ModuleType)
_PICKLE_PROTOCOL = 4


def redact_object(target: Any, redactor: Redactor) -> Any:
    """Return ``target`` with its secrets redacted, and collect them in ``redactor``.

    Only the objects from which a secret is reachable are copied, with their types, sharing and cycles. All
    others are shared with ``target``, which itself is returned if it contains no secret.
    """
    return _ObjectRedaction(target, redactor).rebuild(target)


class _ObjectRedaction:
    """The objects that are reachable from a root, and the redacted copies of those that lead to a secret."""

    def __init__(self, root: Any, redactor: Redactor) -> None:
        # All by id. `_children` keeps the objects of each reduction alive, so no id is reused.
        self._children: dict[int, list[Any]] = {}
        self._parents: defaultdict[int, list[int]] = defaultdict(list)
        self._changed: set[int] = set()
        self._copies: dict[int, Any] = {}
        scalars = self._find_scalars(root)
        for sensitivity, value in scalars:
            redactor.collect_secrets(value, sensitivity)
        for (sensitivity, value), locations in scalars.items():
            redacted = redactor.redact_scalar(sensitivity, value)
            for parent_id, index in locations if redacted != value else ():
                # An object with several names is visited under each, and a sensitive name takes precedence.
                if self._children[parent_id][index] == value or sensitivity:
                    self._children[parent_id][index] = redacted.encode() if type(value) is bytes else redacted
                self._mark_changed(parent_id)

    def rebuild(self, value: Any) -> Any:
        """Return the redacted copy of ``value``, or ``value`` if no secret is reachable from it."""
        key = id(value)
        if key not in self._changed:
            return value
        if key in self._copies:
            return self._copies[key]
        children = map(self.rebuild, self._children[key])
        if type(value) is dict:
            self._copies[key] = {}
            self._copies[key].update(zip(children, children, strict=True))
        elif type(value) is list:
            self._copies[key] = []
            self._copies[key].extend(children)
        elif type(value) in _COLLECTION_TYPES:
            self._copies.setdefault(key, type(value)(children))
        else:
            constructor, arguments = next(children), next(children)
            try:
                if key not in self._copies:  # A cycle through the arguments may have built it.
                    self._copies[key] = constructor(*arguments)
                    _apply_state(self._copies[key], *children)
            except Exception:  # The class rejects the redacted state, so the whole object is replaced.
                self._copies[key] = REDACTED
        return self._copies[key]

    def _find_scalars(self, root: Any) -> dict[tuple[Sensitivity, Any], list[tuple[int, int]]]:
        """Return the parent's id and the index of each occurrence of a scalar, by sensitivity and value."""
        scalars = defaultdict(list)
        visited = set()
        pending = [(root, Sensitivity.NONE)]
        while pending:
            value, sensitivity = pending.pop()
            if (id(value), sensitivity) in visited:
                continue
            visited.add((id(value), sensitivity))
            if id(value) not in self._children:
                self._children[id(value)] = _list_children(value)
            children = self._children[id(value)]
            sensitivities = _classify_children(value, sensitivity, children)
            for index, (child, child_sensitivity) in enumerate(zip(children, sensitivities, strict=True)):
                if type(child) in _SCALAR_TYPES:
                    if child_sensitivity or type(child) is str:
                        scalars[child_sensitivity, child].append((id(value), index))
                elif _may_contain_secret(child):
                    self._parents[id(child)].append(id(value))
                    pending.append((child, child_sensitivity))
        return scalars

    def _mark_changed(self, key: int) -> None:
        pending = [key]
        while pending:
            if (key := pending.pop()) not in self._changed:
                self._changed.add(key)
                pending += self._parents[key]


def _may_contain_secret(value: Any) -> bool:
    if type(value) in _PLAIN_CONTAINER_TYPES:  # A module has a dozen empty hook dicts.
        return bool(value)
    return not isinstance(value, _ATOMIC_TYPES) and not hasattr(type(value), "__array__")


def _list_children(value: Any) -> list[Any]:
    """Return a dict's keys and values in alternation, a collection's items, or an object's reduction."""
    if type(value) is dict:
        return [child for item in value.items() for child in item]
    if type(value) in _COLLECTION_TYPES:
        return list(value)
    try:
        reduction = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # It cannot be pickled, so none of its state is stored.
        return []
    if isinstance(reduction, str):
        return []
    parts: list[Any] = [*reduction, None, None, None]
    constructor, arguments, state, list_items, dict_items = parts[:5]
    # Named tuples and dataclasses with slots are pickled without the names of their fields.
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        constructor, arguments = _make_record, (type(value), value._asdict())
    elif dataclasses.is_dataclass(value) and type(state) is list:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        constructor, arguments, state = _make_record, (type(value), fields), None
    return [constructor, arguments, state, list(list_items or ()), dict(dict_items or ())]


def _make_record(cls: Any, fields: dict[str, Any]) -> Any:
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    instance = object.__new__(cls)
    instance.__setstate__(list(fields.values()))
    return instance


def _classify_children(value: Any, sensitivity: Sensitivity, children: list[Any]) -> list[Sensitivity]:
    if type(value) is dict:
        members = classify_members(sensitivity, children[::2], children[1::2])
        return [child for member in members for child in (Sensitivity.NONE, member)]
    if type(value) in _COLLECTION_TYPES:
        return classify_items(sensitivity, children)
    # The constructor and its arguments define values such as paths, and have no names.
    return [Sensitivity.NONE if index < 2 else sensitivity for index in range(len(children))]


def _apply_state(instance: Any, state: Any, list_items: list[Any], dict_items: dict[Any, Any]) -> None:
    """Apply the last three parts of a reduction, as unpickling does."""
    if state is not None and hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, attribute in {**(attributes or {}), **slots}.items():
            object.__setattr__(instance, name, attribute)
    for item in list_items:
        instance.append(item)
    for key, item in dict_items.items():
        instance[key] = item
