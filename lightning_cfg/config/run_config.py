"""Convert any form of config that a callback accepts to one resolved, picklable value."""

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lightning_cfg.config.conversion import convert_to_nodes
from lightning_cfg.config.dialect import dump_yaml
from lightning_cfg.config.loader import merge_files, resolve_config
from lightning_cfg.config.merging import is_append_key
from lightning_cfg.config.nodes import Origin, from_plain, get_origins, to_plain
from lightning_cfg.config.recorded import format_recorded_header
from lightning_cfg.config.resolver import Resolver
from lightning_cfg.config.templates import escape_templates
from lightning_cfg.utils.filesystem import PathLike


@dataclass(frozen=True)
class RunConfig:
    """A resolved config, which is falsy when it is empty.

    Attributes:
        values: The resolved values.
        origins: The origin of each value by dotted path, if the config came from files or flags.
    """

    values: dict[Any, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.values)


if TYPE_CHECKING:
    type ConfigLike = PathLike | Mapping[Any, Any] | Namespace | RunConfig
else:
    # jsonargparse reads this from a callback's signature, so it has only the forms of a command line.
    ConfigLike = str | dict


def to_run_config(cfg: ConfigLike | None) -> RunConfig:
    """Return a resolved copy of a file, a mapping, a ``Namespace``, a ``DictConfig`` or a ``RunConfig``.

    An unknown placeholder in a mapping stays as written, because another tool may have loaded the mapping.
    """
    if cfg is None:
        return RunConfig()
    if isinstance(cfg, RunConfig):
        return RunConfig(to_plain(from_plain(cfg.values, "config")), dict(cfg.origins))
    if isinstance(cfg, str | os.PathLike):
        values, root = resolve_config(merge_files(cfg))
        return RunConfig(values, get_origins(root))
    return RunConfig(to_plain(Resolver(convert_to_nodes(cfg), "keep").resolve_all(add_corpus=False)))


def escape_config(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the data to write to a file from which ``load_yaml`` reads ``values``.

    A top-level ``extends``, which only a mapping from another tool can still have, is omitted.
    """
    own_values = {key: value for key, value in values.items() if key != "extends"}
    escaped: dict[Any, Any] = _escape_append_keys(escape_templates(own_values))
    return escaped


def dump_resolved_config(values: Mapping[Any, Any]) -> str:
    """Return a run's recorded config as a YAML file that ``ConfigCLI`` can run under any name."""
    escaped = escape_config(values)
    return format_recorded_header(escaped) + dump_yaml(escaped)


def _escape_append_keys(data: Any) -> Any:
    if type(data) is not dict:
        return data
    return {
        f"\\{key}" if type(key) is str and is_append_key(key) else key: _escape_append_keys(value)
        for key, value in data.items()
    }
