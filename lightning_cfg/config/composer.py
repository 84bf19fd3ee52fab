"""Assemble parser events into nodes, without recursion and within the size limits."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import yaml
from yaml._yaml import CParser

from lightning_cfg.config.json_events import is_json_file, iter_json_events
from lightning_cfg.config.nodes import (
    CHARACTERS_PER_VALUE,
    MAX_DEPTH,
    MAX_NODES,
    JsonObject,
    Node,
    Template,
    describe_type,
    is_same_data,
    make_depth_error,
    make_size_error,
    to_plain,
)
from lightning_cfg.config.scalars import AMBIGUOUS_BOOLEANS, parse_json_scalar, parse_scalar
from lightning_cfg.config.typos import check_separators, check_spaces
from lightning_cfg.errors import ConfigError

_TAG_PREFIX = "tag:yaml.org,2002:"
_STRING_TAGS = {f"{_TAG_PREFIX}str", f"{_TAG_PREFIX}timestamp"}
_SCALAR_TAG_TYPES = {f"{_TAG_PREFIX}int": int, f"{_TAG_PREFIX}bool": bool, f"{_TAG_PREFIX}null": type(None)}
_SET_TAG = f"{_TAG_PREFIX}set"
_COLLECTION_TAGS = {
    yaml.MappingEndEvent: {"!", f"{_TAG_PREFIX}map", _SET_TAG},
    yaml.SequenceEndEvent: {"!", f"{_TAG_PREFIX}seq", f"{_TAG_PREFIX}omap", f"{_TAG_PREFIX}pairs"},
}


def compose_file(content: str | bytes, name: str, *, check_typos: bool = False) -> Node:
    """Return the document of the file ``name``, which is JSON or YAML according to its extension."""
    if is_json_file(name):
        return _assemble_nodes(iter_json_events(content, name), name, MAX_NODES, is_json=True)[0]
    return compose_document(content, name, check_typos=check_typos)


def compose_document(
    text: str | bytes, name: str, max_nodes: int = MAX_NODES, *, check_typos: bool = False
) -> Node:
    """Return the only YAML document in ``text``, or a null node if there is none.

    Args:
        text: The YAML text.
        name: The source that origins and errors show.
        max_nodes: The limit on keys and values, with aliases expanded.
        check_typos: Whether to reject likely typing errors, for text that a person wrote.
    """
    documents = compose_documents(text, name, max_nodes, check_typos=check_typos)
    non_empty = [document for document in documents if document.spelling != ""]
    if len(non_empty) > 1:
        raise ConfigError(f"{non_empty[1].origin}: a second document starts here. Remove the --- above it.")
    return non_empty[0] if non_empty else Node(None, name, 1)


def compose_documents(
    text: str | bytes, name: str, max_nodes: int = MAX_NODES, *, check_typos: bool = False
) -> list[Node]:
    """Return every YAML document in ``text``. The arguments are those of ``compose_document``."""
    try:
        events = iter(CParser(text).get_event, None)
        return _assemble_nodes(events, name, max_nodes, check_typos=check_typos)
    except yaml.MarkedYAMLError as error:
        raise _make_syntax_error(error, text, name) from None
    except (yaml.YAMLError, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{name} is not YAML text: {reason}. Save it as UTF-8.") from None


def _assemble_nodes(
    events: Iterable[Any], name: str, max_nodes: int, *, is_json: bool = False, check_typos: bool = False
) -> list[Node]:
    items: list[Node] = []  # The innermost open collection. A mapping's keys and values alternate.
    stack: list[tuple[Any, list[Node], int, int]] = []
    # Each anchor's node, size and height, or None while its collection is open.
    anchors: dict[str, tuple[Node, int, int] | None] = {}
    size = max_depth = 0
    parse_unquoted = parse_json_scalar if is_json else parse_scalar

    for event in events:
        event_type = type(event)
        mark = event.start_mark
        if event_type is yaml.ScalarEvent:
            text = event.value
            span = mark.index, event.end_mark.index
            if check_typos and not text.isascii() and not event.style:
                check_spaces(text, f"{name}:{mark.line + 1}")
            if event.tag is not None and event.tag not in _STRING_TAGS:
                node = Node(_parse_tagged_scalar(event, name), name, mark.line + 1, None, span)
            elif "${" in text:
                node = Template(text, name, mark.line + 1, None, span)
            elif event.style or event.tag:
                node = Node(text, name, mark.line + 1, None, span)
            else:
                node = Node(parse_unquoted(text), name, mark.line + 1, text, span)
            items.append(node)
            size += (node_size := 1 + len(text) // CHARACTERS_PER_VALUE)
            if event.anchor is not None:
                anchors[event.anchor] = node, node_size, 0
        elif event_type is yaml.MappingStartEvent or event_type is yaml.SequenceStartEvent:
            stack.append((event, items, size, max_depth))
            items, size, max_depth = [], size + 1, len(stack)
            if max_depth > MAX_DEPTH:
                raise make_depth_error(f"{name}:{mark.line + 1}")
            if event.anchor is not None:
                anchors[event.anchor] = None
        elif event_type is yaml.MappingEndEvent or event_type is yaml.SequenceEndEvent:
            start, siblings, start_size, start_max_depth = stack.pop()
            if check_typos and event_type is yaml.MappingEndEvent and start.tag != _SET_TAG:
                check_separators(items, is_flow_style=start.flow_style)
            node = _make_collection(start, event, items, name, is_json)
            if start.anchor is not None and anchors[start.anchor] is None:
                anchors[start.anchor] = node, size - start_size, max_depth - len(stack)
            items, max_depth = siblings, max(max_depth, start_max_depth)
            items.append(node)
        elif event_type is yaml.AliasEvent:
            target = anchors.get(event.anchor)
            if target is None:
                reason = "is inside its own anchor" if event.anchor in anchors else "has no anchor above it"
                raise ConfigError(f"{name}:{mark.line + 1}: the alias *{event.anchor} {reason}.")
            node, node_size, node_height = target
            node.is_aliased = True
            items.append(replace(node, line=mark.line + 1, span=(mark.index, event.end_mark.index)))
            size, max_depth = size + node_size, max(max_depth, len(stack) + node_height)
            if max_depth > MAX_DEPTH:
                raise make_depth_error(f"{name}:{mark.line + 1}")
        elif event_type is yaml.DocumentEndEvent:
            anchors.clear()
        if size > max_nodes:
            raise make_size_error(f"{name}:{mark.line + 1}", max_nodes)
    return items


def _make_collection(start: Any, end: Any, items: list[Node], name: str, is_json: bool) -> Node:
    if start.tag is not None and start.tag not in _COLLECTION_TAGS[type(end)]:
        raise _make_tag_error(start, name)
    value: Any = items if type(end) is yaml.SequenceEndEvent else _make_mapping(items)
    if start.tag == _SET_TAG:
        value = set(value)
    node_class = JsonObject if is_json and type(value) is dict else Node
    span = start.start_mark.index, end.end_mark.index
    return node_class(value, name, start.start_mark.line + 1, None, span)


def _make_mapping(items: list[Node]) -> dict[Any, Node]:
    entries: dict[Any, Node] = {}
    inherited: dict[Any, Node] = {}
    item_iterator = iter(items)
    for key_node, node in zip(item_iterator, item_iterator, strict=True):
        key = key_node.value
        node.line = key_node.line
        if type(key) is not str:
            if isinstance(key, dict | list | set):
                raise ConfigError(
                    f"{key_node.origin}: a key must be a scalar, got {describe_type(key_node)}. "
                    "Quote a string that starts with a bracket."
                )
            key = key_node.spelling if key_node.spelling in AMBIGUOUS_BOOLEANS else key
        elif key_node.spelling == "<<":
            inherited.update(_expand_merge_key(node))
            continue
        first = entries.setdefault(key, node)
        if first is not node and not is_same_data(to_plain(first, share=True), to_plain(node, share=True)):
            raise ConfigError(
                f"{node.origin}: the key {key!r} has different values on line {first.line} "
                f"and line {node.line}. Remove one of them."
            )
    return inherited | entries if inherited else entries


def _expand_merge_key(node: Node) -> dict[Any, Node]:
    """Return the entries that ``<<`` includes. Among several mappings, the first takes precedence."""
    entries: dict[Any, Node] = {}
    for parent in reversed(node.value) if type(node.value) is list else [node]:
        if type(parent.value) is not dict:
            raise ConfigError(
                f"{node.origin}: << takes a mapping or a list of mappings, got {describe_type(parent)}."
            )
        entries.update(parent.value)
    return entries


def _parse_tagged_scalar(event: Any, name: str) -> object:
    try:
        value = parse_scalar(event.value)
        if event.tag == "!":  # YAML defines `! 1` as a string, and libyaml writes a quoted number as `! "1"`.
            return value if event.style else event.value
        if event.tag == f"{_TAG_PREFIX}binary":
            return base64.b64decode(event.value)
        if event.tag == f"{_TAG_PREFIX}float":
            return value if type(value) is float else float(event.value)
        if event.tag not in _SCALAR_TAG_TYPES:
            raise _make_tag_error(event, name)
        if type(value) is _SCALAR_TAG_TYPES[event.tag]:
            return value
    except ValueError:
        pass
    raise ConfigError(f"{name}:{event.start_mark.line + 1}: the value is not a valid {_format_tag(event)}.")


def _format_tag(event: Any) -> str:
    return str(event.tag).replace(_TAG_PREFIX, "!!")


def _make_tag_error(event: Any, name: str) -> ConfigError:
    return ConfigError(
        f"{name}:{event.start_mark.line + 1}: the tag {_format_tag(event)} is not supported. "
        "A config contains plain data: remove the tag, or quote a string that starts with !."
    )


def _make_syntax_error(error: yaml.MarkedYAMLError, text: str | bytes, name: str) -> ConfigError:
    mark = error.problem_mark
    assert mark is not None
    message = f"{name}:{mark.line + 1}: invalid YAML at column {mark.column + 1}: {error.problem}"
    if error.context and error.context_mark:
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    lines = (text.encode() if isinstance(text, str) else text).splitlines()
    line = lines[mark.line] if mark.line < len(lines) else b""
    if b"${" in line and "flow" in (error.context or ""):
        message += '. Inside [] or {}, quote a placeholder: ["${name}"]'
    elif b"\t" in line[: mark.column + 1]:
        message += ". Indent with spaces, not tabs"
    elif "\xa0".encode() in b"".join(lines[max(mark.line - 1, 0) : mark.line + 1]):
        message += ". Replace the no-break space on this line or the previous one with a plain space"
    elif b": {" in line:
        message += '. Quote a string that starts with a brace: "{epoch}-{step}"'
    return ConfigError(f"{message}.")
