"""Follow classes, functions, modules and packages that were moved or renamed after a save."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_cfg.errors import ConfigError
from lightning_cfg.graph.nodes import NAMING_KINDS, Graph, Node, NodeInterner
from lightning_cfg.reflection.stored_names import MAIN_MODULE, get_qualified_name


class Renaming:
    """A validated ``rename=`` argument.

    Args:
        rename: Maps a stored dotted name, or a prefix of one, to a class, function, module or dotted name.

    Attributes:
        symbols: The classes and functions among the values, by their new names.

    Raises:
        ConfigError: If a key or a value has another form.
    """

    def __init__(self, rename: Mapping[str, Any] | None) -> None:
        if not isinstance(rename, Mapping | None):
            raise ConfigError(
                f"rename= must be a mapping such as {{'old.module.Class': NewClass}}, but got {rename!r:.80}."
            )
        self.symbols: dict[str, Any] = {}
        self._new_names: dict[str, str] = {}
        self._used_keys: set[str] = set()
        for old_name, target in (rename or {}).items():
            if not _is_dotted_name(old_name):
                raise ConfigError(
                    f"A key of rename= must be a dotted name such as 'old.Class', but got {old_name!r:.80}."
                )
            self._new_names[old_name] = self._register_target(old_name, target)

    @property
    def unused_keys(self) -> list[str]:
        """The keys that have matched no name so far."""
        return [key for key in self._new_names if key not in self._used_keys]

    def rename(self, name: str, main_module: str | None = None) -> str:
        """Return ``name`` with its longest matching prefix replaced.

        A name in ``__main__`` also matches under ``main_module``, the module name of the training script.
        """
        spellings = [name]
        if main_module and name.startswith(f"{MAIN_MODULE}."):
            spellings.append(main_module + name.removeprefix(MAIN_MODULE))
        matches = [
            (spelling[len(key) :], key)
            for spelling in spellings
            for key in self._new_names
            if spelling == key or spelling.startswith(f"{key}.")
        ]
        if not matches:
            return name
        suffix, key = min(matches, key=lambda match: len(match[0]))
        self._used_keys.add(key)
        return self._new_names[key] + suffix

    def apply(self, graph: Graph) -> Graph:
        """Return ``graph`` with the names of its classes and functions replaced."""
        if not self._new_names:
            return graph
        interner = NodeInterner()

        def rename_node(node: Node) -> Node:
            if node.kind not in NAMING_KINDS or (head := self.rename(node.head, graph.main)) == node.head:
                return node
            return interner.make_node(node.kind, head, node.keys, node.children, node.roles)

        initialised = {self.rename(name, graph.main): names for name, names in graph.initialised.items()}
        return replace(graph, root=interner.rewrite_nodes(graph.root, rename_node), initialised=initialised)

    def _register_target(self, old_name: str, target: Any) -> str:
        if inspect.ismodule(target):
            return target.__name__
        if _is_dotted_name(target):
            return str(target)
        if not (callable(target) and (new_name := get_qualified_name(target))):
            raise ConfigError(
                f"rename[{old_name!r}] must be a class, a function, a module or a dotted name, but got "
                f"{target!r:.80}."
            )
        self.symbols[new_name] = target
        return new_name


def _is_dotted_name(value: Any) -> bool:
    return isinstance(value, str) and all(
        part.isidentifier() or part == "<locals>" for part in value.split(".")
    )
