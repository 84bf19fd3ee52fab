"""Convert live objects to a graph, without changing them.

The canonical path of a parameter, buffer or submodule is its ``state_dict`` path, even if an earlier
attribute refers to it. So a module tree is scanned once, and each value that could hold such a reference is
deferred until the scan ends. A typical layer holds none, and gets its node during the scan.
"""

import operator
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_cfg import make
from lightning_cfg.graph.handlers.libraries import serialize_kernel_function
from lightning_cfg.graph.handlers.modules import (
    BASE_ATTRIBUTES,
    ModuleClassInfo,
    get_member_roles,
    is_derived_attribute,
    list_recorded_attributes,
)
from lightning_cfg.graph.handlers.objects import get_slot_values
from lightning_cfg.graph.handlers.runtime_objects import get_runtime_code
from lightning_cfg.graph.handlers.tensors import (
    find_tensor_blocker,
    get_inline_values,
    get_tensor_attributes,
    get_tensor_spec,
)
from lightning_cfg.graph.node_writer import HANDLER_RESULT_TYPES, NodeWriter
from lightning_cfg.graph.nodes import (
    ATTRIBUTE,
    MAX_DEPTH,
    NEW,
    RAW_STATE,
    SLOT,
    SPECIAL,
    Graph,
    Node,
    NodePath,
    find_nodes,
    make_reference,
)
from lightning_cfg.params.wrappers import unwrap_module
from lightning_cfg.reflection import codes
from lightning_cfg.reflection.handler_results import Call, Omitted, Opaque
from lightning_cfg.reflection.module_classes import HOOK_ATTRIBUTES
from lightning_cfg.reflection.registry import PredicateDispatch, registry
from lightning_cfg.reflection.stored_names import get_main_module_name, get_qualified_name
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.plain_data import SCALAR_TYPES

_WEAK_TYPES = frozenset({weakref.ReferenceType, *weakref.ProxyTypes})
_FUNCTION_TYPES = (types.FunctionType, types.BuiltinFunctionType)
_MAX_CONSTANT_TUPLE_LENGTH = 16
_get_registries = operator.itemgetter("_parameters", "_buffers", "_modules")
_get_tensor_metadata = operator.attrgetter("dtype", "shape", "requires_grad")


@dataclass
class SerializedGraph:
    """A graph and the live objects behind it.

    Attributes:
        graph: The graph.
        data: The value of each blob node and, with ``weights``, of each tensor node, by path.
        symbols: The object behind each name in the graph.
        locations: The canonical path of each mutable object, and the object, by ``id``.
    """

    graph: Graph
    data: dict[NodePath, Any]
    symbols: dict[str, Any]
    locations: Mapping[int, tuple[NodePath, Any]]


@defer_garbage_collection()
def serialize(
    target: Any,
    handlers: PredicateDispatch = registry,
    *,
    external: bool = False,
    weights: bool = False,
    substitutes: Mapping[int, Any] | None = None,
    modes: Mapping[int, bool] | None = None,
) -> SerializedGraph:
    """Serialize any object. A value that cannot be rebuilt becomes an opaque node, and never raises.

    Args:
        target: The object.
        handlers: The user's handlers.
        external: Store large values in ``data`` instead of in nodes.
        weights: Store tensors in ``data``. A module that has a handler then also keeps its state, which is
            applied to the module that the handler's result builds.
        substitutes: Handler results that replace objects, by the object's ``id``.
        modes: Values that replace the ``training`` flags of modules, by the module's ``id``.
    """
    serializer = _Serializer(handlers, external, weights, substitutes or {}, modes or {})
    graph = Graph(serializer.visit(target, ()), get_main_module_name())
    return SerializedGraph(graph, serializer.data, serializer.symbols, serializer.locations)


class _Layout(NamedTuple):
    """The recorded attributes of the modules that have the same attribute names and no hooks."""

    names: tuple[str, ...]
    get_values: Callable[[Any], tuple[Any, ...]]
    get_hooks: Callable[[Any], tuple[Any, ...]]


