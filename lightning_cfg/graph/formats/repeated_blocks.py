"""Groups of consecutively numbered modules that differ in only a few scalars. Imports no torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_cfg.errors import GraphError
from lightning_cfg.graph.nodes import Node, NodeInterner, NodePath, format_node_path

_MAX_VARYING_VALUES = 4


class BlockGroup(NamedTuple):
    keys: list[str]
    blocks: list[Node]
    #: The paths of the scalars that differ between the blocks, as an ordered set.
    varying_paths: dict[NodePath, None]


def group_repeated_blocks(children: Sequence[tuple[str, Node]]) -> Iterator[BlockGroup]:
    """Group consecutively numbered modules that differ in at most ``_MAX_VARYING_VALUES`` scalars."""
    group = None
    for key, node in children:
        if group and node.kind == "module" and _is_next_number(group.keys[-1], key):
            varying_paths = dict(group.varying_paths)
            if _match_blocks(group.blocks[0], node, (), varying_paths):
                group.keys.append(key)
                group.blocks.append(node)
                group.varying_paths.update(varying_paths)
                continue
        if group:
            yield group
        group = BlockGroup([key], [node], {})
    if group:
        yield group


def replace_descendant(interner: NodeInterner, node: Node, path: NodePath, value: Node) -> Node:
    """Return a copy of ``node`` in which the descendant at ``path`` is ``value``."""
    if not path:
        return value
    index = node.get_index(path[0])
    if index is None:
        raise GraphError(
            f"_each_ names {format_node_path(path)}, which is not in the repeated block. Remove that entry."
        )
    children = list(node.children)
    children[index] = replace_descendant(interner, children[index], path[1:], value)
    return interner.replace_children(node, tuple(children))


def _is_next_number(key: str, next_key: str) -> bool:
    return key.isdecimal() and key == str(int(key)) and next_key == str(int(key) + 1)


def _match_blocks(first: Node, other: Node, path: NodePath, varying_paths: dict[NodePath, None]) -> bool:
    """Return whether two nodes differ only in a few scalars, and add their paths to ``varying_paths``."""
    if first is other:
        return True
    if first.kind == other.kind == "value":
        varying_paths[path] = None
        return len(varying_paths) <= _MAX_VARYING_VALUES
    has_same_structure = (first.kind, first.head, first.keys, first.roles) == (
        other.kind,
        other.head,
        other.keys,
        other.roles,
    )
    return (
        has_same_structure
        and len(first.children) == len(other.children)
        and all(
            _match_blocks(first_child, other_child, (*path, segment), varying_paths)
            for (segment, first_child), other_child in zip(first.items(), other.children, strict=True)
        )
    )
