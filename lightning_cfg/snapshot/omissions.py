"""Decide which of the values that a model accumulates during a run are training data, and omit those."""

import copy
import functools
import itertools
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from lightning_cfg.graph.handlers.modules import UNRECORDED_ATTRIBUTES
from lightning_cfg.graph.handlers.objects import serialize_by_protocol
from lightning_cfg.graph.handlers.runtime_objects import get_runtime_code, is_frame_class, is_small_frame
from lightning_cfg.graph.handlers.values import omit_with_placeholder
from lightning_cfg.integration.module_attributes import (
    HPARAMS_ATTRIBUTE,
    INITIAL_HPARAMS_ATTRIBUTE,
    TRAINER_ATTRIBUTES,
)
from lightning_cfg.params.traversal import iter_modules
from lightning_cfg.reflection import codes
from lightning_cfg.reflection.handler_results import Omitted
from lightning_cfg.reflection.stored_names import cache_per_class, get_mro_names, get_qualified_name
from lightning_cfg.snapshot.attribute_usage import AttributeUsage
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.plain_data import SCALAR_TYPES

#: The state of an attribute, or of a container inside one, when the run began.
type InitialState = Literal["absent", "none", "empty", "filled"]
#: The path of a module, the name of its attribute, and the keys below that.
type Location = tuple[Any, ...]
#: The modules of a model, by path.
type _Modules = dict[str, nn.Module]

_CONTAINER_TYPES = (list, dict, set, deque, tuple)
_SKIPPED_ATTRIBUTES = UNRECORDED_ATTRIBUTES | {INITIAL_HPARAMS_ATTRIBUTE, *TRAINER_ATTRIBUTES}
# Their layers fill containers with model state, such as the names of the merged adapters.
_STATEFUL_LIBRARIES = ("peft.", "torch.", "transformers.")
_IGNORED_TYPES = frozenset({bool, float, int, str})
_MAX_LOCATION_LENGTH = 4
_MAX_NESTED_ITEMS = 256


class _Member(NamedTuple):
    """A value in a module's state. ``names`` are the attribute names in ``location``."""

    location: Location
    names: tuple[str, ...]
    value: Any
    module: nn.Module


