"""Convert a config to Fiddle JSON or code, without importing or calling anything that it names."""

import keyword
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_cfg.checkpoint.record import RunRecord
from lightning_cfg.errors import GraphError
from lightning_cfg.graph.formats.fiddle_json import JsonWriter, format_pyref
from lightning_cfg.graph.formats.from_data import from_data
from lightning_cfg.graph.nodes import Node, NodePath, format_node_path, get_distinct_nodes
from lightning_cfg.reflection.handler_results import Call
from lightning_cfg.reflection.stored_names import MAIN_MODULE

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Names that the generated code uses, so an import must not rebind them.
_RESERVED_NAMES = ("fdl", "config", "float")
# LightningCLI supplies their first argument.
_CLI_PARTIAL_PATHS = (("optimizer",), ("lr_scheduler",))
_MAX_LINE_WIDTH = 100


@dataclass(frozen=True)
class _DottedName:
    """A validated dotted name, which is the only text of a checkpoint that is emitted as code."""

    module: str
    attributes: str

    def __str__(self) -> str:
        return f"{self.module}.{self.attributes}"


def format_fiddle_json(config: dict[Any, Any], record: RunRecord) -> str:
    """Format ``config`` for Fiddle's ``load_json``. ``record`` qualifies bare names such as ``AdamW``."""
    return _DottedNameJsonWriter().dump_json(_CallConverter(record).convert_config(config))


def format_fiddle_code(config: dict[Any, Any], record: RunRecord) -> str:
    """Format ``config`` as a Python module whose ``config()`` returns the Fiddle buildables."""
    converter = _CallConverter(record)
    body = _format_expression(converter.convert_config(config), "    ", len("return "))
    imports = ["import fiddle as fdl", *(f"import {module}" for module in sorted(converter.modules))]
    return "\n".join(imports) + f"\n\n\ndef config():\n    return {body}\n"


class _CallConverter:
    """Replaces each ``class_path`` and ``_target_`` mapping with a ``Call`` of a ``_DottedName``."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.modules: set[str] = set()

    def convert_config(self, config: dict[Any, Any]) -> Any:
        return self._convert_node(from_data(config)[0], ())

    def _convert_node(self, node: Node, path: NodePath) -> Any:
        if node.kind == "value":
            return node.head
        if node.kind == "symbol":
            return self._parse_name(node.head, path)
        if node.kind not in ("list", "tuple", "dict", "call", "partial"):
            raise GraphError(
                f"{format_node_path(path)} holds the state of an object, not its constructor arguments, "
                "so it has no Fiddle form without the object's code. Use --format yaml."
            )
        values = [self._convert_node(child, (*path, segment)) for segment, child in node.items()]
        if node.kind in ("list", "tuple"):
            return values if node.kind == "list" else tuple(values)
        children_by_key: dict[Any, Any] = dict(zip(node.keys, values, strict=True))
        return children_by_key if node.kind == "dict" else self._convert_call(node, children_by_key, path)

    def _convert_call(self, node: Node, children_by_key: dict[Any, Any], path: NodePath) -> Any:
        target = self._parse_name(node.head, path)
        args = tuple(value for key, value in children_by_key.items() if isinstance(key, int))
        kwargs = {key: value for key, value in children_by_key.items() if isinstance(key, str)}
        has_first_argument = args or not kwargs.keys().isdisjoint(("params", "optimizer"))
        needs_first_argument = not has_first_argument and (
            path in _CLI_PARTIAL_PATHS or str(target).startswith("torch.optim.")
        )
        partial = node.kind == "partial" or needs_first_argument
        if args:  # Fiddle stores positional arguments by name, which requires the signature.
            return Call(
                self._parse_name(f"lightning_cfg.make.{'partial' if partial else 'call'}", path),
                (target, *args),
                kwargs,
            )
        return Call(target, (), kwargs, partial)

    def _parse_name(self, dotted_name: str, path: NodePath) -> _DottedName:
        parts = self._qualify_name(dotted_name).split(".")
        if len(parts) < 2 or parts[0] in _RESERVED_NAMES or not all(map(_is_identifier, parts)):
            raise GraphError(
                f"{format_node_path(path)} names {dotted_name!r:.100}, which is not a dotted name that "
                "can be imported. Use --format yaml."
            )
        # By convention the first capitalized segment is a class, and the preceding ones are the module.
        end = next((i for i, part in enumerate(parts) if i and part[0].isupper()), len(parts) - 1)
        self.modules.add(".".join(parts[:end]))
        return _DottedName(".".join(parts[:end]), ".".join(parts[end:]))

    def _qualify_name(self, name: str) -> str:
        if "." not in name:
            candidates = {
                candidate for candidate in self._iter_recipe_names() if candidate.endswith(f".{name}")
            }
            name = candidates.pop() if len(candidates) == 1 else name
        main = name.startswith(f"{MAIN_MODULE}.") and self.record.graph and self.record.graph.main
        return main + name.removeprefix(MAIN_MODULE) if main else name

    def _iter_recipe_names(self) -> Iterator[str]:
        nodes = get_distinct_nodes(from_data(self.record.recipe)[0])
        return (node.head for node in nodes if node.kind in ("call", "partial", "module"))


def _is_identifier(text: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(text)) and not keyword.iskeyword(text) and text != "__debug__"


class _DottedNameJsonWriter(JsonWriter):
    def _format_reference(self, target: Any) -> str:
        return format_pyref(target.module, target.attributes)


def _format_expression(value: Any, indent: str, prefix_width: int = 0) -> str:
    """Format ``value`` as an expression that follows ``prefix_width`` characters on its line."""
    if isinstance(value, Call):
        opening, closing = "fdl.Partial(" if value.partial else "fdl.Config(", ")"
        items = [("", item) for item in (value.target, *value.args)]
        items += [
            (f"{key}=", item) if _is_identifier(key) else ("**", {key: item})
            for key, item in value.kwargs.items()
        ]
    elif type(value) is dict:
        opening, closing, items = "{", "}", [(f"{key!r}: ", item) for key, item in value.items()]
    elif type(value) in (list, tuple):
        opening, closing = "[]" if type(value) is list else "()"
        items = [("", item) for item in value]
    elif type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    else:
        return str(value) if isinstance(value, _DottedName) else repr(value)
    item_indent = indent + "    "
    parts = [prefix + _format_expression(item, item_indent, len(prefix)) for prefix, item in items]
    line = opening + ", ".join(parts) + "," * (opening == "(" and len(parts) == 1) + closing
    if "\n" not in line and len(indent) + prefix_width + len(line) < _MAX_LINE_WIDTH:
        return line
    return "".join([opening, "\n", *(f"{item_indent}{part},\n" for part in parts), indent, closing])
