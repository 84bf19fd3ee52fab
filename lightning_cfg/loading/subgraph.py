"""Reduce a graph to one attribute and what it refers to, for ``load(submodule=...)``."""

from dataclasses import replace
from typing import Any

from lightning_cfg.errors import CheckpointError, format_name_list, format_suggestions
from lightning_cfg.graph.nodes import (
    NEW,
    SUBMODULE,
    Graph,
    Node,
    NodeInterner,
    NodePath,
    find_nodes,
    format_node_path,
    resolve_reference,
)
from lightning_cfg.params.wrappers import strip_wrappers
from lightning_cfg.utils.key_paths import parse_path

_MAX_REFERENCE_CHAIN = 100


def resolve_submodule_path(root: Node, submodule: str, file_name: str) -> NodePath:
    """Return the path of the node that the attribute path ``submodule`` names, following references."""
    path: NodePath = ()
    node = root
    for segment in parse_path(strip_wrappers(submodule)):
        if (child := node.get(segment)) is None:
            child_names = [key for key, _ in node.iter_role_items(SUBMODULE)]
            suggestion = format_suggestions(segment, [key for key, _ in node.items()])
            listing = f" Its submodules are {format_name_list(child_names, 12)}." if child_names else ""
            raise CheckpointError(
                f"submodule={submodule!r} is not in {file_name}: {format_node_path(path)} has no attribute "
                f"{segment!r}.{suggestion}{listing}"
            )
        path, node = (*path, segment), child
        for _ in range(_MAX_REFERENCE_CHAIN):
            if node.kind != "ref" or (target := root.get(*resolve_reference(path, node.head))) is None:
                break
            path, node = resolve_reference(path, node.head), target
    if node.kind == "omitted":
        raise CheckpointError(f"submodule={submodule!r} is {node.head}, which {file_name} does not store.")
    return path


def extract_subgraph(graph: Graph, path: NodePath) -> Graph:
    """Return a graph with only the subtree at ``path`` and the subtrees that it refers to.

    Their ancestors become dicts, so that all paths stay valid and no ancestor's class is needed.
    """
    required_paths: set[NodePath] = set()
    pending = [path]
    while pending:
        subtree_path = _find_buildable_ancestor(graph.root, pending.pop())
        if any(subtree_path[:length] in required_paths for length in range(len(subtree_path) + 1)):
            continue
        if (subtree := graph.root.get(*subtree_path)) is not None:  # The builder reports a broken reference.
            required_paths.add(subtree_path)
            references = find_nodes(subtree, {"ref"})
            pending += [resolve_reference((*subtree_path, *suffix), node.head) for suffix, node in references]
    return replace(graph, root=_prune_node(graph.root, required_paths, NodeInterner()))


def get_built_value(root_value: Any, built_values: dict[NodePath, Any], root: Node, path: NodePath) -> Any:
    """Return the object at ``path`` after ``root`` has been built."""
    node = root.get(*path)
    if node is not None and node.kind == "value":
        return node.head
    return built_values[path] if path else root_value


def _find_buildable_ancestor(root: Node, path: NodePath) -> NodePath:
    """Return ``path``, or the outermost ancestor whose handler constructs the module at ``path``."""
    for length in range(len(path)):
        ancestor = root.get(*path[:length])
        if ancestor is not None and ancestor.kind == "module" and NEW in ancestor.keys:
            return path[:length]
    return path


def _prune_node(node: Node, relative_paths: set[NodePath], interner: NodeInterner) -> Node:
    if () in relative_paths:
        return node
    paths_by_key: dict[str, set[NodePath]] = {}
    for path in relative_paths:
        paths_by_key.setdefault(path[0], set()).add(path[1:])
    children = {
        key: _prune_node(child, paths_by_key[key], interner)
        for key, child in node.items()
        if key in paths_by_key
    }
    return interner.make_node("dict", None, tuple(children), tuple(children.values()))
