"""Find the attributes of users' objects, and store those that have changed since a baseline."""

import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import filterfalse, islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.integration.trainer_objects import get_framework_attribute_names, is_framework_object
from lightning_cfg.resume.rng_state import is_generator
from lightning_cfg.resume.state_codec import (
    UnsupportedStateError,
    decode_state,
    encode_state,
    get_tensor_bytes,
    is_dense_tensor,
)
from lightning_cfg.utils.plain_data import SCALAR_TYPES

_SEQUENCE_TYPES = (list, tuple, set, frozenset, deque)
_GROWING_TYPES = (list, dict, set, deque)
_MAX_DEPTH = 6
_MAX_CONTAINER_ITEMS = 64
_MAX_NESTED_OBJECTS = 10_000
_MAX_HASHED_ITEMS = 100_000
_TENSOR_SAMPLE_SIZE = 4096
#: The number of items that a fingerprint reads from a container, by nesting depth.
_CONTAINER_SAMPLE_SIZES = (64, 8, 4, 2)
_LEAF_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor, np.ndarray)
_LOADER_ATTRIBUTES = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Libraries also come from the user site, the system site of a virtual environment, or `PYTHONPATH`.
_INSTALL_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})
_FRAMEWORK_PACKAGES = frozenset({"lightning", "lightning_fabric", "pytorch_lightning", "torch"})


class BatchDataError(UnsupportedStateError):
    """A value contains tensors or text of a batch."""


class Attribute(NamedTuple):
    """One attribute of an object, or one item of a container."""

    path: str
    owner: Any
    name: Any
    value: Any


