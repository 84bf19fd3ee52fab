"""Build objects from an audited graph.

The ``ObjectFactory`` decides whether each call is made or is recorded as a Fiddle node.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from lightning_cfg import make
from lightning_cfg.errors import GraphError, LightningCfgError
from lightning_cfg.graph.handlers.tensors import INLINE_VALUES
from lightning_cfg.graph.nodes import (
    ATTRIBUTE,
    BUFFER,
    ITEMS,
    NEW,
    PARAMETER,
    RAW_STATE,
    SLOT,
    SPECIAL,
    SUBMODULE,
    TRANSIENT_BUFFER,
    Node,
    NodePath,
    format_node_path,
    get_distinct_nodes,
    resolve_reference,
)
from lightning_cfg.reflection.blobs import decode_blob
from lightning_cfg.reflection.codes import CALLBACK, LOGGER, format_blocker

#: Returns the stored value of a tensor or blob node, or None where there is none.
DataSource = Callable[[NodePath, Node], Any]

_ARGUMENT_OF_ROLE = {
    ATTRIBUTE: "state",
    SLOT: "slots",
    PARAMETER: "parameters",
    BUFFER: "buffers",
    TRANSIENT_BUFFER: "buffers",
    SUBMODULE: "modules",
}
_ARGUMENT_OF_KEY = {ITEMS: "items", RAW_STATE: "raw_state"}


class ObjectFactory:
    """Creates real objects."""

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of calling ``target``."""
        return target(*args, **kwargs)

    def make_partial(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return a partial of ``target``."""
        return functools.partial(target, *args, **kwargs)

    def make_constant(self, value: Any) -> Any:
        """Return the form of a class, function, dtype or blob to use as an argument."""
        return value

    def make_blob(self, head: str, data: Any) -> Any:
        """Return the value of the blob node with ``head``, given its stored ``data``."""
        return self.make_constant(decode_blob(head, data))

    def mark_shared(self, module: Any) -> None:
        """Record that ``module`` is registered under a further name."""

    def finish(self) -> None:
        """Run the checks that need the complete object."""


class GraphBuilder:
    """Builds the object that a graph describes.

    Args:
        root: The root of an audited graph.
        symbols: The object behind each name in the graph.
        data: Returns the stored values.
        factory: Makes or records each call.
        into: An existing module. The state is applied to it and to its submodules instead of to new ones.

    Attributes:
        built: The object of each node that has been built, by path.
    """

    def __init__(
        self,
        root: Node,
        symbols: Mapping[str, Any],
        data: DataSource,
        factory: ObjectFactory,
        into: Any = None,
    ) -> None:
        self._root = root
        self._symbols = symbols
        self._data_source = data
        self._factory = factory
        self._call = factory.call
        self._into = into
        self._has_preconstructed = into is not None or any(
            NEW in node.keys for node in get_distinct_nodes(root)
        )
        self._started_paths: set[NodePath] = set()
        self._unfilled_objects: dict[NodePath, Any] = {}
        self._failure: GraphError | None = None
        self.built: dict[NodePath, Any] = {}

    def build(self) -> Any:
        """Return the root object. Raises ``GraphError``, which names the path, if a node fails."""
        result = self._build_node(self._root, ())
        self._factory.finish()
        return result

    def _build_node(self, node: Node, path: NodePath) -> Any:
        if node.kind == "value":
            return node.head
        if path in self.built:
            return self.built[path]
        if path in self._started_paths:
            return self._get_unfilled_object(node, path)
        self._started_paths.add(path)
        try:
            result = self.built[path] = self._create_object(node, path)
        except Exception as error:
            if error is self._failure:
                raise
            cause = error if isinstance(error, LightningCfgError) else f"{type(error).__name__}: {error}"
            self._failure = GraphError(
                f"Cannot build {format_node_path(path)} ({node.head or node.kind}). {cause}"
            )
            raise self._failure from error
        return result

    def _create_object(self, node: Node, path: NodePath) -> Any:
        kind = node.kind
        if kind in ("module", "object"):
            return self._create_stateful_object(node, path)
        if kind == "ref":
            target_path = resolve_reference(path, node.head)
            target = self._get_node(target_path)
            # A later module is not filled yet, so that a chain of references cannot overflow the stack.
            if target.kind == "module" and target_path not in self.built:
                return self._get_unfilled_object(target, target_path)
            return self._build_node(target, target_path)
        if kind == "symbol":
            return self._make_symbol(node)
        if kind == "blob":
            if (value := self._data_source(path, node)) is None:
                raise GraphError("Its data is stored beside the document, and was not supplied.")
            return self._factory.make_blob(node.head, value)

        values = [self._build_node(child, (*path, segment)) for segment, child in node.items()]
        values_by_key = dict(zip(node.keys, values, strict=False))
        if kind in ("list", "tuple"):
            values = _drop_omitted_components(node, values)
        if kind == "tensor":
            data = (
                values_by_key.pop(INLINE_VALUES)
                if INLINE_VALUES in values_by_key
                else self._data_source(path, node)
            )
            return self._call(
                make.tensor, node.head, **_drop_none(data=data, attributes=values_by_key or None)
            )
        if kind in ("list", "dict"):
            content = values if kind == "list" else values_by_key
            return (
                self._call(make.refill, self._unfilled_objects[path], content)
                if path in self._unfilled_objects
                else content
            )
        if kind == "tuple":
            return tuple(values)
        if kind == "omitted":
            return values[0] if values else None
        if kind == "opaque":
            return self._call(
                make.unavailable, f"{node.head} at {format_node_path(path)}", format_blocker(values[0])
            )
        if kind == "composed":
            return self._call(make.recompose, self._make_symbol(node), *values)
        args = [value for key, value in values_by_key.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in values_by_key.items() if isinstance(key, str)}
        if kind == "function":
            return self._call(make.inner_function, self._make_symbol(node), **kwargs)
        return (self._call if kind == "call" else self._factory.make_partial)(
            self._symbols[node.head], *args, **kwargs
        )

    def _create_stateful_object(self, node: Node, path: NodePath) -> Any:
        arguments: dict[str, Any] = {}
        children = list(zip(node.items(), node.roles, strict=True))
        # Registered members come first, so that they are complete when an attribute refers to them.
        for (key, child), role in sorted(children, key=lambda entry: entry[1] == ATTRIBUTE):
            if role == SPECIAL:
                if key != NEW:
                    arguments[_ARGUMENT_OF_KEY[key]] = self._build_node(child, (*path, key))
            elif child.kind != "omitted" or child.children:
                arguments.setdefault(_ARGUMENT_OF_ROLE[role], {})[key] = self._build_node(child, (*path, key))
                if role == SUBMODULE and child.kind != "module":
                    self._factory.mark_shared(arguments["modules"][key])
                elif role == TRANSIENT_BUFFER:
                    arguments.setdefault("non_persistent", []).append(key)
        needs_unfilled = path in self._unfilled_objects or self._is_preconstructed(node, path)
        unfilled = self._get_unfilled_object(node, path) if needs_unfilled else self._make_symbol(node)
        return self._call(make.module if node.kind == "module" else make.instance, unfilled, **arguments)

    def _get_unfilled_object(self, node: Node, path: NodePath) -> Any:
        """Return the object before its state is set. A cycle refers to it, so Fiddle's graph is acyclic."""
        if path not in self._unfilled_objects:
            if node.kind in ("list", "dict"):
                unfilled = self._call(make.blank, list if node.kind == "list" else dict)
            elif node.kind not in ("module", "object"):
                raise GraphError(f"{format_node_path(path)} is among its own constructor arguments.")
            elif not path and self._into is not None:
                unfilled = self._into
            elif constructor := node.get(NEW):
                unfilled = self._call(
                    make.checked, self._build_node(constructor, (*path, NEW)), self._make_symbol(node)
                )
            elif self._is_preconstructed(node, path):
                parent = self._get_unfilled_object(self._get_node(path[:-1]), path[:-1])
                unfilled = self._call(make.submodule, parent, path[-1], self._make_symbol(node))
            else:
                unfilled = self._call(make.blank, self._make_symbol(node))
            self._unfilled_objects[path] = unfilled
        return self._unfilled_objects[path]

    def _is_preconstructed(self, node: Node, path: NodePath) -> bool:
        """Return whether a constructor or the caller supplies the object, or a module above it."""
        if not self._has_preconstructed:
            return False
        if NEW in node.keys or not path:
            return NEW in node.keys or self._into is not None
        parent = self._get_node(path[:-1])
        return node.kind == parent.kind == "module" and self._is_preconstructed(parent, path[:-1])

    def _make_symbol(self, node: Node) -> Any:
        return self._factory.make_constant(self._symbols[node.head])

    def _get_node(self, path: NodePath) -> Node:
        node = self._root.get(*path)
        if node is None:
            raise GraphError(f"It refers to {format_node_path(path)}, which the document does not have.")
        return node


def _drop_omitted_components(node: Node, values: list[Any]) -> list[Any]:
    """Remove omitted callbacks and loggers from a sequence, because a Trainer rejects None in their place."""
    is_kept = [child.kind != "omitted" or child.head not in (CALLBACK, LOGGER) for child in node.children]
    if node.kind == "tuple" and any(is_kept):  # The index of a tuple's item has a meaning.
        return values
    return list(itertools.compress(values, is_kept))


def _drop_none(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
