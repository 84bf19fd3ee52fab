"""Resolve the placeholders in a tree of nodes."""

import os
from collections.abc import Generator
from typing import Any, Literal

from lightning_cfg.config.merging import DeferredMerge
from lightning_cfg.config.nodes import (
    MAX_NODES,
    Node,
    Template,
    count_expanded_values,
    find_key,
    iter_children,
    make_size_error,
    to_plain,
)
from lightning_cfg.config.pool_names import (
    PoolNames,
    make_pool_key,
    parse_name,
    parse_pool_members,
    read_pool_names,
)
from lightning_cfg.config.references import (
    Parts,
    UnresolvedPlaceholder,
    describe_missing_key,
    parse_environment_reference,
    parse_reference,
    strip_quotes,
)
from lightning_cfg.config.scalars import AMBIGUOUS_BOOLEANS
from lightning_cfg.config.templates import Placeholder, is_template, mark_resolved, split_template
from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.key_paths import KeyPath, format_path

Unresolved = Literal["error", "keep"]

MAX_CHARACTERS = 50_000_000
CHECKPOINT_DIR_PATH = ("checkpoint", "dir")

#: A node to resolve, its path, and whether ``${language}`` is the pool key there.
type Dependency = tuple[Node, KeyPath, bool]
#: Yields each dependency and receives its value. One loop runs all tasks, so a chain can have any length.
type Task[T] = Generator[Dependency, Node, T]


class _DerivedCorpus(Template):
    """The value of ``corpus`` in a config that does not set it."""

    __slots__ = ()


def get_pool_names(root: Node) -> PoolNames:
    """Return the names that the ``pool_names`` section of ``root`` sets."""
    section = root.value.get("pool_names")
    return read_pool_names(section and to_plain(section))


