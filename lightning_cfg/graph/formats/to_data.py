"""Conversion of a graph to the plain mappings of its YAML form. Imports no torch."""

import functools
from typing import Any

from lightning_cfg.graph.formats.repeated_blocks import group_repeated_blocks
from lightning_cfg.graph.nodes import (
    ATTRIBUTE,
    BUFFER,
    PARAMETER,
    SLOT,
    SPECIAL,
    SUBMODULE,
    TRANSIENT_BUFFER,
    Node,
)
from lightning_cfg.reflection.codes import format_blocker
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path

#: The key under which the YAML form lists the children of each role.
ROLE_BY_GROUP = {
    "_state_": ATTRIBUTE,
    "_slots_": SLOT,
    "_parameters_": PARAMETER,
    "_buffers_": BUFFER,
    "_modules_": SUBMODULE,
}
#: A mapping with one of these keys is not a plain dict.
_MARKER_KEYS = (
    "_target_",
    "_module_",
    "_tensor_",
    "_ref_",
    "_blob_",
    "_omitted_",
    "_opaque_",
    "_dict_",
    "class_path",
)


@defer_garbage_collection()
def to_data(root: Node) -> Any:
    """Convert a graph to plain data. Equal blocks become one dict, which YAML writes as an alias."""
    return _DataConverter().convert_node(root)


@functools.lru_cache(maxsize=1024)
def _group_children(keys: tuple[str | int, ...], roles: str) -> list[tuple[str, list[tuple[str, int]]]]:
    """Return the key and index of the children in each group. Special children are in the group ``''``."""
    members = list(enumerate(zip(keys, roles.replace(TRANSIENT_BUFFER, BUFFER), strict=True)))
    groups = {
        group: [(str(key), index) for index, (key, role) in members if role == group_role]
        for group, group_role in {"": SPECIAL, **ROLE_BY_GROUP}.items()
    }
    return [item for item in groups.items() if item[1]]


class _DataConverter:
    def __init__(self) -> None:
        self._converted_modules: dict[Node, dict[str, Any]] = {}

    def convert_node(self, node: Node) -> Any:
        kind, head = node.kind, node.head
        if kind == "value":
            return head
        if kind == "module" and SUBMODULE in node.roles:
            if node not in self._converted_modules:
                self._converted_modules[node] = self._convert_stateful(node)
            return self._converted_modules[node]
        if kind in ("module", "object"):
            return self._convert_stateful(node)
        values = [self.convert_node(child) for child in node.children]
        values_by_key = dict(zip(node.keys, values, strict=False))
        match kind:
            case "list":
                return values
            case "tuple":
                return {"_target_": "builtins.tuple", **({"_args_": [values]} if values else {})}
            case "dict":
                return (
                    {"_dict_": values_by_key}
                    if any(marker in values_by_key for marker in _MARKER_KEYS)
                    else values_by_key
                )
            case "symbol":
                return {"_target_": head, "_call_": False}
            case "function":
                return {"_target_": head, "_inner_": values_by_key}
            case "composed":
                return {"_target_": head, "_decomposed_": values[0]}
            case "tensor":
                return {"_tensor_": head, **values_by_key}
            case "opaque":
                return {"_opaque_": head, "reason": format_blocker(values[0])}
            case "omitted":
                return {"_omitted_": head, **({"instead": values[0]} if values else {})}
            case "ref" | "blob":
                return {f"_{kind}_": head}
        call: dict[str, Any] = {"_target_": head, **({"_partial_": True} if kind == "partial" else {})}
        if args := [value for key, value in values_by_key.items() if isinstance(key, int)]:
            call["_args_"] = args
        kwargs = {key: value for key, value in values_by_key.items() if isinstance(key, str)}
        # A keyword such as `_args_` would be read as a reserved key.
        has_reserved_key = any(key.startswith("_") and key.endswith("_") for key in kwargs)
        return {**call, **({"_kwargs_": kwargs} if has_reserved_key else kwargs)}

    def _convert_stateful(self, node: Node) -> dict[str, Any]:
        is_module = node.kind == "module"
        data: dict[str, Any] = {"_module_" if is_module else "_target_": node.head}
        children = node.children
        for group, members in _group_children(node.keys, node.roles):
            if group == "_modules_":
                data[group] = self._convert_submodules([(key, children[index]) for key, index in members])
                continue
            are_tensors = group in ("_parameters_", "_buffers_")
            content = data.setdefault(group, {}) if group else data
            for key, index in members:
                child = children[index]
                is_bare = child.kind == "value" or (are_tensors and child.kind == "tensor" and not child.keys)
                content[key] = child.head if is_bare else self.convert_node(child)
        if TRANSIENT_BUFFER in node.roles:
            data["_non_persistent_"] = [key for key, _ in node.iter_role_items(TRANSIENT_BUFFER)]
        if not is_module:
            data.setdefault("_state_", {})
        return data

    def _convert_submodules(self, members: list[tuple[str, Node]]) -> dict[str, Any]:
        data = {}
        for keys, blocks, varying_paths in group_repeated_blocks(members):
            block = self.convert_node(blocks[0])
            if varying_paths:
                varying_values = {
                    format_path(path): [found.head for member in blocks if (found := member.get(*path))]
                    for path in varying_paths
                }
                block = {"_each_": varying_values, **block}
            data[keys[0] if len(keys) == 1 else f"{keys[0]}..{keys[-1]}"] = block
        return data
