"""Parsing of the YAML form, or of a Hydra or LightningCLI config, into a graph. Imports no torch."""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_cfg.errors import GraphError, format_suggestions
from lightning_cfg.graph.formats.document import check_limits
from lightning_cfg.graph.formats.repeated_blocks import replace_descendant
from lightning_cfg.graph.formats.to_data import ROLE_BY_GROUP
from lightning_cfg.graph.nodes import (
    BUFFER,
    ITEMS,
    MAX_DEPTH,
    MAX_NODES,
    NAMING_KINDS,
    NEW,
    PARAMETER,
    RAW_STATE,
    SPECIAL,
    SUBMODULE,
    TRANSIENT_BUFFER,
    Node,
    NodeInterner,
    NodePath,
    format_node_path,
    get_distinct_nodes,
)
from lightning_cfg.reflection.stored_names import get_mro_names
from lightning_cfg.reflection.tensor_spec import TensorSpec
from lightning_cfg.utils.key_paths import parse_path
from lightning_cfg.utils.plain_data import SCALAR_TYPES

_BLOCK_RANGE = re.compile(r"(\d{1,9})\.\.(\d{1,9})")
_STATEFUL_KEYS = (*ROLE_BY_GROUP, NEW, ITEMS, RAW_STATE, "_non_persistent_", "_each_")
_CALL_KEYS = ("_target_", "_args_", "_kwargs_", "_partial_", "_call_", "_convert_", "_recursive_")


def from_data(data: Any) -> tuple[Node, dict[str, Any]]:
    """Return the root node, and the non-plain objects in ``data`` by the head of the blob node of each."""
    parser = _DataParser()
    root = parser.parse_value(data, ())
    check_limits(list(get_distinct_nodes(root)))
    return root, parser.objects