class Resolver:
    """Resolves the values of one mapping, each at most once."""

    def __init__(self, root: Node, unresolved: Unresolved = "error", names: PoolNames | None = None) -> None:
        if unresolved not in ("error", "keep"):
            raise ConfigError(f"unresolved must be 'error' or 'keep', got {unresolved!r}.")
        self.names = names or get_pool_names(root)
        self._member_path = self.names.member_path
        self._keep_unresolved = unresolved == "keep"
        self._original_root = self._root = root
        corpus = root.value.get("corpus")
        if corpus is None or (corpus.value is None and not isinstance(corpus, Template)):
            self._root = root.with_value({**root.value, "corpus": _DerivedCorpus(None, "corpus")})
        self._resolved: dict[Dependency, Node] = {}
        self._pool: tuple[list[str], str | None] | None = None
        self._character_count = self._copied_value_count = 0

    def resolve_all(self, *, add_corpus: bool) -> Node:
        """Resolve the whole mapping. ``${corpus}`` always has a value; ``add_corpus`` adds it as a key."""
        root = self._run_task(self._resolve_collection(self._root, (), False))
        if self._root is not self._original_root and (not add_corpus or root.value["corpus"].value is None):
            if "corpus" in self._original_root.value:
                root.value["corpus"] = self._original_root.value["corpus"]
            else:
                del root.value["corpus"]
        return root

    def resolve_path(self, keys: tuple[str, ...]) -> Node | None:
        """Resolve only the value at ``keys``, and return None if there is none."""
        try:
            return self._run_task(self._resolve_reference(keys, False))
        except UnresolvedPlaceholder:
            return None

    def get_pool_members(self) -> list[str]:
        """Return the sorted, distinct members of the pool."""
        return self._run_task(self._resolve_pool())[0]

    def _run_task[T](self, task: Task[T]) -> T:
        tasks: list[Task[Any]] = [task]
        pending: dict[Dependency, None] = {}
        result: Any = None
        while True:
            try:
                dependency = tasks[-1].send(result)
            except StopIteration as stop:
                tasks.pop()
                result = stop.value
                if not tasks:
                    return result  # type: ignore[no-any-return]
                self._resolved[pending.popitem()[0]] = result
                continue
            result = self._resolved.get(dependency)
            if result is None:
                if dependency in pending:
                    raise _make_cycle_error(list(pending), dependency)
                pending[dependency] = None
                is_text = isinstance(dependency[0], Template)
                tasks.append((self._resolve_template if is_text else self._resolve_collection)(*dependency))

    def _resolve_collection(self, node: Node, path: KeyPath, pooled: bool) -> Task[Node]:
        items = node.value.copy()
        for key, child in iter_children(node):
            if type(child.value) in (dict, list) or isinstance(child, Template):
                items[key] = yield child, (*path, key), pooled
        return node.with_value(items)

    def _resolve_node(self, node: Node, path: KeyPath, pooled: bool) -> Task[Node]:
        if type(node.value) in (dict, list) or isinstance(node, Template):
            return (yield node, path, pooled)
        return node

    def _resolve_template(self, node: Node, path: KeyPath, pooled: bool) -> Task[Node]:
        if isinstance(node, _DerivedCorpus):
            return (yield from self._derive_corpus())
        if isinstance(node, DeferredMerge):
            base = node.base and (yield from self._resolve_node(node.base, path, pooled))
            return node.combine(base, (yield from self._resolve_node(node.update, path, pooled)))
        if path in (CHECKPOINT_DIR_PATH, CHECKPOINT_DIR_PATH[:1]) and not pooled:
            pooled = bool((yield from self._resolve_pool())[0])
        self._count_characters(node.value, node)  # Aliases can repeat a long template.
        try:
            parts = split_template(node.value)
        except ValueError as error:
            if self._keep_unresolved:
                return node.with_value(node.value)
            raise ConfigError(f"{_format_location(node, path)}: {error}.") from None

        chunks = []
        has_unresolved = False
        for part in parts:
            if isinstance(part, str):
                chunks.append(part)
                continue
            try:
                target = yield from self._resolve_placeholder(part, path, pooled)
                if len(parts) == 1:
                    self._count_copied_values(target, node, path)
                    return Node(target.value, node.source, node.line, target.spelling, None, node.value)
                chunks.append(self._format_value(target))
                has_unresolved |= isinstance(target.value, str) and is_template(target.value)
            except UnresolvedPlaceholder as error:
                if not self._keep_unresolved:
                    location = _format_location(node, path)
                    raise ConfigError(f"{location}: {part.text} {error.get_reason()}") from None
                chunks.append(part.text)
                has_unresolved = True
        text = "".join(chunks)
        value = text if has_unresolved else mark_resolved(text)
        return Node(value, node.source, node.line, template=node.value)

    def _resolve_placeholder(self, placeholder: Placeholder, path: KeyPath, pooled: bool) -> Task[Node]:
        if variable := parse_environment_reference(placeholder):
            return (yield from self._resolve_variable(*variable, path, pooled))
        reference = (yield from self._join_parts(placeholder.parts, path, pooled)).strip()
        return (yield from self._resolve_reference(parse_reference(reference, path), pooled))

    def _join_parts(self, parts: Parts, path: KeyPath, pooled: bool) -> Task[str]:
        chunks = []
        for part in parts:
            if not isinstance(part, str):
                part = self._format_value((yield from self._resolve_placeholder(part, path, pooled)))
            chunks.append(part)
        return "".join(chunks)

    def _resolve_variable(
        self, name_parts: Parts, default_parts: Parts | None, path: KeyPath, pooled: bool
    ) -> Task[Node]:
        name = strip_quotes((yield from self._join_parts(name_parts, path, pooled)))
        if name in os.environ:
            return Node(mark_resolved(os.environ[name]), "environment")
        if default_parts is None:
            raise UnresolvedPlaceholder(
                lambda: f"needs the variable {name}. Set it, or add a default: ${{oc.env:{name},default}}."
            )
        default = yield from self._join_parts(default_parts, path, pooled)
        return Node(
            None if default.strip() == "null" else mark_resolved(strip_quotes(default)), "environment"
        )

    def _resolve_reference(self, keys: tuple[Any, ...], pooled: bool) -> Task[Node]:
        if pooled and keys == self._member_path:
            return Node((yield from self._resolve_pool())[1], self.names.pool)
        node = self._root
        path: KeyPath = ()
        is_resolved = False
        while keys:
            match = find_key(node.value, keys)
            if match is None:
                raise UnresolvedPlaceholder(
                    lambda: describe_missing_key(node, path, keys, self.names)  # noqa: B023
                )
            key, segment_count = match
            node, path, keys = node.value[key], (*path, key), keys[segment_count:]
            if isinstance(node, Template):
                is_derived = isinstance(node, _DerivedCorpus)
                node, is_resolved = (yield node, path, pooled), True
                if is_derived and node.value is None:
                    raise UnresolvedPlaceholder(
                        lambda: f"has no value. Set corpus, {self.names.member} or {self.names.pool}."
                    )
        if node.value is False and node.spelling is None and path == self._member_path:
            parse_name(False, self.names.member)  # Raises, so that no directory is named False.
        return node if is_resolved else (yield from self._resolve_node(node, path, pooled))

    def _resolve_names(self, keys: tuple[str, ...]) -> Task[tuple[Any, str]]:
        """Return the name or names at ``keys``, or None, and the location for errors."""
        try:
            node = yield from self._resolve_reference(keys, False)
        except UnresolvedPlaceholder:
            return None, format_path(keys)
        return to_plain(node, as_names=True), _format_location(node, keys)

    def _resolve_pool(self) -> Task[tuple[list[str], str | None]]:
        """Return the members and the key of the pool."""
        if self._pool is None:
            members = parse_pool_members(*(yield from self._resolve_names(self.names.pool_path)))
            self._pool = members, make_pool_key(members)
        return self._pool

    def _derive_corpus(self) -> Task[Node]:
        if pool_key := (yield from self._resolve_pool())[1]:
            return Node(pool_key, f"derived from {self.names.pool}")
        member, location = yield from self._resolve_names(self._member_path)
        if member is False:
            parse_name(member, location)
        return Node(member if isinstance(member, str | int) else None, f"derived from {self.names.member}")

    def _format_value(self, node: Node) -> str:
        if node.value is None:
            raise UnresolvedPlaceholder(
                lambda: f"is null (see {node.origin}), so it cannot be part of a string. Set it."
            )
        text = node.spelling if node.spelling in AMBIGUOUS_BOOLEANS else str(to_plain(node))
        assert text is not None
        self._count_characters(text, node)
        return text

    def _count_copied_values(self, target: Node, placeholder: Node, path: KeyPath) -> None:
        """Enforce the size limit at each copy, because an oversized value cannot be merged or printed."""
        self._copied_value_count += count_expanded_values(target.value, len(path) + 1, placeholder.origin)
        if self._copied_value_count > MAX_NODES:
            raise make_size_error(placeholder.origin, MAX_NODES)

    def _count_characters(self, text: str, node: Node) -> None:
        self._character_count += len(text)
        if self._character_count > MAX_CHARACTERS:
            raise ConfigError(
                f"{node.origin}: placeholders expand past the limit of {MAX_CHARACTERS:,} characters."
            )


def _format_location(node: Node, path: KeyPath) -> str:
    return f"{node.origin}: {format_path(path)}"


def _make_cycle_error(pending: list[Dependency], repeated: Dependency) -> ConfigError:
    cycle = [*pending[pending.index(repeated) :], repeated]
    chain = " -> ".join(f"{format_path(path)} ({node.origin})" for node, path, _ in cycle)
    return ConfigError(f"Placeholders refer to each other in a cycle: {chain}.")