def iter_attributes(roots: Mapping[str, Any], skipped_paths: Collection[str] = ()) -> Iterator[Attribute]:
    """Yield the attributes of ``roots``, except ``skipped_paths``, and of nested objects, breadth first."""
    queue = deque((path, root, 0) for path, root in roots.items() if path not in skipped_paths)
    visited = set(map(id, roots.values()))
    while queue:
        path, owner, depth = queue.popleft()
        for name, value in _get_members(owner):
            attribute = Attribute(f"{path}.{name}", owner, name, value)
            yield attribute
            if type(value) in SCALAR_TYPES or id(value) in visited or depth == _MAX_DEPTH:
                continue
            if len(visited) < len(roots) + _MAX_NESTED_OBJECTS and _has_members(value):
                visited.add(id(value))
                queue.append((attribute.path, value, depth + 1))


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Return the random number generators that ``roots`` hold, each under its shortest path."""
    paths: dict[int, tuple[str, Any]] = {}
    for path, _, _, value in iter_attributes(roots, _read_plain_layers(roots)):
        if type(value) not in SCALAR_TYPES and is_generator(value):
            paths.setdefault(id(value), (path, value))
    return dict(paths.values())


class AttributeTracker:
    """Captures the attributes that differ from their values at the tracker's construction.

    The attributes of a nested object count only if its class is the user's: restoring the internals of a
    library's object, such as a file or a client, would corrupt it.

    Args:
        get_roots: Returns the objects to track, by path.
        is_tracked: Returns whether a changed attribute is state, given its baseline value's fingerprint.
        redactor: Recognizes the secrets of the run. An attribute that contains one is not stored.
        check_value: Raises ``UnsupportedStateError`` for another attribute that must not be stored.
    """

    def __init__(
        self,
        get_roots: Callable[[], Mapping[str, Any]],
        is_tracked: Callable[[Attribute, Any], bool] = lambda attribute, baseline: True,
        redactor: Redactor | None = None,
        check_value: Callable[[Attribute], None] | None = None,
    ) -> None:
        self._get_roots = get_roots
        self._is_tracked = is_tracked
        self._redactor = redactor or Redactor()
        self._check_value = check_value
        roots = get_roots()
        #: Most modules are compared as a whole, and move to `_baseline` only when they change.
        self._plain_layers = _read_plain_layers(roots)
        self._baseline = {
            item.path: (id(item.value), _get_fingerprint(item.value)) for item in self._iter_roots(roots)
        }
        #: An attribute that returns to its baseline value still has to replace a value that was restored.
        self._changed_paths: set[str] = set()
        #: The reason for each changed attribute that the last capture could not encode, by path.
        self.unsupported: dict[str, str] = {}
        #: Whether the last capture omitted containers of step outputs, because one held batch data.
        self.has_lost_outputs = False

    def capture_state(self) -> dict[str, Any]:
        """Return the encoded value of each changed attribute, by path."""
        state, flag_paths, self.unsupported = {}, [], {}
        container_paths, batch_owners = [], set()
        for item in self._iter():
            baseline_id, baseline = self._baseline.get(item.path, (None, _ABSENT))
            is_changed = item.path in self._changed_paths or _get_fingerprint(item.value) != baseline
            if not is_changed or not self._is_tracked(item, baseline):
                continue
            if type(item.value) is str and self._contains_secret(item):  # The program sets it again.
                continue
            try:
                state[item.path] = {
                    "value": self._encode_value(item),
                    "in_place": id(item.value) == baseline_id,
                }
            except UnsupportedStateError as error:
                self.unsupported[item.path] = str(error)
                if isinstance(error, BatchDataError) and isinstance(item.value, _GROWING_TYPES):
                    batch_owners.add(item.path.rpartition(".")[0])
            if isinstance(item.value, _GROWING_TYPES):
                container_paths.append(item.path)
            if type(item.value) is bool:
                flag_paths.append(item.path)
        # Predictions without their targets would be misaligned after a resume.
        for path in container_paths:
            if path.rpartition(".")[0] in batch_owners and path in state:
                del state[path]
                self.unsupported[path] = "it may be aligned with a container of batch data"
        self.has_lost_outputs = bool(batch_owners)
        # A flag may say that its owner has created an object, which a resumed run then would not create.
        incomplete_owners = {path.rpartition(".")[0] for path in self.unsupported}
        for path in flag_paths:
            if path.rpartition(".")[0] in incomplete_owners:
                del state[path]
        self._changed_paths.update(state)
        return state

    def restore_state(
        self,
        state: Mapping[str, Any],
        device: torch.device | None = None,
        is_excluded: Callable[[str], bool] = lambda path: False,
    ) -> None:
        """Set the attributes in ``state`` whose owners exist and whose paths are not excluded."""
        roots = self._get_roots()
        packages = _get_root_packages(roots)
        # The paths come from a file, so they reach only what `capture_state` could have stored.
        owners = {
            item.path: item.value
            for item in iter_attributes(roots)
            if _has_members(item.value) and _is_user_object(item.value, packages)
        } | dict(roots)
        for path, entry in state.items():
            owner_path, _, name = path.rpartition(".")
            if owner_path in owners and _is_settable(owners[owner_path], name) and not is_excluded(path):
                _set_attribute(
                    owners[owner_path], name, decode_state(entry["value"], device), entry["in_place"]
                )
                self._changed_paths.add(path)

    def reset_numbers(self, excluded: Collection[str]) -> None:
        """Return each tracked number to its baseline value, except those at the ``excluded`` paths."""
        for item in list(self._iter()):
            _, baseline = self._baseline.get(item.path, (None, _ABSENT))
            if type(baseline) is int and item.path not in excluded and self._is_tracked(item, baseline):
                _set_attribute(item.owner, item.name, baseline, is_in_place=False)

    def _encode_value(self, attribute: Attribute) -> Any:
        if self._check_value is not None:
            self._check_value(attribute)
        encoded = encode_state(attribute.value)
        if self._contains_secret(attribute):
            raise UnsupportedStateError("it contains a secret")
        return encoded

    def _contains_secret(self, attribute: Attribute) -> bool:
        if not _contains_text(attribute.value):
            return False
        named_value = {attribute.name: _convert_to_lists(attribute.value)}
        return bool(self._redactor.redact_data(named_value) != named_value)

    def _iter(self) -> Iterator[Attribute]:
        """Iterate over the attributes that may have changed."""
        roots = self._get_roots()
        changed_owners = {path.rpartition(".")[0] for path in self._changed_paths}
        for path, attributes in list(self._plain_layers.items()):
            if path in changed_owners or _read_plain_attributes(roots.get(path)) != attributes:
                for name, value in self._plain_layers.pop(path).items():
                    self._baseline[f"{path}.{name}"] = id(value), _get_fingerprint(value)
        return self._iter_roots(roots)

    def _iter_roots(self, roots: Mapping[str, Any]) -> Iterator[Attribute]:
        root_ids = set(map(id, roots.values()))
        packages = set(map(_get_package, set(map(type, roots.values())))) - {"torch", "builtins"}
        for item in iter_attributes(roots, self._plain_layers):
            if type(item.name) is not str or (
                type(item.value) not in SCALAR_TYPES and is_generator(item.value)
            ):
                continue
            # Lightning, torch.compile and FSDP replace methods such as `forward` on the instance.
            if callable(item.value) and hasattr(type(item.owner), item.name):
                continue
            if id(item.owner) in root_ids or _is_user_object(item.owner, packages):
                yield item


class _Absent:
    """The fingerprint of an attribute that does not exist."""


_ABSENT = _Absent()


class ContainerFingerprint(NamedTuple):
    """The fingerprint of a collection, an array or a tensor."""

    length: int
    content: Any


def _get_fingerprint(value: Any, depth: int = 0) -> Any:
    """Return a value that changes when ``value`` does, in bounded time. Large containers are sampled."""
    if type(value) in SCALAR_TYPES:
        return value if value == value else "nan"
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return type(value), value.__qualname__
    if is_dense_tensor(value):
        version = None if value.numel() <= _TENSOR_SAMPLE_SIZE or value.is_inference() else value._version
        sample = bytes(get_tensor_bytes(_sample_elements(value.detach(), _TENSOR_SAMPLE_SIZE >> 2 * depth)))
        return ContainerFingerprint(value.numel(), (value.shape, value.dtype, version, hash(sample)))
    if isinstance(value, np.ndarray | np.generic):
        elements = _sample_elements(value, _MAX_HASHED_ITEMS)
        return ContainerFingerprint(int(value.size), (value.shape, hash(elements.tobytes())))
    if not isinstance(value, list | tuple | dict | set | deque) or depth == len(_CONTAINER_SAMPLE_SIZES):
        return type(value)
    items: Any = value.values() if isinstance(value, dict) else value
    if depth == 0 and len(items) <= _MAX_HASHED_ITEMS and SCALAR_TYPES.issuperset(map(type, items)):
        return ContainerFingerprint(len(items), hash(tuple(items)))
    size = _CONTAINER_SAMPLE_SIZES[depth]
    sampled = items[:: len(items) // size + 1] if isinstance(items, list) else islice(items, size)
    return ContainerFingerprint(len(items), [_get_fingerprint(item, depth + 1) for item in sampled])


def _sample_elements(array: Any, count: int) -> Any:
    """Return a strided view with about ``count`` elements, or with all of them if there are fewer."""
    for axis in range(array.ndim):
        excess = int(np.prod(array.shape)) // count
        if excess > 1:
            array = array[(slice(None),) * axis + (slice(None, None, excess),)]
    return array


def _read_plain_layers(roots: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the attributes, by path, of each module that has only immutable ones."""
    return {
        path: attributes
        for path, root in roots.items()
        if (attributes := _read_plain_attributes(root)) is not None
    }


