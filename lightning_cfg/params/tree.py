"""A model as a tree of names, the input of selectors, counts and summary tables. Imports no torch."""

from collections.abc import Iterator
from typing import Any

from lightning_cfg.errors import ParameterError
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path

MAX_ALIAS_COUNT = 200_000

_NO_CHILDREN: Any = ()


class ModelNode:
    """One name in a model: a module, a parameter, or a plain container that holds one.

    A new node is appended to its parent's children.

    Attributes:
        name: The last segment of the path.
        classes: The dotted names of the value's class and of its bases.
        value: The module, parameter or container.
        registered: Whether torch tracks the value, and therefore moves, saves and synchronizes it.
        alias_of: For the second and later names of a shared value, the node of its first name.
        total: The number of parameter elements. It is 0 for an alias, and until it is counted.
        trainable: The part of ``total`` that requires a gradient.
        length: The length of a plain sequence, whose items are children only if they hold a parameter.
    """

    __slots__ = (
        "alias_of",
        "children",
        "classes",
        "is_parameter",
        "length",
        "name",
        "parent",
        "registered",
        "total",
        "trainable",
        "value",
    )

    def __init__(
        self,
        name: str,
        classes: tuple[str, ...],
        parent: "ModelNode | None" = None,
        value: Any = None,
        is_parameter: bool = False,
        registered: bool = True,
    ) -> None:
        self.name = name
        self.classes = classes
        self.parent = parent
        self.value = value
        self.is_parameter = is_parameter
        self.registered = registered
        self.children: list[ModelNode] = _NO_CHILDREN if is_parameter else []
        self.alias_of: ModelNode | None = None
        self.total = self.trainable = 0
        self.length: int | None = None
        if parent is not None:
            parent.children.append(self)

    def __repr__(self) -> str:
        return f"ModelNode({self.path!r}, {self.class_name})"

    @property
    def class_name(self) -> str:
        """The unqualified name of the value's class."""
        return self.classes[0].rpartition(".")[2] if self.classes else ""

    @property
    def original(self) -> "ModelNode":
        """The node of the value's first name."""
        return self.alias_of or self

    @property
    def path(self) -> str:
        """The path from the root. For the paths of many nodes, ``iter_paths`` is faster."""
        return format_path(reversed([node.name for node in self.iter_to_root() if node.parent is not None]))

    def iter_to_root(self) -> Iterator["ModelNode"]:
        """Yield this node, then each of its ancestors."""
        node: ModelNode | None = self
        while node is not None:
            yield node
            node = node.parent

    def list_depth_first(self) -> list["ModelNode"]:
        """Return this node and its descendants in pre-order, which is the order of ``state_dict``."""
        nodes = []
        stack = [self]
        while stack:
            node = stack.pop()
            nodes.append(node)
            if node.children:
                stack += node.children[::-1]
        return nodes

    def list_breadth_first(self) -> list["ModelNode"]:
        """Return this node and its descendants by depth, which is several times faster than pre-order."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes

    def iter_paths(self) -> Iterator[tuple[str, "ModelNode"]]:
        """Yield each descendant with its path from this node, in pre-order."""
        suffixes = _PathSuffixes()
        stack = [("", iter(self.children))]
        while stack:
            parent_path, siblings = stack[-1]
            for node in siblings:
                suffix = suffixes[node.name]
                path = parent_path + suffix if parent_path else suffix.removeprefix(".")
                yield path, node
                if node.children:
                    stack.append((path, iter(node.children)))
                    break
            else:
                stack.pop()

    def add_alias(self, name: str, original: "ModelNode") -> "ModelNode":
        """Add and return a child that is another name for ``original``."""
        alias = ModelNode(
            name, original.classes, self, original.value, original.is_parameter, original.registered
        )
        alias.alias_of = original
        return alias


class _PathSuffixes(dict[str, str]):
    """A cache of the text that each name appends to its parent's path."""

    def __missing__(self, name: str) -> str:
        suffix = self[name] = f".{name}" if name.isalnum() else format_path(["_", name])[1:]
        return suffix


def accumulate_counts(root: ModelNode) -> None:
    """Add each node's counts to its ancestors. Call once, after the parameter nodes are counted."""
    for node in reversed(root.list_breadth_first()[1:]):
        if node.total and node.parent is not None:
            node.parent.total += node.total
            node.parent.trainable += node.trainable


@defer_garbage_collection()
def expand_aliases(root: ModelNode) -> dict[ModelNode, list[ModelNode]]:
    """Give each alias of a shared module its own descendants, as ``state_dict`` does.

    Counting does not need this step, whose cost is exponential in the nesting of shared modules.

    Returns:
        The aliases of each node that has any.

    Raises:
        ParameterError: If that would add more than ``MAX_ALIAS_COUNT`` nodes.
    """
    aliases = [node for node in root.list_breadth_first() if node.alias_of is not None]
    max_length = len(aliases) + MAX_ALIAS_COUNT
    aliases_by_original: dict[ModelNode, list[ModelNode]] = {}
    for alias in aliases:  # The list grows during the loop.
        original = alias.original
        aliases_by_original.setdefault(original, []).append(alias)
        if alias.children or not original.children:
            continue
        if sum(node.original is original for node in alias.iter_to_root()) > 1:  # A cycle.
            continue
        alias.length = original.length
        aliases += [alias.add_alias(child.name, child.original) for child in original.children]
        if len(aliases) > max_length:
            raise ParameterError(
                f"Shared modules, such as {original.path!r}, give the model more than {MAX_ALIAS_COUNT:,} "
                "aliases, which is too many to list or select from. Register each shared module once."
            )
    return aliases_by_original
