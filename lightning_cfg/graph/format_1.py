"""Spell a graph as format 1 did, so that a resume can compare today's model with a stored one.

A stored start record holds checksums of whole lists of nodes, so it cannot be converted in the other
direction.
"""

from typing import Any

from lightning_cfg.graph.handlers.arrays import is_large_array, serialize_array
from lightning_cfg.graph.handlers.functions import is_hydra_partial
from lightning_cfg.graph.handlers.objects import serialize_by_protocol
from lightning_cfg.graph.handlers.runtime_objects import is_frame_class
from lightning_cfg.graph.nodes import RAW_STATE, Node, NodeInterner, NodePath, find_containing_nodes
from lightning_cfg.graph.serializer import SerializedGraph, serialize
from lightning_cfg.reflection import codes
from lightning_cfg.reflection.format_1_fingerprints import compute_format_1_addresses
from lightning_cfg.reflection.inner_functions import list_inner_code

_CHANGED_KINDS = frozenset({"call", "function", "object", "opaque", "partial", "symbol"})
# The reasons whose format-1 text differs from the current message.
_FORMAT_1_REASONS = {
    "argument_cycle": "it is among the arguments needed to make it",
    "custom_getstate": "its __getstate__ does not return the usual attributes of a module",
    "custom_reduce": "its class has a __reduce__ of its own. Register a handler that builds it",
    "freed_storage": "its memory has been freed",
    "reduce_failed": "taking it apart failed with {}",
    "tensor_layout": "it is a nested or MKL-DNN tensor. Keep it as a dense one",
    "weak_referent": "what it refers to is no part of the model",
}


def to_format_1(serialized: SerializedGraph, python_version: str) -> Node:
    """Return the root of ``serialized`` as a format-1 run under ``python_version`` would have stored it."""
    minor_version = int(python_version.split(".")[1])
    objects = dict(serialized.locations.values())
    interner = NodeInterner()
    affected_nodes = find_containing_nodes(
        serialized.graph.root, lambda node: node.kind in _CHANGED_KINDS or RAW_STATE in node.keys
    )

    def make_opaque(type_name: str, reason: str) -> Node:
        code, _, detail = reason.partition(": ")
        text = _FORMAT_1_REASONS[code].format(detail) if code in _FORMAT_1_REASONS else None
        child = interner.make_value(text or codes.format_blocker(reason))
        return interner.make_node("opaque", type_name, (), (child,))

    def intern_node(node: Node) -> Node:
        if node.kind == "value":
            return interner.make_value(node.head)
        return interner.make_node(node.kind, node.head, node.keys, node.children, node.roles)

    def convert_node(node: Node, path: NodePath) -> Node:
        if node not in affected_nodes:
            return node
        target = objects.get(path)
        if node.kind == "opaque":
            return make_opaque(node.head, node.children[0].head)
        if node.kind == "module" and RAW_STATE in node.keys:
            return make_opaque(node.head, "custom_getstate")
        if is_frame_class(type(target)):
            return interner.make_node("omitted", codes.DATASET)
        if is_large_array(target) or is_hydra_partial(target):
            handler = serialize_by_protocol if callable(target) else serialize_array
            return serialize(handler(target), external=True).graph.root
        head, keys = node.head, node.keys
        children = [convert_node(child, (*path, key)) for key, child in node.items()]
        if node.kind == "function" and target is not None:
            index = keys.index("which")
            if address := _get_format_1_address(serialized.symbols[head], target, minor_version):
                children[index] = interner.make_value(address)
            else:
                keys = keys[:index] + keys[index + 1 :]
                del children[index]
        elif minor_version == 13 and head and head.startswith("pathlib."):
            head = head.replace("pathlib.", "pathlib._local.", 1)
        return interner.make_node(node.kind, head, keys, tuple(children), node.roles)

    # Equal nodes from different interners must be merged, because a checksum covers the distinct nodes.
    return interner.rewrite_nodes(convert_node(serialized.graph.root, ()), intern_node)


def _get_format_1_address(outer: Any, function: Any, minor_version: int) -> str | None:
    candidates = list_inner_code(outer, function.__code__.co_name)
    if len(candidates) == 1:
        return None
    addresses = compute_format_1_addresses(candidates, minor_version)
    return next(addresses[index] for index, code in enumerate(candidates) if code is function.__code__)
