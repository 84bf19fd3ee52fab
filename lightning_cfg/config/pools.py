"""Get the pool that a run trains on, and the run's checkpoint directory."""

import os
import re
from collections.abc import Mapping
from typing import Any

from lightning_cfg.config.conversion import convert_to_nodes
from lightning_cfg.config.merging import merge_nodes
from lightning_cfg.config.nodes import describe_type, from_plain
from lightning_cfg.config.pool_names import make_pool_key, read_pool_names
from lightning_cfg.config.resolver import CHECKPOINT_DIR_PATH, Resolver
from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.filesystem import PathLike


def get_pool_members(cfg: Mapping[Any, Any], *, pool: str | None = None) -> list[str]:
    """Return the sorted, distinct members of the pool. The arguments are those of ``pool_key``."""
    return _make_resolver(cfg, pool, None).get_pool_members()


def pool_key(cfg: Mapping[Any, Any], *, pool: str | None = None) -> str | None:
    """Return the name of a config's pool: ``multi_`` and its sorted, distinct members.

    Args:
        cfg: The config.
        pool: The dotted path of the pool. The default is ``pool_names.pool``, else ``pretrain_languages``.

    Returns:
        A valid directory name, or None if there is no pool.

    Raises:
        ConfigError: If a member is not a name.

    Example:
        >>> pool_key({"pretrain_languages": ["en", "de"]})
        'multi_de-en'
    """
    return make_pool_key(get_pool_members(cfg, pool=pool))


def checkpoint_dir(
    cfg: Mapping[Any, Any],
    default: PathLike | None = None,
    *,
    pool: str | None = None,
    member: str | None = None,
) -> str | None:
    """Return the resolved ``checkpoint.dir``.

    In a pooled run, the pool key replaces ``${language}``, and a last segment that equals the language or a
    member of the pool.

    Args:
        cfg: The config.
        default: Used, and resolved in the same way, if ``checkpoint.dir`` is not set.
        pool: The dotted path of the pool. The default is ``pool_names.pool``, else ``pretrain_languages``.
        member: The dotted path of the language. The default is ``pool_names.member``, else ``language``.

    Returns:
        The directory, or None if neither ``checkpoint.dir`` nor ``default`` is set.

    Raises:
        ConfigError: If the value is not a path, or one of its placeholders has no value.

    Example:
        >>> checkpoint_dir({"pretrain_languages": ["en", "de"], "checkpoint": {"dir": "runs/${language}"}})
        'runs/multi_de-en'
    """
    resolver = _make_resolver(cfg, pool, member)
    node = resolver.resolve_path(CHECKPOINT_DIR_PATH)
    setting = default if node is None or node.value in (None, "") else node.value
    if isinstance(setting, os.PathLike) or (setting is default and setting is not None):
        resolver = _make_resolver(cfg, pool, member, directory=os.fspath(setting))
        node = resolver.resolve_path(CHECKPOINT_DIR_PATH)
    if setting is None or node is None:
        return None
    if type(node.value) is not int and not isinstance(node.value, str):
        raise ConfigError(f"checkpoint.dir must be a path, got {describe_type(node)}.")

    directory = str(node.value)
    members = resolver.get_pool_members()
    if not members:
        return directory
    language = resolver.resolve_path(resolver.names.member_path)
    names = [*members, str(language.value)] if language and language.value else members
    stripped = directory.rstrip("/\\")
    # Longest first, because a member such as org/name spans several segments.
    for name in sorted(names, key=len, reverse=True):
        parent = stripped.removesuffix(name)
        if parent != stripped and re.fullmatch(r"[/\\]?", parent[-1:]):
            return f"{parent}{make_pool_key(members)}{directory[len(stripped) :]}"
    return directory


def _make_resolver(
    cfg: Mapping[Any, Any], pool: str | None, member: str | None, directory: str | None = None
) -> Resolver:
    section = cfg.get("pool_names") if isinstance(cfg, Mapping) else getattr(cfg, "pool_names", None)
    names = read_pool_names(section, pool, member)
    root = convert_to_nodes({} if cfg is None else cfg, names)
    if directory is not None:
        root = merge_nodes(root, from_plain({"checkpoint": {"dir": directory}}, "config"))
    return Resolver(root, names=names)