class _DataParser:
    def __init__(self) -> None:
        self.interner = NodeInterner()
        self.make_node = self.interner.make_node
        self.objects: dict[str, Any] = {}
        # By id, so that an alias is parsed once. The reference to the data prevents reuse of its id.
        self._nodes_by_id: dict[int, tuple[Node, Any]] = {}
        self._block_count = 0
        self._copied_node_count = 0

    def parse_value(self, data: Any, path: NodePath) -> Node:
        if type(data) in SCALAR_TYPES:
            return self.interner.make_value(data)
        if len(path) > MAX_DEPTH:
            raise GraphError(
                f"{format_node_path(path[:3])} is nested more than {MAX_DEPTH} levels deep. Flatten it."
            )
        if id(data) not in self._nodes_by_id:
            self._nodes_by_id[id(data)] = (self._parse_container(data, path), data)
        return self._nodes_by_id[id(data)][0]

    def _parse_container(self, data: Any, path: NodePath) -> Node:
        if type(data) in (list, tuple):
            return self._parse_sequence(type(data).__name__, data, path)
        if type(data) is not dict:
            return self._parse_object(data, path)
        if "_module_" in data:
            return self._parse_stateful("module", "_module_", data, path)
        if "_target_" in data:
            return self._parse_target(data, path)
        if "_tensor_" in data:
            return self._parse_tensor(data, path)
        if "class_path" in data:
            _check_known_keys(data, ("class_path", "init_args", "dict_kwargs"), path)
            arguments = {
                **_get_field(data, "init_args", dict, path),
                **_get_field(data, "dict_kwargs", dict, path),
            }
            return self._parse_mapping(
                "call", _get_field(data, "class_path", str, path), _check_keywords(arguments, path), path
            )
        for kind in ("ref", "blob"):
            if f"_{kind}_" in data:
                return self.make_node(kind, _get_field(data, f"_{kind}_", str, path))
        if "_opaque_" in data:
            reason = self.interner.make_value(_get_field(data, "reason", str, path))
            return self.make_node("opaque", _get_field(data, "_opaque_", str, path), (), (reason,))
        if "_omitted_" in data:
            replacement = (self.parse_value(data["instead"], (*path, "0")),) if "instead" in data else ()
            return self.make_node("omitted", _get_field(data, "_omitted_", str, path), (), replacement)
        content = _get_field(data, "_dict_", dict, path) if "_dict_" in data else data
        if all(type(key) in (str, int) for key in content) and len(set(map(str, content))) == len(content):
            return self._parse_mapping("dict", None, content, path)
        return self._parse_mapping(
            "call", "builtins.dict", {0: [list(pair) for pair in content.items()]}, path
        )

    def _parse_object(self, value: Any, path: NodePath) -> Node:
        """Parse a dict subclass or OmegaConf container if it names a callable; pass anything else through."""
        if content := _to_plain_container(value):
            node = self.parse_value(content, path)
            if any(
                part.kind in NAMING_KINDS and part.head != "builtins.dict"
                for part in get_distinct_nodes(node)
            ):
                return node
        return self._make_passthrough(value)

    def _make_passthrough(self, value: Any) -> Node:
        """Return a blob node that is built as ``value`` itself."""
        head = f"the caller's object {id(value)}"
        self.objects[head] = value
        return self.make_node("blob", head)

    def _parse_sequence(self, kind: str, items: Sequence[Any], path: NodePath) -> Node:
        return self.make_node(
            kind, None, (), tuple([self.parse_value(item, (*path, str(i))) for i, item in enumerate(items)])
        )

    def _parse_mapping(self, kind: str, head: str | None, content: Mapping[Any, Any], path: NodePath) -> Node:
        children = [self.parse_value(value, (*path, str(key))) for key, value in content.items()]
        return self.make_node(kind, head, tuple(content), tuple(children))

    def _parse_tensor(self, data: dict[Any, Any], path: NodePath) -> Node:
        spec = str(TensorSpec.parse(_get_field(data, "_tensor_", str, path)))
        return self._parse_mapping(
            "tensor", spec, _check_keywords({k: v for k, v in data.items() if k != "_tensor_"}, path), path
        )

    def _parse_target(self, data: dict[Any, Any], path: NodePath) -> Node:
        target = _get_field(data, "_target_", str, path)
        if "_state_" in data:
            return self._parse_stateful("object", "_target_", data, path)
        if "_inner_" in data:
            return self._parse_mapping(
                "function", target, _check_keywords(_get_field(data, "_inner_", dict, path), path), path
            )
        if "_decomposed_" in data:
            return self.make_node(
                "composed", target, (), (self.parse_value(data["_decomposed_"], (*path, "0")),)
            )
        if "_call_" in data and not _get_field(data, "_call_", bool, path):
            _check_known_keys(data, ("_target_", "_call_"), path)
            return self.make_node("symbol", target)
        args = _get_field(data, "_args_", list, path)
        kwargs = {key: value for key, value in data.items() if key not in _CALL_KEYS}
        kwargs = _check_keywords({**kwargs, **_get_field(data, "_kwargs_", dict, path)}, path)
        kind = "partial" if _get_field(data, "_partial_", bool, path) else "call"
        if (kind, target, kwargs) == ("call", "builtins.tuple", {}) and list(map(type, args)) in ([], [list]):
            return self._parse_sequence("tuple", args[0] if args else [], path)
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if data.get("_recursive_") is False:
            return self.make_node(
                kind, target, tuple(arguments), tuple(map(self._make_passthrough, arguments.values()))
            )
        return self._parse_mapping(kind, target, arguments, path)

    def _parse_stateful(self, kind: str, marker: str, data: dict[Any, Any], path: NodePath) -> Node:
        _check_known_keys(data, (marker, *_STATEFUL_KEYS), path)
        members = [
            (key, SPECIAL, self.parse_value(data[key], (*path, key)))
            for key in (NEW, RAW_STATE)
            if key in data
        ]
        transient = {name for name in _get_field(data, "_non_persistent_", list, path) if type(name) is str}
        for group, role in ROLE_BY_GROUP.items():
            for name, value in _get_field(data, group, dict, path).items():
                key = str(name)
                if role in (PARAMETER, BUFFER) and isinstance(value, str):
                    value = {"_tensor_": value}
                if role == SUBMODULE and (bounds := _BLOCK_RANGE.fullmatch(key)):
                    members += self._expand_blocks(range(int(bounds[1]), int(bounds[2]) + 1), value, path)
                else:
                    own_role = TRANSIENT_BUFFER if role == BUFFER and key in transient else role
                    members.append((key, own_role, self.parse_value(value, (*path, key))))
        if ITEMS in data:
            members.append((ITEMS, SPECIAL, self.parse_value(data[ITEMS], (*path, ITEMS))))
        keys = tuple(key for key, _, _ in members)
        if len(set(keys)) != len(keys):
            duplicate = Counter(keys).most_common(1)[0][0]
            raise GraphError(f"{format_node_path(path)} has two members named {duplicate!r}. Remove one.")
        roles = "".join(role for _, role, _ in members)
        return self.make_node(
            kind, _get_field(data, marker, str, path), keys, tuple(node for _, _, node in members), roles
        )

    def _expand_blocks(self, numbers: range, data: Any, path: NodePath) -> list[tuple[str, str, Node]]:
        """Return the key, role and node of each block in a range such as ``0..11``."""
        self._block_count += len(numbers)
        if self._block_count > MAX_NODES // 10 or not numbers:
            raise GraphError(
                f"The block range {numbers.start}..{numbers.stop - 1} at {format_node_path(path)} is empty "
                f"or too long. A document can have at most {MAX_NODES // 10:,} repeated blocks."
            )
        path = (*path, str(numbers[0]))
        blocks = [self.parse_value(data, path)] * len(numbers)
        for value_path, values in (
            _get_field(data, "_each_", dict, path) if type(data) is dict else {}
        ).items():
            if type(values) is not list or len(values) != len(blocks):
                raise GraphError(
                    f"_each_ at {format_node_path(path)} must list {len(blocks)} values for {value_path}, "
                    f"one for each block, got {values!r:.60}."
                )
            segments = parse_path(str(value_path))
            # Each block gets a copy of every ancestor of the replaced value.
            ancestors = (blocks[0].get(*segments[:length]) for length in range(min(len(segments), MAX_DEPTH)))
            self._copied_node_count += len(blocks) * sum(len(node.children) for node in ancestors if node)
            if self._copied_node_count > MAX_NODES:
                raise GraphError(
                    f"_each_ at {format_node_path(path)} expands to more than {MAX_NODES:,} values."
                )
            blocks = [
                replace_descendant(self.interner, block, segments, self.parse_value(value, path))
                for block, value in zip(blocks, values, strict=True)
            ]
        return [(str(number), SUBMODULE, block) for number, block in zip(numbers, blocks, strict=True)]