class OmissionTracker:
    """Tracks one model across Trainer calls, and finds its cached batches and step outputs."""

    def __init__(self) -> None:
        self._attribute_names: dict[str, tuple[str, ...]] = {}
        self._initial_states: dict[Location, InitialState] = {}
        self._omitted_states: dict[Location, InitialState] = {}
        self._object_ids: list[int] = []
        self._batch_sizes: set[int] = set()
        self._batch_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._model_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.is_running = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("_storages")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(OmissionTracker()), **state)

    @defer_garbage_collection()
    def begin_run(self, model: nn.Module) -> None:
        """Record the initial state of every attribute of ``model``."""
        modules = dict(iter_modules(model))
        self._record_initial_states(modules, _iter_members(modules))
        self.is_running = True

    def record_batch(self, batch: Any) -> None:
        """Remember the storage of each tensor in ``batch``, without keeping it alive."""
        for leaf in iter_leaves(batch, set()):
            if storage := _get_storage(leaf):
                self._batch_storages[id(storage)] = storage
                self._batch_sizes.update(leaf.shape[:1])

    def contains_batch(self, value: Any) -> bool:
        """Return whether ``value`` is or holds a view of a recorded batch."""
        leaves = iter_leaves(value, set()) if self._batch_storages else ()
        return any(type(leaf) is torch.Tensor and self._is_batch_tensor(leaf) for leaf in leaves)

    @defer_garbage_collection()
    def end_run(self, model: nn.Module) -> None:
        """Remember what the run has left in ``model``, so that later saves also omit it."""
        if self.is_running:
            self.is_running = False
            modules = dict(iter_modules(model))
            members = list(_iter_members(modules))
            substitutes = self._find_substitutes(modules, members)
            omitted = (item for item in members if isinstance(substitutes.get(id(item.value)), Omitted))
            self._omitted_states = {item.location: self._get_initial_state(item) for item in omitted}

    @defer_garbage_collection()
    def find_substitutes(self, model: nn.Module) -> dict[int, Any]:
        """Return the handler result for each value that is not serialized by its class, by ``id``."""
        modules = dict(iter_modules(model))
        members = list(_iter_members(modules))
        self._object_ids = _list_object_ids(modules, members)
        if not self.is_running:  # A value that was set outside a run is part of the model.
            self._record_initial_states(modules, members)
        return self._find_substitutes(modules, members)

    @defer_garbage_collection()
    def has_new_objects(self, model: nn.Module) -> bool:
        """Return whether a module or a non-scalar member differs from the last ``find_substitutes`` call."""
        modules = dict(iter_modules(model))
        return _list_object_ids(modules, _iter_members(modules)) != self._object_ids

    def _record_initial_states(self, modules: _Modules, members: Iterable[_Member]) -> None:
        self._attribute_names = {path: tuple(vars(module)) for path, module in modules.items()}
        self._initial_states = {}
        for location, _, value, _ in members:
            is_empty = issubclass(type(value), _CONTAINER_TYPES) and not _count_items(value)
            self._initial_states[location] = "none" if value is None else "empty" if is_empty else "filled"
            # A loader can yield views of a tensor that the model holds, such as the inputs of a kernel.
            if (storage := _get_storage(value)) and location not in self._omitted_states:
                self._model_storages[id(storage)] = storage
        self._initial_states.update(self._omitted_states)

    def _get_initial_state(self, member: _Member) -> InitialState:
        # A new item of a container that was in use, or a new module's attribute, is model state.
        if state := self._initial_states.get(member.location):
            return state
        path, name, *keys = member.location
        return "filled" if keys or name in self._attribute_names.get(path, (name,)) else "absent"

    def _find_substitutes(self, modules: _Modules, members: list[_Member]) -> dict[int, Any]:
        get_usage = functools.cache(lambda: _analyze_usage(modules, members))
        substitutes: dict[int, Any] = {}
        needed_ids: set[int] = set()
        for member in members:
            value, cls = member.value, type(member.value)
            if value is None:
                continue
            if get_runtime_code(cls):
                if result := _substitute_runtime_object(member, get_usage()):
                    substitutes[id(value)] = result
            elif cls is FunctionType:  # The function can read a captured container under any name.
                needed_ids.update(_iter_captured_ids(value))
            elif code := self._classify_value(member, get_usage):
                is_read = not _is_metric(type(member.module)) and _is_read(member, get_usage())
                if not is_read:
                    replacement = _make_replacement(value, self._get_initial_state(member))
                    substitutes.setdefault(id(value), Omitted(code, replacement))
                elif code == codes.CACHED_BATCH:
                    substitutes[id(value)] = omit_with_placeholder(_format_location(member), code)
                else:
                    needed_ids.add(id(value))
        return {
            key: result
            for key, result in substitutes.items()
            if key not in needed_ids or result.code == codes.CACHED_BATCH
        }

    def _classify_value(self, member: _Member, get_usage: Callable[[], AttributeUsage]) -> str | None:
        """Return the omission code if the value looks like training data, whether or not it is read."""
        value, initial_state = member.value, self._get_initial_state(member)
        # Only a rebinding replaces a tensor or tuple, so one that was there at the start can be a batch now.
        if initial_state == "filled" and type(value) not in (torch.Tensor, tuple):
            return None
        if any(value is buffer for buffer in member.module._buffers.values()):
            return None
        leaves = list(iter_leaves(value, set())) if initial_state != "filled" else _list_items(value)
        leaf_types = set(map(type, leaves))
        if any(issubclass(cls, nn.Module | nn.Parameter) for cls in leaf_types):
            return None
        tensors = [leaf for leaf in leaves if type(leaf) is torch.Tensor]
        if any(map(self._is_batch_tensor, tensors)):
            return codes.CACHED_BATCH
        if initial_state == "filled":
            return None
        is_per_sample = any(tensor.ndim and len(tensor) in self._batch_sizes for tensor in tensors)
        if not isinstance(value, _CONTAINER_TYPES) or isinstance(value, tuple):
            is_output = is_per_sample and isinstance(value, torch.Tensor | tuple)
            is_output = is_output and not get_usage().is_set_between_steps(member.names[-1])
        elif not _count_items(value):
            is_output = False
        elif type(member.module).__module__.startswith(_STATEFUL_LIBRARIES):
            is_output = bool(tensors)  # For example, the activations that a hook leaves on a layer.
        elif initial_state != "empty" and leaf_types <= {bool, int, float, type(None)}:
            is_output = False  # Numbers in a new attribute, such as thresholds, are settings.
        else:
            has_samples = is_per_sample or str in leaf_types
            is_output = has_samples or not get_usage().is_set_between_steps(member.names[-1])
        return codes.STEP_OUTPUTS if is_output else None

    def _is_batch_tensor(self, tensor: torch.Tensor) -> bool:
        storage = _get_storage(tensor)
        return id(storage) in self._batch_storages and id(storage) not in self._model_storages


def _substitute_runtime_object(member: _Member, usage: AttributeUsage) -> Any:
    """Return the handler result for a dataset or other runtime object, or None for the default one."""
    value = member.value
    is_read_by_forward = all(map(usage.is_read_by_forward, member.names))
    if is_frame_class(type(value)):
        if is_read_by_forward or (is_small_frame(value) and _is_read(member, usage)):
            return serialize_by_protocol(value)
        return Omitted(codes.DATASET)
    if is_read_by_forward and (code := get_runtime_code(type(value))) not in (codes.CALLBACK, codes.LOGGER):
        return omit_with_placeholder(_format_location(member), str(code))
    return None


