"""The node type of object graphs, and traversals over it. Imports no torch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_cfg.errors import GraphError
from lightning_cfg.reflection.codes import HANDLER_STATE, format_omission
from lightning_cfg.utils.key_paths import format_path, parse_path
from lightning_cfg.utils.plain_data import SCALAR_TYPES

NodePath = tuple[str, ...]

MAX_DEPTH = 100
MAX_NODES = 5_000_000
#: The kinds of node whose head is the name of a class or function.
NAMING_KINDS = frozenset({"call", "composed", "function", "module", "object", "partial", "symbol"})

# The role of a child in the object or module that holds it.
ATTRIBUTE, SLOT, PARAMETER, BUFFER, TRANSIENT_BUFFER, SUBMODULE, SPECIAL = "aspbtmx"
# The keys of special children: the call that creates the instance, the items of a container subclass, and
# the argument for the class's own `__setstate__`.
NEW, ITEMS, RAW_STATE = "_new_", "_items_", "_setstate_"


def is_scalar(value: Any) -> bool:
    """Return whether every format stores ``value`` as is. ``torch.load`` rejects 255-byte integers."""
    return type(value) in SCALAR_TYPES and (type(value) is not int or value.bit_length() < 8 * 255)


class Node:
    """One value of a graph. docs/format.md lists the kinds.

    Nodes are immutable and interned, so a repeated block is one node, and equal nodes are identical. A node
    that occurs twice is built twice. A further reference to a shared object is a ``ref`` node.
    """

    __slots__ = ("_distinct_nodes", "_indices", "children", "head", "keys", "kind", "roles")

    def __init__(
        self, kind: str, head: Any, keys: tuple[str | int, ...], children: tuple[Node, ...], roles: str
    ) -> None:
        self.kind = kind
        self.head = head
        self.keys = keys
        self.children = children
        self.roles = roles
        self._indices: dict[str, int] | None = None
        self._distinct_nodes: Mapping[Node, NodePath] | None = None

    def items(self) -> Iterator[tuple[str, Node]]:
        """Iterate over the path segment and the node of each child."""
        return zip(map(str, self.keys or range(len(self.children))), self.children, strict=True)

    def iter_role_items(self, roles: str) -> Iterator[tuple[str, Node]]:
        """Iterate over the items whose role is one of the letters in ``roles``."""
        return itertools.compress(self.items(), map(roles.__contains__, self.roles))

    def get_index(self, segment: str) -> int | None:
        """Return the index of the child with the path segment ``segment``, or None."""
        if self._indices is None:
            self._indices = {key: index for index, (key, _) in enumerate(self.items())}
        return self._indices.get(segment)

    def get(self, *segments: str) -> Node | None:
        """Return the descendant at the relative path ``segments``, or None."""
        node = self
        for segment in segments:
            if (index := node.get_index(segment)) is None:
                return None
            node = node.children[index]
        return node


class NodeInterner:
    """Creates nodes, and returns the same node for the same content."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def make_node(
        self,
        kind: str,
        head: Any = None,
        keys: tuple[str | int, ...] = (),
        children: tuple[Node, ...] = (),
        roles: str = "",
    ) -> Node:
        """Return the node of any kind but ``value`` with the given content."""
        content = (kind, head, keys, children, roles)
        node = self._nodes.get(content)
        if node is None:
            node = self._nodes[content] = Node(*content)
        return node

    def make_value(self, value: Any) -> Node:
        """Return the node for a scalar."""
        # 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is not even equal to itself.
        content = (type(value), value.hex() if type(value) is float else value)
        node = self._nodes.get(content)
        if node is None:
            node = self._nodes[content] = Node("value", value, (), (), "")
        return node

    def replace_children(self, node: Node, children: tuple[Node, ...]) -> Node:
        """Return ``node`` with other children."""
        if children == node.children:
            return node
        return self.make_node(node.kind, node.head, node.keys, children, node.roles)

    def rewrite_nodes(self, root: Node, transform: Callable[[Node], Node]) -> Node:
        """Apply ``transform`` once to each distinct node, children first."""
        results: dict[Node, Node] = {}
        for node in get_distinct_nodes(root):
            children = tuple(map(results.__getitem__, node.children))
            results[node] = transform(self.replace_children(node, children))
        return results[root]


@dataclass
class Graph:
    """A root node and the metadata that is stored with it."""

    root: Node
    #: The importable name of the script whose classes have names under ``__main__``.
    main: str | None = None
    #: For each module class, the attributes that its ``__init__`` set when the graph was serialized.
    initialised: dict[str, list[str]] = field(default_factory=dict)


def get_distinct_nodes(root: Node) -> Mapping[Node, NodePath]:
    """Map each distinct node to the path of its first occurrence, children before their parents."""
    if root._distinct_nodes is None:
        found: dict[Node, NodePath] = {}
        _collect_distinct_nodes(root, (), found)
        root._distinct_nodes = found
    return root._distinct_nodes


def _collect_distinct_nodes(node: Node, path: NodePath, found: dict[Node, NodePath]) -> None:
    for segment, child in node.items():
        if child not in found:
            if child.children:
                _collect_distinct_nodes(child, (*path, segment), found)
            else:
                found[child] = (*path, segment)
    found[node] = path


def find_containing_nodes(root: Node, predicate: Callable[[Node], bool]) -> set[Node]:
    """Return the nodes that satisfy ``predicate`` or have a descendant that does."""
    found: set[Node] = set()
    for node in get_distinct_nodes(root):
        if predicate(node) or not found.isdisjoint(node.children):
            found.add(node)
    return found


def find_nodes(root: Node, kinds: Collection[str]) -> Iterator[tuple[NodePath, Node]]:
    """Iterate over every occurrence of the given kinds, skipping the subtrees that contain none."""
    containing_nodes = find_containing_nodes(root, lambda node: node.kind in kinds)
    pending: list[tuple[NodePath, Node]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if node.kind in kinds:
            yield path, node
        pending += reversed(
            [((*path, segment), child) for segment, child in node.items() if child in containing_nodes]
        )


def format_node_path(path: NodePath) -> str:
    """Format ``path`` for a message."""
    return format_path(path) or "the top level"


def list_omitted_values(root: Node) -> list[str]:
    """Return the path and description of each value that the graph omits on purpose."""
    omitted = find_nodes(root, {"omitted"})
    return [
        f"{format_node_path(path)} ({format_omission(node.head)})"
        for path, node in omitted
        if node.head != HANDLER_STATE
    ]


def make_reference(source: NodePath, target: NodePath) -> str:
    """Return one dot for each level up, then the path down. A relative path keeps repeated blocks equal."""
    common_length = 0
    while (
        common_length < min(len(source) - 1, len(target)) and source[common_length] == target[common_length]
    ):
        common_length += 1
    return "." * (len(source) - common_length) + _format_suffix(target[common_length:])


# Thousands of layers can refer to one config.
_format_suffix = functools.lru_cache(maxsize=256)(format_path)
_parse_suffix = functools.lru_cache(maxsize=256)(parse_path)


def resolve_reference(source: NodePath, ref: str) -> NodePath:
    """Return the absolute path that the reference ``ref`` at ``source`` points to."""
    suffix = ref.lstrip(".")
    level_count = len(ref) - len(suffix)
    if not 0 < level_count <= len(source):
        raise GraphError(f"The reference {ref!r} at {format_node_path(source)} points outside the document.")
    return (*source[: len(source) - level_count], *_parse_suffix(suffix))
