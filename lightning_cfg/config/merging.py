"""Merge a child's values into its parents' values."""

from collections.abc import Callable

from lightning_cfg.config.nodes import JsonObject, Node, Template, describe_type
from lightning_cfg.errors import ConfigError

Combine = Callable[[Node | None, Node], Node]


class DeferredMerge(Template):
    """A merge that involves a placeholder, and is applied when that is resolved."""

    __slots__ = ("base", "combine", "update")

    def __init__(self, base: Node | None, update: Node, combine: Combine) -> None:
        super().__init__(None, update.source, update.line)
        self.base, self.update, self.combine = base, update, combine


class AppendedList(Node):
    """A list that only ``key+`` has set, so that a constructor's default precedes its items."""

    __slots__ = ()


def merge_nodes(base: Node | None, update: Node) -> Node:
    """Merge ``update`` into ``base``: mappings merge recursively, ``key+`` appends, and the rest replaces."""
    if type(update.value) is not dict:
        return append_nodes(base, update) if type(update) is AppendedList else update
    if isinstance(base, Template):
        return DeferredMerge(base, update, merge_nodes)
    base_entries = base.value if base is not None and type(base.value) is dict else {}
    entries = dict(base_entries)
    additions = []
    for key, node in update.value.items():
        if type(key) is str and key[-1:] == "+" and is_append_key(key):
            if key[0] == "\\":
                key = key[1:]
            # Programs write JSON without escapes, so there `Na+` is a key unless a parent sets only `Na`.
            elif type(update) is not JsonObject or (key[:-1] in base_entries and key not in base_entries):
                additions.append((key[:-1], node))
                continue
        entries[key] = merge_nodes(entries.get(key), node) if type(node.value) in (dict, list) else node
    for key, node in additions:
        entries[key] = append_nodes(entries.get(key), node)
    return update.with_value(entries)


def is_append_key(key: str) -> bool:
    """Return whether ``key`` is like ``callbacks+``, unlike ``c++``. A leading backslash escapes it."""
    return key[-1:] == "+" and key[-2:-1] not in ("", "+", "\\")


def append_nodes(base: Node | None, update: Node) -> Node:
    """Extend the list ``base`` by the items of ``update``, or by ``update`` itself if it is not a list."""
    if isinstance(base, Template) or isinstance(update, Template):
        return DeferredMerge(base, update, append_nodes)
    if base is not None and base.value is not None and type(base.value) is not list:
        raise ConfigError(
            f"{update.origin}: + appends to a list, but {base.origin} sets {describe_type(base)}. "
            "Make that a list, or remove the + to replace it."
        )
    new_items = update.value if type(update.value) is list else [] if update.value is None else [update]
    node_class = AppendedList if base is None or isinstance(base, AppendedList) else Node
    return node_class([*((base and base.value) or ()), *new_items], update.source, update.line)