def _to_plain_container(value: Any) -> Any:
    if "omegaconf.basecontainer.BaseContainer" in get_mro_names(type(value)):
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
    return dict(dict.items(value)) if isinstance(value, dict) else None


def _get_field(data: Mapping[Any, Any], key: str, expected_type: type, path: NodePath) -> Any:
    """Return ``data[key]`` after checking its type. Only a ``str`` field is required."""
    value = data.get(key)
    if value is None and expected_type is not str:
        return expected_type()
    if not isinstance(value, expected_type):
        raise GraphError(
            f"{key} at {format_node_path(path)} must be a {expected_type.__name__}, got {value!r:.60}."
        )
    return value


def _check_known_keys(data: Mapping[Any, Any], known_keys: Sequence[str], path: NodePath) -> None:
    for key in data:
        if key not in known_keys:
            hint = format_suggestions(str(key), known_keys) or f" The valid keys are {', '.join(known_keys)}."
            raise GraphError(f"{format_node_path(path)} has the unknown key {key!r}.{hint}")


def _check_keywords(arguments: dict[Any, Any], path: NodePath) -> dict[str, Any]:
    for key in arguments:
        if not isinstance(key, str):
            raise GraphError(
                f"{format_node_path(path)} has the argument name {key!r}, expected a str. "
                "Put positional arguments in _args_."
            )
    return arguments
