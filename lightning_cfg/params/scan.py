"""Build the tree of names for a model in memory, including its unregistered modules and parameters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn

from lightning_cfg.errors import ParameterError
from lightning_cfg.params.containers import SCALAR_TYPES, SEQUENCE_TYPES, ItemReader, get_item_reader
from lightning_cfg.params.frozen_method import FROZEN_ATTRIBUTE, METHOD_OVERRIDES
from lightning_cfg.params.tensor_sizes import has_packed_weights, iter_packed_weights
from lightning_cfg.params.traversal import iter_modules, visit_modules
from lightning_cfg.params.tree import ModelNode
from lightning_cfg.params.wrappers import strip_wrappers, unwrap_module
from lightning_cfg.utils.garbage_collection import defer_garbage_collection

type _CustomTraversal = Callable[[Any], Iterable[Any]]
type _Items = Iterable[tuple[object, object]]

# `_flat_weights` repeats an RNN's parameters. `_hparams_initial` is Lightning's deep copy of the
# hyperparameters, which may include a module.
_IGNORED_ATTRIBUTES = frozenset(
    {*vars(nn.Module()), "_flat_weights", "_hparams_initial", FROZEN_ATTRIBUTE, *METHOD_OVERRIDES}
)
_is_ignored_attribute = _IGNORED_ATTRIBUTES.__contains__

# The ids of the objects whose `traverse_params` is running. Such a method may request its default traversal.
_ACTIVE_TRAVERSALS: ContextVar[frozenset[int]] = ContextVar("active_traversals", default=frozenset())


@dataclass(slots=True)
class _ClassInfo:
    class_names: tuple[str, ...]
    custom_traversal: _CustomTraversal | None
    read_items: ItemReader | None


class _ClassCache(dict[type, _ClassInfo]):
    """Valid for one scan only, because a class may be modified or may refer to an instance."""

    def __missing__(self, cls: type) -> _ClassInfo:
        names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__[:-1]]
        is_module = issubclass(cls, nn.Module)
        if is_module:  # FSDP2 prepends its own classes to a module's MRO.
            names = [name for name in names if not name.startswith("torch.distributed.fsdp")]
        traversal = getattr(cls, "traverse_params", iter_packed_weights if has_packed_weights(cls) else None)
        info = self[cls] = _ClassInfo(tuple(names), traversal, None if is_module else get_item_reader(cls))
        return info


@dataclass(slots=True)
class _SearchPath:
    """The path to a plain value, which gets a node only if it contains a module or a parameter."""

    parent: "_SearchPath | None"
    key: object
    value: object
    node: ModelNode | None = None


class ModelScan:
    """The tree of a model, built in one pass without recursion.

    Registered children come first, so a parameter's first path is its ``state_dict`` key if it has one.
    A plain reference to a registered value adds no node.

    Attributes:
        root: The node of the model.
        parameter_nodes: The first node of each parameter.
        wrappers: The wrapper modules, which have no nodes.
    """

    @defer_garbage_collection()
    def __init__(self, model: object, recurse: bool = True) -> None:
        self.parameter_nodes: list[ModelNode] = []
        self.wrappers: list[nn.Module] = []
        self._model = model
        self._recurse = recurse
        self._classes = _ClassCache()
        self._nodes_by_id: dict[int, ModelNode] = {}
        self._search_paths_by_id: dict[int, _SearchPath] = {}
        self._modules_to_search: list[ModelNode] = []
        self._repeated_containers: list[tuple[_SearchPath, object, _SearchPath]] = []

        top = ModelNode("", ())
        self._search_items(top, [("", model)], registered=True)
        self.root = top.children[0] if top.children else top
        self.root.parent = None
        for node in self._modules_to_search:  # The list grows during the loop.
            items = [item for item in vars(node.value).items() if not _is_ignored_attribute(item[0])]
            self._search_items(node, items, registered=False)
        for parent, key, first in self._repeated_containers:
            if first.node is not None and not first.node.registered:
                self._create_nodes(parent, registered=False).add_alias(str(key), first.node)

    def release(self) -> None:
        """Remove the parent links, so that the tree is freed without the garbage collector."""
        for node in self.root.list_breadth_first():
            node.parent = None

    @cached_property
    def _registered_ids(self) -> set[int]:
        """The ids of the registered modules and parameters, including those that have no node."""
        entries = iter_modules(self._model) if isinstance(self._model, nn.Module) else ()
        return {id(value) for _, module in entries for value in (module, *module._parameters.values())}

    def _add_module(
        self, registered: bool, parent: ModelNode, name: str, module: nn.Module
    ) -> ModelNode | None:
        """Add a module and its parameters. Return its node if its submodules are to be added too."""
        if (module_id := id(module)) in self._nodes_by_id:
            self._add_alias(parent, name, self._nodes_by_id[module_id], registered)
            return None
        info = self._classes[type(module)]
        node = self._nodes_by_id[module_id] = ModelNode(
            name, info.class_names, parent, module, False, registered
        )
        if info.custom_traversal is not None and module_id not in _ACTIVE_TRAVERSALS.get():
            self._run_custom_traversal(node, info.custom_traversal)
            return None
        attributes = module.__dict__
        if parameters := attributes["_parameters"]:
            self._add_parameters(node, parameters.items(), registered)
        for key in filterfalse(_is_ignored_attribute, attributes):
            cls = type(value := attributes[key])
            if cls not in SCALAR_TYPES and not (cls is tuple and SCALAR_TYPES.issuperset(map(type, value))):
                self._modules_to_search.append(node)
                break
        return node if self._recurse else None

    def _add_parameters(
        self, parent: ModelNode, items: Iterable[tuple[str, Tensor | None]], registered: bool
    ) -> None:
        nodes_by_id = self._nodes_by_id
        for name, parameter in items:
            if (parameter_id := id(parameter)) in nodes_by_id:
                self._add_alias(parent, name, nodes_by_id[parameter_id], registered)
            elif parameter is not None:
                class_names = self._classes[type(parameter)].class_names
                node = nodes_by_id[parameter_id] = ModelNode(
                    name, class_names, parent, parameter, True, registered
                )
                self.parameter_nodes.append(node)

    def _add_alias(self, parent: ModelNode, name: str, original: ModelNode, registered: bool) -> None:
        if registered or not original.registered:
            parent.add_alias(name, original)

    def _search_items(self, owner: ModelNode, items: _Items, registered: bool) -> None:
        """Search plain values, depth first, for modules and parameters."""
        stack = [(_SearchPath(None, "", None, owner), iter(items))]
        while stack:
            parent, siblings = stack[-1]
            for key, value in siblings:
                if (cls := type(value)) in SCALAR_TYPES:
                    continue
                info = self._classes[cls]
                # A parameter that is made from a DTensor is one by `isinstance`, but not by its class.
                if issubclass(cls, nn.Module) or (
                    issubclass(cls, Tensor) and isinstance(value, nn.Parameter)
                ):
                    self._add_search_result(parent, str(key), value, registered)
                elif id(value) in self._search_paths_by_id:
                    self._repeated_containers.append((parent, key, self._search_paths_by_id[id(value)]))
                elif info.custom_traversal is not None and id(value) not in _ACTIVE_TRAVERSALS.get():
                    path = self._search_paths_by_id[id(value)] = _SearchPath(parent, key, value)
                    self._run_custom_traversal(self._create_nodes(path, registered), info.custom_traversal)
                elif info.read_items is not None:
                    path = self._search_paths_by_id[id(value)] = _SearchPath(parent, key, value)
                    if nested_items := info.read_items(value):
                        stack.append((path, iter(nested_items)))
                        break
            else:
                stack.pop()

    def _add_search_result(self, parent: _SearchPath, name: str, value: Any, registered: bool) -> None:
        is_module = isinstance(value, nn.Module)
        if is_module and not self._recurse and not (registered and value is self._model):
            return
        if not registered and self._is_reference(unwrap_module(value) if is_module else value):
            return
        parent_node = self._create_nodes(parent, registered)
        if is_module:
            visit_modules(value, name, parent_node, partial(self._add_module, registered), self.wrappers)
        else:
            self._add_parameters(parent_node, [(name, value)], registered)

    def _is_reference(self, value: object) -> bool:
        """Return whether ``value`` is registered elsewhere in the model, or is an ancestor of the model."""
        if (node := self._nodes_by_id.get(id(value))) is not None:
            return node.registered
        return id(value) in self._registered_ids or (
            isinstance(value, nn.Module)
            and any(module is self.root.value for _, module in iter_modules(value))
        )

    def _create_nodes(self, path: _SearchPath, registered: bool) -> ModelNode:
        """Create the missing nodes of the containers on ``path``, and return the last node."""
        missing = []
        while path.node is None and path.parent is not None:
            missing.append(path)
            path = path.parent
        node = path.node
        for segment in reversed(missing):
            class_names = self._classes[type(segment.value)].class_names
            node = segment.node = ModelNode(
                str(segment.key), class_names, node, segment.value, False, registered
            )
            if isinstance(segment.value, SEQUENCE_TYPES) and not hasattr(segment.value, "_fields"):
                node.length = len(segment.value)
        assert node is not None
        return node

    def _run_custom_traversal(self, node: ModelNode, traversal: _CustomTraversal) -> None:
        """Add the parameters that ``traversal`` yields for the node's value."""
        token = _ACTIVE_TRAVERSALS.set(_ACTIVE_TRAVERSALS.get() | {id(node.value)})
        try:
            items = list(traversal(node.value))
        finally:
            _ACTIVE_TRAVERSALS.reset(token)
        children: dict[tuple[ModelNode, str], ModelNode] = {}
        for item in items:
            if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Tensor)):
                raise ParameterError(
                    f"{node.class_name}.traverse_params() at {node.path or 'the root'} must yield "
                    f"(name, parameter) pairs, got a value of type {type(item).__name__}."
                )
            path, parameter = item
            *segments, name = strip_wrappers(str(path)).split(".")
            parent = node
            for segment in segments:
                if (parent, segment) not in children:
                    children[parent, segment] = self._add_path_segment(parent, segment)
                parent = children[parent, segment]
            self._add_parameters(parent, [(name, parameter)], node.registered)
            if traversal is not iter_packed_weights and isinstance(self._model, nn.Module):
                # Yielding a parameter does not register it.
                self._nodes_by_id[id(parameter)].registered = id(parameter) in self._registered_ids

    def _add_path_segment(self, parent: ModelNode, name: str) -> ModelNode:
        module = parent.value._modules.get(name) if isinstance(parent.value, nn.Module) else None
        if module is None:
            return ModelNode(name, (), parent)
        module = unwrap_module(module)
        return ModelNode(name, self._classes[type(module)].class_names, parent, module)


@contextmanager
def scan_model(model: object) -> Iterator[ModelScan]:
    """Scan ``model`` for the duration of the block. Afterwards, the nodes have no parents and no paths."""
    with defer_garbage_collection():
        scan = ModelScan(model)
        yield scan
        scan.release()


def find_owner(node: ModelNode) -> nn.Module | None:
    """Return the nearest module among the ancestors of ``node``."""
    ancestor = node.parent
    while ancestor is not None and not isinstance(ancestor.value, nn.Module):
        ancestor = ancestor.parent
    return None if ancestor is None else ancestor.value
