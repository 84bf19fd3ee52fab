"""Change one value of a config file and no other byte."""

import json
import numbers
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import yaml

from lightning_cfg.config.composer import compose_file
from lightning_cfg.config.dialect import Dumper
from lightning_cfg.config.files import read_config_bytes
from lightning_cfg.config.json_events import is_json_file
from lightning_cfg.config.nodes import Node, describe_type, find_key, is_same_data, to_plain
from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.filesystem import PathLike, open_atomic, strip_credentials
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import KeyPath, format_path, parse_path

_BOM = "\ufeff"
_BLOCK_SCALAR = re.compile(r"[|>][-+0-9]*(?P<comment>[^\r\n]*)(?:.*[^ \r\n] *)?(?P<blank>.*)", re.DOTALL)


@defer_garbage_collection()
def update_yaml_scalar(path: PathLike, key_path: str | Sequence[Hashable], value: object) -> bool:
    """Replace one scalar in a YAML or JSON file atomically, keeping every other byte.

    Args:
        path: A path or an fsspec URL.
        key_path: A dotted path such as ``"model.layers.0"``, or a sequence of keys.
        value: A string, a path, a number, a boolean or None.

    Returns:
        Whether the file sets the key. If it does not, neither it nor the files that it extends are changed.

    Raises:
        ConfigError: If the file is invalid, the old or new value is not a scalar, or the edit would change
            another key through an alias.

    Example:
        >>> update_yaml_scalar("train.yaml", "model.lr", 5e-4)
        True
    """
    name = strip_credentials(os.fspath(path))
    value = _convert_to_scalar(value)
    content = read_config_bytes(os.fspath(path))
    root = compose_file(content, name)
    match = _find_node(root, key_path)
    if match is None:
        return False
    node, keys = match
    location = f"{node.origin}: {format_path(keys)}"
    if isinstance(node.value, dict | list | set):
        raise ConfigError(f"{location} is {describe_type(node)}, not a scalar. Name a key or an index in it.")

    expected = to_plain(root, reject_ambiguous=False)
    parent = reduce(getitem, keys[:-1], expected)
    if is_same_data(parent[keys[-1]], value):
        return True
    parent[keys[-1]] = value

    encoding = _detect_encoding(content)
    text = content.decode(encoding)
    prefix = _BOM if text.startswith(_BOM) else ""  # Spans do not count it.
    iter_edits = _iter_json_edits if is_json_file(name) else _iter_yaml_edits
    reason = "it is written twice, or in a form that has no position for a value"
    for edited_text in iter_edits(text.removeprefix(prefix), node, value):
        try:
            actual = to_plain(compose_file(edited_text, name), reject_ambiguous=False)
        except ConfigError:
            continue
        changed_path = _find_first_difference(expected, actual, ())
        if changed_path is None:
            with open_atomic(path) as stream:
                stream.write((prefix + edited_text).encode(encoding))
            return True
        if changed_path != keys[: len(changed_path)]:
            reason = f"through an alias, that would also change {format_path(changed_path)}"
    raise ConfigError(f"{location} was not changed: {reason}. Give it its own value in the file first.")


def _detect_encoding(content: bytes) -> str:
    """Return the codec of ``content``, chosen so that decoding keeps a byte order mark."""
    encoding = json.detect_encoding(content)
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if content[0] == 0xFF else 'be'}"
    return encoding.removesuffix("-sig")


def _convert_to_scalar(value: Any) -> object:
    if getattr(value, "ndim", None) == 0:  # A NumPy scalar, or a logged metric.
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike) and not re.search("[\ud800-\udfff]", text := os.fspath(value)):
        return str.__str__(text)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ConfigError(
        f"value must be a Unicode string, a path, a number, a boolean or None, got {type(value).__name__}."
    )


def _find_node(node: Node, key_path: str | Sequence[Hashable]) -> tuple[Node, KeyPath] | None:
    segments = parse_path(key_path) if isinstance(key_path, str) else tuple(map(str, key_path))
    if not segments:
        raise ConfigError("key_path is empty. Name the value to change, such as model.lr.")
    keys: KeyPath = ()
    while segments:
        match = find_key(node.value, segments)
        if match is None:
            return None
        key, segment_count = match
        node, keys, segments = node.value[key], (*keys, key), segments[segment_count:]
    return node, keys


def _iter_json_edits(text: str, node: Node, value: object) -> Iterator[str]:
    assert node.span is not None
    start, end = node.span
    yield text[:start] + json.dumps(value, ensure_ascii=False) + text[end:]


def _iter_yaml_edits(text: str, node: Node, value: object) -> Iterator[str]:
    """Yield candidates for the edited text, smallest change first. An anchor is kept and a tag removed."""
    assert node.span is not None
    start, end = node.span
    all_tokens: Iterator[Any] = yaml.scan(text, yaml.CSafeLoader)
    tokens = {type(token): token for token in all_tokens if start <= token.start_mark.index < end}
    old_token = tokens.get(yaml.ScalarToken) or tokens.get(yaml.AliasToken)
    value_start = old_token.start_mark.index if old_token else end
    before, after = text[:value_start], text[end:]
    if tag := tokens.get(yaml.TagToken):
        before = before[: tag.start_mark.index] + before[tag.end_mark.index :].lstrip(" ")

    style = getattr(old_token, "style", "")
    if style in ("|", ">") and (block := _BLOCK_SCALAR.fullmatch(text, value_start, end)):
        after = block["comment"] + block["blank"] + after
    # An entry of `{a, b}` has no colon yet.
    separators = [""] if old_token else ["" if before.endswith(" ") else " ", ": "]
    for new_style in (style if style in ("'", '"') else None, '"'):
        scalar = _format_scalar(value, new_style)
        for separator in separators:
            yield before + separator + scalar + after
            yield before + separator + scalar + " " + after  # Only a quoted scalar can touch a comment.


def _format_scalar(value: object, style: str | None) -> str:
    """Return ``value`` as one line that is valid in both flow and block context."""
    if not isinstance(value, str):
        style = None
    elif not value.isprintable():
        style = '"'
    node: Any = Dumper(None).represent_data(value)  # type: ignore[arg-type]
    node.style = style or node.style
    sequence = yaml.SequenceNode("tag:yaml.org,2002:seq", [node], flow_style=True)
    return str(yaml.serialize(sequence, Dumper=Dumper, allow_unicode=True, width=2**31 - 1)).strip()[1:-1]


def _find_first_difference(expected: Any, actual: Any, path: KeyPath) -> KeyPath | None:
    if is_same_data(expected, actual):
        return None
    if type(expected) is type(actual) is list:
        expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
    if type(expected) is type(actual) is dict:
        for key in expected:
            if key not in actual:
                return (*path, key)
            if changed_path := _find_first_difference(expected[key], actual[key], (*path, key)):
                return changed_path
    return path