def _is_read(member: _Member, usage: AttributeUsage) -> bool:
    # A user can call the methods of a helper object directly, so the names above it do not matter.
    return usage.is_read_by_inference(member.names[-1])


def _analyze_usage(modules: _Modules, members: list[_Member]) -> AttributeUsage:
    classes = set(map(type, modules.values()))
    classes.update(cls for cls in {type(member.value) for member in members} if _is_helper_class(cls))
    functions = [member.value for member in members if type(member.value) is FunctionType]
    return AttributeUsage(classes, functions)


def _list_object_ids(modules: _Modules, members: Iterable[_Member]) -> list[int]:
    return [*map(id, modules.values()), *(id(member.value) for member in members)]


def _iter_members(modules: _Modules) -> Iterator[_Member]:
    """Iterate over the attributes of all modules and two levels of their items, except numbers and text."""
    for path, module in modules.items():
        state = vars(module)
        for name in itertools.filterfalse(_SKIPPED_ATTRIBUTES.__contains__, state):
            if type(value := state[name]) not in _IGNORED_TYPES:
                member = _Member(
                    (path, name), ("hparams" if name == HPARAMS_ATTRIBUTE else name,), value, module
                )
                yield member
                if value is not None:
                    yield from _iter_nested_members(member)


def _iter_nested_members(parent: _Member) -> Iterator[_Member]:
    is_container = issubclass(type(parent.value), _CONTAINER_TYPES)
    if not is_container and not _is_helper_class(type(parent.value)):
        return
    items = parent.value if is_container else getattr(parent.value, "__dict__", {})
    if len(parent.location) < _MAX_LOCATION_LENGTH and _count_items(items) <= _MAX_NESTED_ITEMS:
        for key, value in _iter_items(items):
            if type(value) not in _IGNORED_TYPES and isinstance(key, str | int):
                names = (
                    parent.names
                    if is_container and parent.names != ("hparams",)
                    else (*parent.names, str(key))
                )
                member = _Member((*parent.location, key), names, value, parent.module)
                yield member
                yield from _iter_nested_members(member)


@cache_per_class
def _is_helper_class(cls: type) -> bool:
    """Return whether instances of ``cls`` are plain objects whose attributes can accumulate data."""
    is_foreign = get_qualified_name(cls).startswith(("builtins.", "weakref.", *_STATEFUL_LIBRARIES))
    return not (is_foreign or get_runtime_code(cls) or issubclass(cls, (nn.Module, type, *_CONTAINER_TYPES)))


@cache_per_class
def _is_metric(cls: type) -> bool:
    return "torchmetrics.metric.Metric" in get_mro_names(cls)


def iter_leaves(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Iterate over the non-container values in ``value``, including those in a batch of a custom class."""
    if type(value) is torch.Tensor or type(value) in SCALAR_TYPES:
        yield value
    elif id(value) not in visited_ids:
        visited_ids.add(id(value))
        if issubclass(type(value), _CONTAINER_TYPES):
            items: Iterable[Any] = [item for _, item in _iter_items(value)]
        else:
            yield value
            has_items = _is_helper_class(type(value)) or issubclass(type(value), UserDict)
            items = getattr(value, "__dict__", {}).values() if has_items else ()
        for item in items:
            yield from iter_leaves(item, visited_ids)


@cache_per_class
def _get_container_base(cls: type) -> Any:
    """Return the built-in base, whose methods are safe to call, unlike the overrides of a subclass."""
    return next(base for base in _CONTAINER_TYPES if issubclass(cls, base))


def _count_items(container: Any) -> int:
    item_count: int = _get_container_base(type(container)).__len__(container)
    return item_count


def _iter_items(container: Any) -> Iterable[tuple[Any, Any]]:
    base = _get_container_base(type(container))
    return dict.items(container) if base is dict else enumerate(base.__iter__(container))


def _list_items(value: Any) -> list[Any]:
    return list(value[:_MAX_NESTED_ITEMS]) if type(value) is tuple else [value]


def _iter_captured_ids(function: FunctionType) -> Iterator[int]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield id(cell.cell_contents)


def _get_storage(value: Any) -> Any:
    """Return the storage of a dense tensor, or None. A storage without elements is false."""
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return value.untyped_storage() if is_dense else None


def _make_replacement(value: Any, initial_state: InitialState) -> tuple[Any, ...]:
    """Return the attribute's initial value in a 1-tuple, or ``()`` if that is absent or unknown."""
    if initial_state == "none":
        return (None,)
    if initial_state != "empty" or not isinstance(value, list | dict | set | deque):
        return ()
    empty = copy.copy(value)
    empty.clear()
    return (empty,)


def _format_location(member: _Member) -> str:
    return ".".join(map(str, member.location)).removeprefix(".")