@dataclass
class _PendingModule:
    """A scanned module that has deferred values.

    ``keys``, ``roles``, ``values`` and ``children`` are parallel. A deferred child is None or pending.
    """

    module: nn.Module
    path: NodePath
    name: str
    keys: tuple[str, ...]
    roles: str
    values: tuple[Any, ...]
    children: tuple[Any, ...]

    def __bool__(self) -> bool:
        return False  # So that `all(children)` tests whether every child is a node.


class _Serializer(NodeWriter):
    def __init__(
        self,
        handlers: PredicateDispatch,
        external: bool,
        weights: bool,
        substitutes: Mapping[int, Any],
        modes: Mapping[int, bool],
    ) -> None:
        super().__init__(external)
        self._handlers = handlers
        self._has_handlers = bool(handlers.handlers)
        self._weights = weights
        self._substitutes = substitutes
        self._modes = modes
        self._handled_module_count = 0  # The enclosing modules that a user's handler builds.
        self._class_infos: dict[type, tuple[ModuleClassInfo, str | None]] = {}
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._parameter_nodes: dict[tuple[Any, ...], Node] = {}
        self._constant_nodes: dict[int, Node] = {}
        self._constants: list[Any] = []  # Prevents the reuse of their ids.

    def visit(self, target: Any, path: NodePath, is_result: bool = False) -> Node:
        cls = type(target)
        if cls in SCALAR_TYPES:
            return self._make_value(target) if self._is_inline(target) else self._visit_builtin(target, path)
        if len(path) >= MAX_DEPTH:
            return self._make_opaque(get_qualified_name(cls), f"max_depth: {MAX_DEPTH}")
        if cls in _WEAK_TYPES:
            return self._visit_weak_reference(target, path)
        # `isinstance` reads `target.__class__`, which is slow for a transformers config.
        if is_module := issubclass(cls, nn.Module):
            target = unwrap_module(target)
        location = self.locations.get(id(target))
        if location is not None and location[0] != path:
            if location[0] in self._unfinished_calls:
                return self._make_opaque(get_qualified_name(cls), "argument_cycle")
            return self._make_node("ref", make_reference(path, location[0]))
        try:
            if id(target) in self._substitutes:
                return self._apply_handler(lambda _: self._substitutes[id(target)], target, path)
            is_offered = self._has_handlers and not is_result and cls not in HANDLER_RESULT_TYPES
            handler = self._handlers.find_handler(target) if is_offered else None
            if is_module and (self._weights or not handler):
                return self._complete_module(self._scan_module(target, path, handler and handler(target)))
            if handler:
                with self._enter_user_handler():
                    return self._apply_handler(handler, target, path)
            if issubclass(cls, torch.Tensor):
                return self._visit_tensor(target, path, is_registered=location is not None)
            return self._visit_builtin(target, path)
        except Exception as error:  # Raised by the object's own code, such as its `__reduce__`.
            return self._make_failure(target, error)

    def _make_failure(self, target: Any, error: Exception) -> Node:
        reason = f"reduce_failed: {type(error).__name__}: {error}"
        return self._make_opaque(get_qualified_name(type(target)), reason)

    def _visit_weak_reference(self, reference: Any, path: NodePath) -> Node:
        is_proxy = type(reference) is not weakref.ReferenceType
        referent = _get_proxy_referent(reference) if is_proxy else reference()
        if code := get_runtime_code(type(referent)):
            return self._visit_result(Omitted(code), path)
        if id(referent) not in self.locations:  # Nothing would keep the rebuilt referent alive.
            return self._make_opaque(get_qualified_name(type(reference)), "weak_referent")
        return self._visit_result(Call(make.weak, (referent, is_proxy)), path)

    def _visit_tensor(self, tensor: torch.Tensor, path: NodePath, is_registered: bool) -> Node:
        if not is_registered:
            self.locations[id(tensor)] = (path, tensor)
        if blocker := find_tensor_blocker(tensor):
            return self._make_opaque(get_qualified_name(type(tensor)), blocker)
        attributes = get_tensor_attributes(tensor)
        if self._weights:
            self.data[path] = tensor
        elif not is_registered:
            attributes = {**attributes, **get_inline_values(tensor)}
        return self._visit_items("tensor", str(get_tensor_spec(tensor)), attributes.items(), path)

    def _scan_module(self, module: Any, path: NodePath, handler_result: Any = None) -> Node | _PendingModule:
        """Assign canonical paths to ``module`` and its registered members, and defer all other objects.

        This runs for every module at every save, so its common path makes few calls.
        """
        self.locations[id(module)] = (path, module)
        info, name = self._class_infos.get(type(module)) or self._inspect_class(type(module))
        if name is None or (info.blocker and handler_result is None):
            opaque = Opaque(get_qualified_name(type(module)), info.blocker or "no_name")
            return self._visit_result(serialize_kernel_function(module) or opaque, path)
        special = {} if handler_result is None else {NEW: handler_result}
        try:
            state = info.read_state(module)
        except Exception as error:
            return self._make_failure(module, error)
        if type(state) is not dict or "_modules" not in state:
            if state is None or type(module).__setstate__ is nn.Module.__setstate__:
                return self._make_opaque(name, "custom_getstate")
            special[RAW_STATE] = state
            state = {key: value for key, value in vars(module).items() if key in BASE_ATTRIBUTES}

        keys, get_values, get_hooks = self._layouts.get(tuple(state)) or self._make_layout(state)
        if any(get_hooks(state)):
            keys = list_recorded_attributes(state)
            get_values = _make_getter(keys)
        values = get_values(state)
        if not self._modes.get(id(module), module.training):
            keys, values = ("training", *keys), (False, *values)
        roles = ATTRIBUTE * len(keys)
        if info.has_slots:
            slots = get_slot_values(module)
            keys, values, roles = (*keys, *slots), (*values, *slots.values()), roles + SLOT * len(slots)
        children: list[Any] = [*map(self._constant_nodes.get, map(id, values))]
        if not all(children):
            children = [*map(self._find_constant_node, values)]

        parameters, buffers, submodules = _get_registries(state)
        if parameters:
            self._scan_tensors(parameters, path, children)
        if buffers:
            self._scan_tensors(buffers, path, children)
        if submodules:
            self._scan_submodules(submodules, path, children)
        keys, roles = (*keys, *parameters, *buffers, *submodules), roles + get_member_roles(state)
        if not special and all(children):
            return self._make_node("module", name, keys, tuple(children), roles)
        values = (*special.values(), *values, *parameters.values(), *buffers.values(), *submodules.values())
        deferred_children = (*[None] * len(special), *children)
        roles = SPECIAL * len(special) + roles
        return _PendingModule(module, path, name, (*special, *keys), roles, values, deferred_children)

    def _scan_tensors(self, tensors: dict[str, Any], path: NodePath, children: list[Any]) -> None:
        """Append the node of each registered tensor to ``children``, or None to defer it."""
        for key, tensor in tensors.items():
            node = None
            if tensor is None:
                node = self._make_value(None)
            elif id(tensor) not in self.locations:
                tensor_path = (*path, key)
                self.locations[id(tensor)] = (tensor_path, tensor)
                node = self._find_tensor_node(tensor, tensor_path)
            children.append(node)

    def _scan_submodules(self, submodules: dict[str, Any], path: NodePath, children: list[Any]) -> None:
        """Append the scan result of each submodule to ``children``, or None to defer it."""
        for key, child in submodules.items():
            if child is not None and len(child.__dict__["_modules"]) == 1:
                child = unwrap_module(child)
            result = None
            if child is not None and id(child) not in self.locations:
                child_path = (*path, key)
                handler = self._handlers.find_handler(child) if self._has_handlers else None
                if (
                    len(child_path) >= MAX_DEPTH
                    or id(child) in self._substitutes
                    or (handler and not self._weights)
                ):
                    self.locations[id(child)] = (child_path, child)
                else:
                    try:
                        result = self._scan_module(child, child_path, handler and handler(child))
                    except Exception as error:
                        result = self._make_failure(child, error)
            children.append(result)

    def _complete_module(self, pending: Node | _PendingModule) -> Node:
        """Serialize the deferred values of a scanned module, and return its node."""
        if isinstance(pending, Node):
            return pending
        has_handler = pending.keys[0] == NEW and pending.roles[0] == SPECIAL
        self._module_depth += 1
        self._handled_module_count += has_handler
        keys, roles, children = [], "", []
        try:
            for key, role, value, child in zip(
                pending.keys, pending.roles, pending.values, pending.children, strict=True
            ):
                if role == ATTRIBUTE and child is None and is_derived_attribute(pending.module, key, value):
                    continue
                keys.append(key)
                roles += role
                if child is None:
                    children.append(self._visit_deferred(value, (*pending.path, key), role))
                else:
                    children.append(self._complete_module(child))
        finally:
            self._module_depth -= 1
            self._handled_module_count -= has_handler
        return self._make_node("module", pending.name, tuple(keys), tuple(children), roles)

    def _visit_deferred(self, value: Any, path: NodePath, role: str) -> Node:
        if role == SPECIAL and path[-1] == NEW:
            with self._enter_user_handler():
                return self._visit_result(value, path)
        node = self.visit(value, path)
        if role == ATTRIBUTE and self._handled_module_count and any(find_nodes(node, {"opaque"})):
            return self._make_node("omitted", codes.HANDLER_STATE)
        return node

    def _find_constant_node(self, value: Any) -> Node | None:
        """Return the node of a value that is the same at every path and refers to no object, or None."""
        if (node := self._constant_nodes.get(id(value))) is None:
            cls = type(value)
            if self._is_inline(value):
                node = self._make_value(value)
            elif self._has_handlers or id(value) in self._substitutes:
                return None
            elif (
                cls is tuple and len(value) <= _MAX_CONSTANT_TUPLE_LENGTH and all(map(self._is_inline, value))
            ):
                node = self._visit_builtin(value, ())
            elif cls in _FUNCTION_TYPES and (name := self._get_name(value)):
                node = self._make_node("symbol", name)
            else:
                return None
            self._constant_nodes[id(value)] = node
            self._constants.append(value)
        return node

    def _find_tensor_node(self, tensor: torch.Tensor, path: NodePath) -> Node | None:
        """Return the node of a registered tensor whose attributes are constants, or None."""
        cls = type(tensor)
        is_plain = (cls is nn.Parameter or cls is torch.Tensor) and not tensor._backward_hooks
        if not is_plain or self._has_handlers or id(tensor) in self._substitutes:
            return None
        try:
            cache_key = _get_tensor_metadata(tensor)
            if attributes := tensor.__dict__:  # transformers marks each tensor that it has initialized.
                cache_key += (*attributes, *map(self._find_constant_node, attributes.values()))
                if None in cache_key:
                    return None
            node = self._parameter_nodes.get(cache_key) if cls is nn.Parameter else None
            if node is None:
                node = self._visit_tensor(tensor, path, is_registered=True)
                if cls is nn.Parameter and node.kind == "tensor":
                    self._parameter_nodes[cache_key] = node
            elif self._weights:
                self.data[path] = tensor
        except RuntimeError:  # It has no shape or no storage, which `visit` reports.
            return None
        return node

    def _inspect_class(self, cls: type) -> tuple[ModuleClassInfo, str | None]:
        """Return the information and the stored name of a module class."""
        info = ModuleClassInfo.from_class(cls)
        return self._class_infos.setdefault(cls, (info, self._get_name(info.original_class)))

    def _make_layout(self, state: dict[str, Any]) -> _Layout:
        names = list_recorded_attributes(dict.fromkeys(state))
        hook_names = tuple(name for name in HOOK_ATTRIBUTES if name in state)
        return self._layouts.setdefault(
            tuple(state), _Layout(names, _make_getter(names), _make_getter(hook_names))
        )


def _make_getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that returns the items ``names`` of a dict as a tuple."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda state: tuple(map(state.__getitem__, names))


def _get_proxy_referent(proxy: Any) -> Any:
    try:
        return proxy.__repr__.__self__
    except (AttributeError, ReferenceError):
        return None