def _read_plain_attributes(value: Any) -> dict[str, Any] | None:
    """Return the attributes of a module if they are all scalars or tuples of scalars, and otherwise None."""
    value_class: Any = type(value)
    if not issubclass(value_class, nn.Module) or (members := value.__dict__)["_non_persistent_buffers_set"]:
        return None
    attributes = {}
    for name in filterfalse(get_framework_attribute_names(value_class).__contains__, members):
        cls = type(member := members[name])
        if cls not in SCALAR_TYPES and not (cls is tuple and SCALAR_TYPES.issuperset(map(type, member))):
            return None
        attributes[name] = member
    return attributes


def _get_members(owner: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(owner, dict):
        return list(owner.items())
    if isinstance(owner, list | tuple):
        return list(enumerate(owner))
    members = getattr(owner, "__dict__", {})
    owner_class: Any = type(owner)
    if issubclass(owner_class, DataLoader):
        return [(name, members[name]) for name in _LOADER_ATTRIBUTES if name in members]
    names = sorted(members.keys() - get_framework_attribute_names(owner_class))
    is_module = issubclass(owner_class, nn.Module)
    if is_module and members["_forward_pre_hooks"]:
        # The hooks of pruning and weight normalization recompute an attribute from these parameters.
        names = [name for name in names if owner._parameters.keys().isdisjoint((f"{name}_orig", f"{name}_g"))]
    items = [(name, members[name]) for name in names]
    if is_module and (buffer_names := members["_non_persistent_buffers_set"]):
        items += [(name, owner._buffers.get(name)) for name in sorted(buffer_names)]
    return items


def _has_members(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return len(value) <= _MAX_CONTAINER_ITEMS
    is_leaf = isinstance(value, _LEAF_TYPES) or is_generator(value) or is_framework_object(value)
    return not is_leaf and hasattr(type(value), "__dict__")


def _is_user_object(owner: Any, packages: Collection[str]) -> bool:
    if isinstance(owner, dict | list | tuple):
        return False
    if isinstance(owner, Dataset | Sampler | types.SimpleNamespace):
        return True
    return _get_package(type(owner)) in packages or not _is_library_module(type(owner).__module__)


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


@functools.cache
def _is_library_module(module_name: str) -> bool:
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    package = module_name.partition(".")[0]
    return (
        package in sys.stdlib_module_names
        or package in _FRAMEWORK_PACKAGES
        or path.startswith(_LIBRARY_DIRECTORIES)
        or not _INSTALL_DIRECTORY_NAMES.isdisjoint(PurePath(path).parts)
    )


def _get_root_packages(roots: Mapping[str, Any]) -> set[str]:
    return {_get_package(type(root)) for root in roots.values()} - {"torch", "builtins"}


def _contains_text(value: Any) -> bool:
    if not isinstance(value, (dict, *_SEQUENCE_TYPES)):
        return type(value) is str
    items = value.values() if isinstance(value, dict) else value
    return not {int, float}.issuperset(map(type, items)) and any(map(_contains_text, items))


def _convert_to_lists(value: Any) -> Any:
    """Return ``value`` with lists instead of its sets and deques, which the redactor does not enter."""
    if isinstance(value, dict):
        return {key: _convert_to_lists(item) for key, item in value.items()}
    return list(map(_convert_to_lists, value)) if isinstance(value, _SEQUENCE_TYPES) else value


def _is_settable(owner: Any, name: str) -> bool:
    """Return False for the name of a method, or of an attribute that torch or Lightning manages."""
    if isinstance(owner, dict):
        return True
    owner_class: Any = type(owner)
    is_method = isinstance(getattr(owner_class, name, None), types.FunctionType)
    return not is_method and name not in get_framework_attribute_names(owner_class)


def _set_attribute(owner: Any, name: str, value: Any, is_in_place: bool) -> None:
    """Set an attribute. A value that training changed in place is restored in place, to keep its aliases."""
    members = owner if isinstance(owner, dict) else vars(owner)
    if isinstance(owner, nn.Module) and name in owner._buffers:
        members = owner._buffers
    current: Any = members.get(name)
    if is_in_place and type(current) is type(value):
        if isinstance(value, torch.Tensor | np.ndarray):
            if (current.shape, current.dtype) == (value.shape, value.dtype):
                # A broadcast or read-only view cannot be written, so it is replaced.
                with suppress(RuntimeError, ValueError), torch.no_grad():
                    current[...] = value
                    return
        elif isinstance(value, list | deque | dict | set):
            current.clear()
            (current.extend if isinstance(value, list | deque) else current.update)(value)
            return
    members[name] = value
