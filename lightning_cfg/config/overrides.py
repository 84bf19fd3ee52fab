"""Apply one assignment, such as ``model.lr=3e-4`` or a flag, to a merged config."""

import re
from functools import partial
from typing import Any, NamedTuple

from lightning_cfg.config.composer import compose_document
from lightning_cfg.config.merging import Combine, DeferredMerge, append_nodes, is_append_key, merge_nodes
from lightning_cfg.config.nodes import (
    MAX_DEPTH,
    Node,
    Template,
    describe_container,
    find_key,
    iter_descendants,
    make_depth_error,
)
from lightning_cfg.config.scalars import parse_scalar
from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.key_paths import parse_path

CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")

_ASSIGNMENT = re.compile(r'((?:[^="]|"(?:[^"\\]|\\.)*")+)=(.*)', re.DOTALL)
_UNSUPPORTED_PREFIXES = ("+", "~", "--")  # Those of Hydra and of a flag.
_YAML_VALUE = re.compile(r"""["'\[]|\{\s*(?:\}$|["']|[^{}]*: )""")  # Excludes {epoch}-{step:02d}.


class Override(NamedTuple):
    """An assignment to the path ``keys``, or an addition to the list there if ``appends`` is set."""

    keys: tuple[str, ...]
    value: Node
    appends: bool = False

    def apply(self, root: Node, *, shorthand: bool = False) -> Node:
        """Return a copy of ``root`` with the assignment.

        Args:
            root: The merged config.
            shorthand: Whether LightningCLI's short forms apply: a string that replaces a mapping is its
                ``class_path``, and a key after a list belongs to the last item.
        """
        combine = append_nodes if self.appends else _merge_or_set_class if shorthand else merge_nodes
        return _assign_value(self.keys, combine, shorthand, root, self.value)


def parse_override(text: str) -> Override:
    """Parse ``a.b=value`` or ``a.b+=value``."""
    assignment = _ASSIGNMENT.fullmatch(text) if isinstance(text, str) else None
    if assignment is None:
        raise ConfigError(f"The override {text!r} is not of the form key=value, such as model.lr=3e-4.")
    path = assignment[1].strip()
    if path.startswith(_UNSUPPORTED_PREFIXES):  # The prefix would become part of a key that nothing reads.
        key = path.lstrip("+~-")
        remedy = f"{key}=null to clear the value" if path[0] == "~" else f"{key}=..., which also adds a key"
        raise ConfigError(f"override {path}: an override takes no prefix. Write {remedy}.")
    return make_override(path, assignment[2], f"override {path}")


def make_override(path: str, value: str, source: str) -> Override:
    """Return the override of ``path``. Errors and origins show ``source``, never the value."""
    appends = is_append_key(path)
    keys = parse_path(path[:-1] if appends else path)
    if not keys or keys[0] == "extends":
        raise ConfigError(f"{source}: name a key to set. Only a file can set extends.")
    if len(keys) > MAX_DEPTH:
        raise make_depth_error(source[:80])
    return Override(keys, _parse_value(value, source), appends)


def _parse_value(text: str, source: str) -> Node:
    # Only quotes and brackets start YAML, so that a bare value can contain `#` and `: `.
    text = text.strip() or text
    if not _YAML_VALUE.match(text):
        return Template(text, source) if "${" in text else Node(parse_scalar(text), source, None, text)
    value = compose_document(text, source, check_typos=True)
    for node in iter_descendants(value):
        node.line = None
    return value


def _assign_value(
    keys: tuple[str, ...], combine: Combine, shorthand: bool, base: Node | None, update: Node
) -> Node:
    if not keys:
        if base and type(base.value) is dict and (update.spelling or "").startswith("{"):
            raise ConfigError(
                f"{update.origin}: the value is one string, and would replace the mapping at {base.origin}. "
                "Put a space after each colon, as in {lr: 0.001}."
            )
        return combine(base, update)
    if isinstance(base, Template):
        return DeferredMerge(base, update, partial(_assign_value, keys, combine, shorthand))
    if base is None or base.value is None:
        base = update.with_value({})
    elif shorthand and type(base.value) is str:
        base = base.with_value({"class_path": base})
    container: Any = base.value
    if find_key(container, keys) is None:
        keys = (*_get_implied_segment(container, keys[0], shorthand), *keys)
    match = find_key(container, keys)
    if match is None and type(container) is not dict:
        raise ConfigError(
            f"{update.origin}: there is no {keys[0]!r} in {describe_container(base)}, "
            f"which {base.origin} sets."
        )
    key, segment_count = match or (_parse_new_key(container, keys[0]), 1)
    container = container.copy()
    child = container[key] if match else None
    container[key] = _assign_value(keys[segment_count:], combine, shorthand, child, update)
    return base.with_value(container)


def _parse_new_key(container: dict[Any, Node], segment: str) -> object:
    """Return ``segment`` as an integer if all keys are integers, as for class weights or epochs."""
    key = parse_scalar(segment)
    return key if type(key) is int and set(map(type, container)) == {int} else segment


def _get_implied_segment(container: Any, key: str, shorthand: bool) -> tuple[str, ...]:
    """Return the segment that a short form omits, such as ``init_args`` in ``model.lr``."""
    if type(container) is list:
        return ("-1",) if shorthand and container and not key.removeprefix("-").isdecimal() else ()
    if type(container) is not dict or key in CLASS_KEYS or container.keys().isdisjoint(CLASS_KEYS):
        return ()
    dict_kwargs = container.get("dict_kwargs")
    return ("dict_kwargs",) if dict_kwargs and find_key(dict_kwargs.value, (key,)) else ("init_args",)


def _merge_or_set_class(base: Node | None, update: Node) -> Node:
    if base is None or type(base.value) is not dict or type(update.value) is not str:
        return merge_nodes(base, update)
    if isinstance(update, Template):
        return DeferredMerge(base, update, _merge_or_set_class)
    spec = {"init_args": base} if base.value.keys().isdisjoint(CLASS_KEYS) else base.value
    return update.with_value({**spec, "class_path": update})
