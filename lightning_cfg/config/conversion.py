"""Convert the config objects of other libraries to nodes."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from lightning_cfg.config.nodes import Node, from_plain
from lightning_cfg.config.pool_names import (
    PoolNames,
    make_pool_key,
    parse_name,
    parse_pool_members,
    read_pool_names,
)
from lightning_cfg.config.templates import escape_templates, mark_resolved
from lightning_cfg.errors import ConfigError


def convert_to_nodes(cfg: object, names: PoolNames | None = None) -> Node:
    """Return the nodes of a mapping, an argparse or jsonargparse ``Namespace``, or a ``DictConfig``."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(cfg, omegaconf.DictConfig):
        try:
            cfg = _resolve_with_omegaconf(omegaconf, cfg, names)
        except omegaconf.errors.OmegaConfBaseException as error:
            raise ConfigError(f"OmegaConf cannot resolve the config: {error}") from error
    elif isinstance(cfg, Namespace):
        cfg = convert_namespaces(cfg)
    if not isinstance(cfg, Mapping):
        raise ConfigError(f"A config must be a mapping, got {type(cfg).__name__}.")
    return from_plain(cfg, "config")


def convert_namespaces(value: Any) -> Any:
    """Return ``value`` with a dict instead of each ``Namespace``, also inside lists and dicts."""
    if isinstance(value, Namespace):
        # jsonargparse marks keys that clash with its methods, and `as_dict` removes the marks.
        value = value.as_dict() if hasattr(type(value), "as_dict") else vars(value)
    if type(value) is dict:
        return {key: convert_namespaces(entry) for key, entry in value.items()}
    return type(value)(map(convert_namespaces, value)) if type(value) in (list, tuple) else value


def _resolve_with_omegaconf(omegaconf: Any, cfg: Any, names: PoolNames | None) -> Any:
    """Resolve ``cfg``, with ``${corpus}`` defined and the pool key as the language in ``checkpoint.dir``.

    OmegaConf does the resolution, because only it knows custom resolvers and the parents of a section.
    """

    def copy_with_value(original: Any, path: str, value: object) -> Any:
        copy = deepcopy(original)
        with omegaconf.read_write(copy), omegaconf.open_dict(copy):
            omegaconf.OmegaConf.update(copy, path, value, force_add=True)
        return copy

    def get_value(name: str) -> Any:
        return cfg.get(name) if name in cfg else omegaconf.OmegaConf.select(cfg, name)

    names = names or read_pool_names(cfg.get("pool_names"))
    pool_key = make_pool_key(parse_pool_members(get_value(names.pool), names.pool))
    member = get_value(names.member)
    corpus = pool_key or (parse_name(member, names.member) if member is False else member)
    is_corpus_derived = corpus is not None and cfg.get("corpus") is None
    prepared = copy_with_value(cfg, "corpus", corpus) if is_corpus_derived else cfg
    if pool_key:
        pooled = copy_with_value(prepared, names.member, pool_key)
        directory = omegaconf.OmegaConf.select(pooled, "checkpoint.dir")
        if isinstance(directory, str):
            prepared = copy_with_value(prepared, "checkpoint", {"dir": escape_templates(directory)})
    values = _resolve_section(omegaconf, prepared)
    if is_corpus_derived:
        del values["corpus"]
    return values


def _resolve_section(omegaconf: Any, section: Any) -> Any:
    """Return the plain values of ``section``. A value that OmegaConf cannot resolve stays as written."""
    values = omegaconf.OmegaConf.to_container(section)
    values = list(values) if isinstance(values, tuple) else values
    for key in values.keys() if isinstance(values, dict) else range(len(values)):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            value = section[key]
            if omegaconf.OmegaConf.is_config(value):
                value = _resolve_section(omegaconf, value)
            values[key] = mark_resolved(value) if type(value) is str else value
    return values
