"""The document: a graph as a flat JSON table of its distinct nodes. Imports no torch."""

import json
from collections.abc import Iterable
from typing import Any

from lightning_cfg.errors import GraphError
from lightning_cfg.graph.nodes import MAX_DEPTH, MAX_NODES, Graph, Node, NodeInterner, get_distinct_nodes
from lightning_cfg.reflection.tensor_spec import TensorSpec
from lightning_cfg.utils.plain_data import SCALAR_TYPES

_MODULE_OR_TENSOR_WEIGHT = 10  # The cost of building or showing a module or tensor, in plain values.
_CONTAINER_KINDS = {"list", "tuple", "dict"}
_LEAF_KINDS = {"symbol", "blob", "ref"}
_KEYED_KINDS = {"dict", "call", "partial", "function", "object", "module", "tensor"}
_KINDS = _CONTAINER_KINDS | _LEAF_KINDS | _KEYED_KINDS | {"composed", "omitted", "opaque"}


def dump_document(graph: Graph) -> str:
    """Serialize ``graph`` as JSON text, with children before their parents and the root last.

    A value node is a bare scalar. Any other node is ``[kind, head, keys, child indices, roles]``.
    """
    indices = {node: index for index, node in enumerate(get_distinct_nodes(graph.root))}
    rows = [
        node.head
        if node.kind == "value"
        else [node.kind, node.head, node.keys, [indices[child] for child in node.children], node.roles]
        for node in indices
    ]
    document = {"main": graph.main, "initialised": graph.initialised, "nodes": rows}
    return json.dumps(document, separators=(",", ":"))


def load_document(text: str, interner: NodeInterner | None = None) -> Graph:
    """Parse and validate a document, without resolving any name in it. Raises ``GraphError`` if invalid."""
    interner = interner or NodeInterner()
    try:
        document = json.loads(text)
        nodes: list[Node] = []
        for row in document["nodes"]:
            nodes.append(
                interner.make_value(row) if type(row) in SCALAR_TYPES else _parse_row(row, nodes, interner)
            )
        initialised = {name: list(map(str, names)) for name, names in document["initialised"].items()}
        graph = Graph(nodes[-1], document["main"] and str(document["main"]), initialised)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise GraphError(f"The stored graph is corrupt ({error}). Use another copy of the file.") from error
    check_limits(nodes)
    return graph


def count_text_weight(values: Iterable[Any]) -> int:
    """Return the weight of the strings in ``values`` toward ``MAX_NODES``: 1 for every 64 characters."""
    return sum([len(value) >> 6 for value in values if type(value) is str])


def check_limits(nodes: list[Node]) -> None:
    """Raise ``GraphError`` if the nodes, listed children first, exceed ``MAX_NODES`` or ``MAX_DEPTH``."""
    sizes: dict[Node, int] = {}
    depths: dict[Node, int] = {}
    for node in nodes:
        weight = (_MODULE_OR_TENSOR_WEIGHT if node.kind in ("module", "tensor") else 1) + count_text_weight(
            (node.head, *node.keys)
        )
        sizes[node] = weight + sum([sizes[child] for child in node.children])
        depths[node] = max([depths[child] + 1 for child in node.children], default=0)
        # Two more levels hold the opaque node that marks where serialization stopped, and its reason.
        if depths[node] > MAX_DEPTH + 2:
            raise GraphError(f"The graph is nested more than {MAX_DEPTH} levels deep, which is the limit.")
        if sizes[node] > MAX_NODES:
            raise GraphError(f"The graph expands to more than {MAX_NODES:,} values, which is the limit.")


def _parse_row(row: Any, previous_nodes: list[Node], interner: NodeInterner) -> Node:
    kind, head, keys, child_indices, roles = row
    children = tuple([previous_nodes[index] for index in child_indices])
    is_valid = (
        kind in _KINDS
        and (head is None if kind in _CONTAINER_KINDS else type(head) is str)
        and type(roles) is str
        and all(type(key) in (str, int) for key in keys)
        and len(set(map(str, keys))) == len(keys) == (len(children) if kind in _KEYED_KINDS else 0)
        and len(roles) == (len(children) if kind in ("object", "module") else 0)
        and not (kind in _LEAF_KINDS and children)
        and not (kind in ("composed", "opaque") and len(children) != 1)
    )
    if not is_valid:
        raise ValueError(f"node {len(previous_nodes)} is malformed")
    if kind == "tensor":
        TensorSpec.parse(head)
    return interner.make_node(kind, head, tuple(keys), children, roles)
