"""Config values with their origins, and conversion to and from plain data."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_cfg.config.languages import KeyKind, are_language_codes, classify_key
from lightning_cfg.config.scalars import AMBIGUOUS_BOOLEANS, parse_scalar
from lightning_cfg.config.templates import is_template
from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.key_paths import KeyPath, format_path

MAX_DEPTH = 200
MAX_NODES = 1_000_000
CHARACTERS_PER_VALUE = 64  # A long string counts as several values, because it costs as much to print.

_NO_SPELLINGS = ("no", "No", "NO")


class Origin(NamedTuple):
    """What set a value: a file and line, or an override without a line; and its unresolved template."""

    source: str
    line: int | None = None
    template: str | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(slots=True, eq=False)
class Node:
    """A scalar, or a dict or list of nodes. Aliases share nodes, so a node in a tree is never modified.

    Attributes:
        value: The scalar, dict or list.
        source: The file or override that set the value.
        line: The line in ``source``, starting at 1.
        spelling: The text of an unquoted scalar.
        span: The start and end index of the value's characters in the file.
        template: The string with placeholders that resolved to the value.
        is_aliased: Whether a YAML alias repeats the value.
        is_recorded: Whether it is a top-level value of a snapshot or an exported config.
    """

    value: Any
    source: str
    line: int | None = None
    spelling: str | None = None
    span: tuple[int, int] | None = None
    template: str | None = None
    is_aliased: bool = False
    is_recorded: bool = False

    @property
    def origin(self) -> Origin:
        return Origin(self.source, self.line, self.template)

    def with_value(self, value: Any) -> "Node":
        """Return a node of the same class and origin. The result for a template is a plain node."""
        return (Node if isinstance(self, Template) else type(self))(value, self.source, self.line)


class Template(Node):
    """A string with unresolved placeholders."""

    __slots__ = ()


class TupleNode(Node):
    """A list that was given as a tuple, and is converted back to one."""

    __slots__ = ()


class JsonObject(Node):
    """A mapping from a JSON file."""

    __slots__ = ()


def iter_children(node: Node) -> Iterator[tuple[Hashable, Node]]:
    """Iterate over the keys or indices of ``node`` and their values."""
    if type(node.value) is dict:
        return iter(node.value.items())
    return enumerate(node.value if type(node.value) is list else ())


def iter_descendants(node: Node) -> Iterator[Node]:
    """Yield ``node`` and every node below it."""
    yield node
    for _, child in iter_children(node):
        yield from iter_descendants(child)


def find_key(container: object, segments: tuple[str, ...]) -> tuple[Any, int] | None:
    """Return the key or index of ``container`` that a path starts with, and its number of segments.

    The segments ``0`` and ``0.5`` also match those numbers, and ``a.b`` also matches a key with a dot.
    """
    first = segments[0]
    number = int(first) if len(first) < 20 and first.removeprefix("-").isdecimal() else None
    if type(container) is list:
        if number is None or not -len(container) <= number < len(container):
            return None
        return number % len(container), 1
    if type(container) is not dict:
        return None
    if first in container:
        return first, 1
    if number is not None and number in container:
        return number, 1
    for count in range(1, min(len(segments), MAX_DEPTH) + 1):
        if (dotted := ".".join(segments[:count])) in container:
            return dotted, count
        if count <= 2 and type(fraction := parse_scalar(dotted)) is float and fraction in container:
            return fraction, count
    return None


def make_depth_error(location: object) -> ConfigError:
    """Return the error for nesting beyond ``MAX_DEPTH``."""
    return ConfigError(f"{location}: values are nested more than {MAX_DEPTH} deep, which is the limit.")


def make_size_error(location: object, limit: int) -> ConfigError:
    """Return the error for a document with more than ``limit`` values."""
    return ConfigError(
        f"{location}: with its aliases and placeholders expanded, the document has more than {limit:,} "
        f"values, which is the limit. A string counts once per {CHARACTERS_PER_VALUE} characters."
    )


def count_expanded_values(value: Any, depth: int, location: object) -> int:
    """Return the number of values in a copy of a node's ``value`` that is inserted at ``depth``."""
    value_type = type(value)
    if value_type is str or value_type is bytes:
        return 1 + len(value) // CHARACTERS_PER_VALUE
    if value_type is not dict and value_type is not list and value_type is not set:
        return 1
    if depth > MAX_DEPTH:
        raise make_depth_error(location)
    count = 1
    if value_type is dict:  # A short key is counted with its value.
        count += sum(len(key) // CHARACTERS_PER_VALUE for key in value if type(key) in (str, bytes))
        value = value.values()
    members = value if value_type is set else [child.value for child in value]
    return count + sum([count_expanded_values(member, depth + 1, location) for member in members])


def to_plain(
    root: Node,
    *,
    name_keys: tuple[str, ...] = (),
    as_names: bool = False,
    share: bool = False,
    reject_ambiguous: bool = True,
) -> Any:
    """Convert nodes to plain data. An unquoted ``no`` is a string where it is a language.

    Args:
        root: The node to convert.
        name_keys: Further keys whose values are names, never booleans.
        as_names: Whether every value is a name.
        share: Whether an aliased collection becomes one object. The parser has then limited the size.
        reject_ambiguous: Whether ``no`` is an error, rather than False, where it could be either.
    """
    size = 0
    shared: dict[tuple[int, KeyKind | None], Any] = {}

    def classify(key: Any) -> KeyKind:
        return KeyKind.NAMES if as_names or key in name_keys else classify_key(key)

    def convert_boolean(node: Node, key: Any) -> Any:
        key_kind = classify(key)
        if key_kind is KeyKind.AMBIGUOUS and node.spelling in _NO_SPELLINGS and reject_ambiguous:
            raise ConfigError(
                f'{node.origin}: {key} is no, which could be a language or a boolean. Write "no" in quotes, '
                "or false."
            )
        return node.spelling if key_kind is KeyKind.NAMES else node.value

    def convert_list(items: list[Node], key: Any, depth: int) -> list[Any]:
        other_values = [item.value for item in items if item.spelling not in _NO_SPELLINGS]
        has_languages = len(other_values) < len(items) and (
            classify(key) is not KeyKind.OTHER or are_language_codes(other_values)
        )
        return [
            item.spelling if has_languages and item.spelling in _NO_SPELLINGS else convert(item, key, depth)
            for item in items
        ]

    def convert(node: Node, key: Any, depth: int) -> Any:
        nonlocal size
        value = node.value
        value_type = type(value)
        if value_type is not dict and value_type is not list:
            if value_type is bool and node.spelling in AMBIGUOUS_BOOLEANS:
                return convert_boolean(node, key)
            return set(value) if value_type is set else value
        if depth > MAX_DEPTH:
            raise make_depth_error(node.origin)
        if share:
            identity = id(value), classify(key) if value_type is list else None
            if identity in shared:
                return shared[identity]
        elif (size := size + len(value)) > MAX_NODES:
            raise make_size_error(node.origin, MAX_NODES)
        plain: Any
        if value_type is dict:
            plain = {name: convert(child, name, depth + 1) for name, child in value.items()}
        else:
            plain = convert_list(value, key, depth + 1)
        if share:
            shared[identity] = plain
        return tuple(plain) if type(node) is TupleNode else plain

    return convert(root, None, 1)


def from_plain(data: object, source: str) -> Node:
    """Convert mappings, lists and tuples to nodes. Any other object is a leaf."""
    size = 0

    def convert(value: Any, depth: int) -> Node:
        nonlocal size
        if isinstance(value, str):
            return (Template if is_template(value) else Node)(value, source)
        if not (isinstance(value, Mapping | list) or type(value).__name__ in ("tuple", "ListConfig")):
            return Node(value, source)
        if depth > MAX_DEPTH:
            raise ConfigError(f"{make_depth_error(source)} Does it contain itself?")
        if (size := size + len(value)) > MAX_NODES:
            raise make_size_error(source, MAX_NODES)
        if isinstance(value, Mapping):
            return Node({key: convert(child, depth + 1) for key, child in value.items()}, source)
        node_class = TupleNode if type(value) is tuple else Node
        return node_class([convert(child, depth + 1) for child in value], source)

    return convert(data, 1)


def iter_leaf_origins(
    node: Node, path: KeyPath = (), origin: Origin | None = None
) -> Iterator[tuple[KeyPath, Origin]]:
    """Yield the path and origin of each scalar and empty collection.

    A value that a placeholder copied has the origin of that placeholder.
    """
    for key, child in iter_children(node):
        placeholder_origin = origin or (child.origin if child.template else None)
        if type(child.value) in (dict, list) and child.value:
            yield from iter_leaf_origins(child, (*path, key), placeholder_origin)
        else:
            yield (*path, key), placeholder_origin or child.origin


def iter_leaf_values(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of each node that is neither a dict nor a list."""
    if type(node.value) not in (dict, list):
        yield path, node.value
    for key, child in iter_children(node):
        yield from iter_leaf_values(child, (*path, key))


def get_origins(root: Node) -> dict[str, Origin]:
    """Return the origin of each leaf by dotted path."""
    return {format_path(path): origin for path, origin in iter_leaf_origins(root)}


def is_same_data(first: Any, second: Any) -> bool:
    """Compare plain data, with ``1``, ``True`` and ``1.0`` distinct and NaN equal to itself."""
    if type(first) is not type(second):
        return False
    if type(first) is dict:
        return first.keys() == second.keys() and all(is_same_data(first[key], second[key]) for key in first)
    if type(first) is list:
        return len(first) == len(second) and all(map(is_same_data, first, second))
    return bool(first == second or (first != first and second != second))


def describe_type(node: Node) -> str:
    """Return the type of a value for an error message, which must not show the value: it may be a secret."""
    names = {dict: "a mapping", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}
    return names.get(type(node.value), "a number" if type(node.value) in (int, float) else "an object")


def describe_container(node: Node) -> str:
    """Return the type of a value that a path cannot enter, with the length if it is a list."""
    return f"a list of {len(node.value)}" if type(node.value) is list else describe_type(node)
