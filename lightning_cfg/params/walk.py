"""Iterate over every parameter of a model once, registered or not."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal, overload

from torch import nn

from lightning_cfg.params.scan import ModelScan, find_owner
from lightning_cfg.params.selector import Selector, SelectorLike
from lightning_cfg.params.tree import ModelNode, expand_aliases


class Entry:
    """An item of ``walk_params``. Paths are computed on access, so depth adds no cost to the walk."""

    def __init__(self, node: ModelNode, get_aliases: Callable[[], dict[ModelNode, list[ModelNode]]]) -> None:
        self._node = node
        self._get_aliases = get_aliases

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path!r})"

    @property
    def path(self) -> str:
        """The first path, without the segments that wrappers add."""
        return self._node.path

    @property
    def aliases(self) -> tuple[str, ...]:
        """The other paths of a shared value."""
        return tuple(alias.path for alias in self._get_aliases().get(self._node, ()))

    @property
    def owner(self) -> nn.Module | None:
        """The nearest enclosing module."""
        return find_owner(self._node)

    @property
    def registered(self) -> bool:
        """Whether torch tracks the value, and therefore moves, saves and synchronizes it."""
        return self._node.registered


class ParamEntry(Entry):
    """A parameter that ``walk_params`` found."""

    @property
    def param(self) -> nn.Parameter:
        """The parameter."""
        parameter: nn.Parameter = self._node.value
        return parameter


class ModuleEntry(Entry):
    """A submodule that ``walk_params`` found."""

    @property
    def module(self) -> nn.Module:
        """The module."""
        module: nn.Module = self._node.value
        return module


@overload
def walk_params(
    model: object, match: SelectorLike | None = None, *, recurse: bool = True, modules: Literal[False] = False
) -> Iterator[ParamEntry]: ...
@overload
def walk_params(
    model: object, match: SelectorLike | None = None, *, recurse: bool = True, modules: bool
) -> Iterator[ParamEntry | ModuleEntry]: ...
def walk_params(
    model: object, match: SelectorLike | None = None, *, recurse: bool = True, modules: bool = False
) -> Iterator[ParamEntry | ModuleEntry]:
    """Iterate over each parameter once, including those in plain lists, dicts and other objects.

    An object can define its traversal with a ``traverse_params()`` method that yields names and parameters.

    Args:
        model: A module, or any object that holds modules.
        match: A selector for the part to list. By default, the whole model.
        recurse: Whether to enter submodules.
        modules: Whether to also yield each submodule, before its parameters.

    Returns:
        Entries with ``path``, ``aliases``, ``owner``, ``registered``, and ``param`` or ``module``.

    Raises:
        SelectorError: If ``match`` is malformed or matches nothing.
        ParameterError: If a ``traverse_params()`` method yields an invalid item.

    Example:
        >>> [entry.path for entry in walk_params(nn.Sequential(nn.Linear(2, 2)))]
        ['0.weight', '0.bias']
    """
    root = ModelScan(model, recurse).root
    nodes = root.list_depth_first()
    if match is not None:
        nodes = list(filter(Selector(match).select(root).get_originals().__contains__, nodes))
    get_aliases = cache(lambda: expand_aliases(root))
    return (
        ParamEntry(node, get_aliases) if node.is_parameter else ModuleEntry(node, get_aliases)
        for node in nodes
        if node.alias_of is None
        and (node.is_parameter or (modules and node is not root and isinstance(node.value, nn.Module)))
    )
