"""Load a config file: merge its parents, apply overrides, derive ``corpus`` and resolve placeholders."""

from collections.abc import Iterable
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from lightning_cfg.config.files import read_layers
from lightning_cfg.config.merging import merge_nodes
from lightning_cfg.config.nodes import Node, Origin, iter_leaf_origins, to_plain
from lightning_cfg.config.overrides import Override, parse_override
from lightning_cfg.config.pool_names import parse_name
from lightning_cfg.config.resolver import Resolver, Unresolved, get_pool_names
from lightning_cfg.utils.filesystem import PathLike
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path


@defer_garbage_collection()
def load_yaml(
    path: PathLike,
    language: str | None = None,
    *,
    overrides: Iterable[str] = (),
    unresolved: Unresolved = "error",
) -> dict[Any, Any]:
    """Load a YAML or JSON config file, with ``extends`` merged and placeholders resolved.

    Args:
        path: A path or an fsspec URL.
        language: Replaces the file's ``language``.
        overrides: Assignments such as ``model.lr=3e-4``, applied after ``language`` and before resolution.
        unresolved: ``"keep"`` leaves unknown placeholders as written, for files made for other tools.

    Returns:
        The config as plain data.

    Raises:
        ConfigError: If a file, an override or a placeholder is invalid. The message has the file and line.

    Example:
        >>> load_yaml("train.yaml", "de", overrides=["model.lr=3e-4"])["model"]["lr"]
        0.0003
    """
    return resolve_config(_load_with_overrides(path, language, overrides), unresolved)[0]


class ExplainedValue(NamedTuple):
    """A resolved value and the fields of its ``Origin``."""

    value: Any
    source: str
    line: int | None
    template: str | None


class Explanation(dict[str, ExplainedValue]):
    """The values of a config by dotted path. It prints as one line per value."""

    def __str__(self) -> str:
        return "\n".join(
            f"{path} = {value!r}  # {Origin(source, line)}" + (f", from {template!r}" if template else "")
            for path, (value, source, line, template) in self.items()
        )


@defer_garbage_collection()
def explain(
    path: PathLike,
    language: str | None = None,
    *,
    overrides: Iterable[str] = (),
    unresolved: Unresolved = "error",
) -> Explanation:
    """Load a config file like ``load_yaml``, and report the origin of each value.

    Args:
        path: A path or an fsspec URL.
        language: Replaces the file's ``language``.
        overrides: Assignments such as ``model.lr=3e-4``.
        unresolved: ``"keep"`` leaves unknown placeholders as written.

    Returns:
        The ``value``, ``source``, ``line`` and ``template`` of each leaf, by dotted path.

    Raises:
        ConfigError: If a file, an override or a placeholder is invalid.

    Example:
        >>> explain("train.yaml")["model.lr"].source
        'base.yaml'
    """
    values, root = resolve_config(_load_with_overrides(path, language, overrides), unresolved)
    return Explanation(
        (format_path(keys), ExplainedValue(reduce(getitem, keys, values), *origin))
        for keys, origin in iter_leaf_origins(root)
    )


def merge_files(*paths: PathLike) -> Node:
    """Merge the files and their parents, without resolving placeholders."""
    return reduce(merge_nodes, read_layers(*paths), Node({}, "config"))


def resolve_config(merged: Node, unresolved: Unresolved = "error") -> tuple[dict[Any, Any], Node]:
    """Return the resolved values of ``merged`` as plain data and as nodes."""
    resolver = Resolver(merged, unresolved)
    root = resolver.resolve_all(add_corpus=True)
    return to_plain(root, name_keys=resolver.names.leaf_keys), root


def _load_with_overrides(path: PathLike, language: str | None, overrides: Iterable[str]) -> Node:
    root = merge_files(path)
    if language is not None:
        value = Node(parse_name(language, "language"), "language argument")
        root = Override(get_pool_names(root).member_path, value).apply(root)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        root = parse_override(override).apply(root)
    return root
