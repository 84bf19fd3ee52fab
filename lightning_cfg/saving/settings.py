"""Resolve ``PoolCheckpoint``'s settings from its arguments, the ``checkpoint`` section and the defaults."""

import math
import os
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import PurePath
from typing import Any

from lightning_cfg.config.accessors import pretrained_checkpoint, save_best_enabled
from lightning_cfg.config.key_names import find_misspelled_key, is_user_key
from lightning_cfg.config.pools import checkpoint_dir
from lightning_cfg.config.scalars import parse_scalar
from lightning_cfg.errors import ConfigError, format_suggestions
from lightning_cfg.utils.notebook import is_interactive_session

_BOOLEANS = (True, False)
# Each setting's type, or its allowed values.
_SETTINGS: dict[str, type | tuple[object, ...]] = {
    "filename": str,
    "monitor": str,
    "mode": ("min", "max"),
    "if_exists": ("error", "archive", "version"),
    "async_save": ("auto", True, False),
    "incremental": _BOOLEANS,
    "save_last": (True, False, "link"),
    "save_top_k": int,
    "every_n_train_steps": int,
    "every_n_epochs": int,
    "train_time_interval": timedelta,
    "verbose": _BOOLEANS,
    "save_on_exception": _BOOLEANS,
    "save_weights_only": _BOOLEANS,
    "auto_insert_metric_name": _BOOLEANS,
    "save_on_train_epoch_end": _BOOLEANS,
    "enable_version_counter": _BOOLEANS,
}
#: The keys of the ``checkpoint`` section that this package reads.
CHECKPOINT_KEYS = (*_SETTINGS, "dir", "save_best", "from_pretrained", "user_keys")

# Names that other tools use for a setting.
_SYNONYMS = {
    "pretrained": "from_pretrained",
    "load_pretrained": "from_pretrained",
    "file_name": "filename",
    "top_k": "save_top_k",
    "every_n_steps": "every_n_train_steps",
    "save_every_n_steps": "every_n_train_steps",
    "save_every_n_epochs": "every_n_epochs",
    "weights_only": "save_weights_only",
    "time_interval": "train_time_interval",
}
_DIRECTORY_SYNONYM = re.compile(
    r"(?:(?:save|saving|output|out|checkpoints?|ckpts?|run|root|base|default|work)_?)*"
    r"(?:dir_?(?:path|name)?|directory|folder|path|root)"
)
# Ordinary names that are one edit away from a setting.
_COMMON_USER_KEYS = frozenset(
    {"model", "node", "code", "save_test", "save_list", "save_top_p", "dim", "dirs"}
)
_CLOCK_DURATION = re.compile(r"(?:([0-9]+):)?([0-9]+):([0-5][0-9]):([0-5][0-9])")


def resolve_checkpoint_settings(cfg: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are given, with defaults for ``dirpath``, ``save_last`` and ``if_exists``.

    Args:
        cfg: The resolved config.
        arguments: The constructor's arguments, which take precedence. None means not given.

    Raises:
        ConfigError: If a value is invalid, or a key of the section is a misspelled setting.
    """
    section = _get_section(cfg)
    _check_keys(section, has_dirpath=arguments.get("dirpath") is not None)
    settings = {key: section[key] for key in _SETTINGS if section.get(key) is not None}
    if not isinstance(source := pretrained_checkpoint(cfg, ""), str | os.PathLike):
        raise ConfigError(f"`checkpoint.from_pretrained` must be a path, got {type(source).__name__}.")
    if not save_best_enabled(cfg):
        settings["save_top_k"] = 0
    settings |= {key: value for key, value in arguments.items() if value is not None}
    for key in settings.keys() & _SETTINGS.keys():
        name = key if arguments.get(key) is not None else f"checkpoint.{key}"
        if _SETTINGS[key] is timedelta:
            settings[key] = _parse_duration(name, settings[key])
        _check_value(name, settings[key], _SETTINGS[key])

    directory = settings.get("dirpath") or checkpoint_dir(cfg)
    settings["dirpath"] = directory and os.fspath(directory).removeprefix("file://")
    for name, value in [("directory", settings["dirpath"]), ("filename", settings.get("filename"))]:
        if value and "${" in value:
            raise ConfigError(
                f"The checkpoint {name} {value!r} has an unresolved placeholder. "
                "Put it under `checkpoint:` in a config that defines that key, and pass that config."
            )
    _check_filename(settings.get("filename") or "")
    if settings.get("filename") == "last" and settings.get("save_last", True):
        if settings.get("monitor"):
            raise ConfigError(
                "filename 'last' is reserved for the latest state. With a monitor, use another filename."
            )
        settings["save_top_k"] = 0
    return {"save_last": True, "if_exists": "archive" if is_interactive_session() else "error", **settings}


def _get_section(cfg: Mapping[str, Any]) -> Mapping[str, Any]:
    section = cfg.get("checkpoint")
    if section is not None and not isinstance(section, Mapping):
        raise ConfigError(
            f"`checkpoint` must be a mapping with keys such as `dir`, got {type(section).__name__}."
        )
    return section or {}


def _check_keys(section: Mapping[str, Any], *, has_dirpath: bool) -> None:
    """Reject a key that was meant as a setting. Any other key belongs to the user."""
    user_keys = section.get("user_keys") or []
    if not isinstance(user_keys, list | tuple):
        raise ConfigError(f"`checkpoint.user_keys` must be a list of key names, got {user_keys!r}.")
    for key in map(str, section):
        if key in CHECKPOINT_KEYS or key in user_keys or key in _COMMON_USER_KEYS or is_user_key(key):
            continue
        is_directory = _DIRECTORY_SYNONYM.fullmatch(key.lower().replace("-", "_"))
        setting = "dir" if is_directory else _SYNONYMS.get(key) or find_misspelled_key(key, CHECKPOINT_KEYS)
        if setting is None or (is_directory and (has_dirpath or section[key] is None)):
            continue
        # Beside `dir`, `dir2` can be the user's key, but `dri` is a misspelled override in a child file.
        is_set = section.get(setting) is not None if is_directory else setting in section
        if not is_set or sorted(setting) == sorted(key):
            raise ConfigError(
                f"`checkpoint.{key}` is not a setting. Did you mean `checkpoint.{setting}`? "
                f"If your own code reads it, declare it with `checkpoint.user_keys: [{key}]`."
            )


def _parse_duration(name: str, value: Any) -> timedelta:
    value = parse_scalar(value) if isinstance(value, str) else value
    duration = value if isinstance(value, timedelta) else None
    with suppress(TypeError, ValueError, OverflowError):
        if type(value) in (int, float) and math.isfinite(value):
            duration = timedelta(seconds=value)
        elif isinstance(value, Mapping):
            duration = timedelta(**value)
        elif isinstance(value, str) and (match := _CLOCK_DURATION.fullmatch(value)):
            days, hours, minutes, seconds = map(int, match.groups("0"))
            duration = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    if duration is None or duration < timedelta(0):
        raise ConfigError(
            f"`{name}` must be a number of seconds, HH:MM:SS, DD:HH:MM:SS or a mapping such as "
            f"{{minutes: 30}}, and not negative, got {value!r}."
        )
    return duration


def _check_value(name: str, value: object, allowed: type | tuple[object, ...]) -> None:
    if isinstance(allowed, type):
        if not isinstance(value, allowed):
            raise ConfigError(f"`{name}` must be of type {allowed.__name__}, got {value!r}.")
    elif value not in allowed:
        suggestions = format_suggestions(str(value), map(str, allowed))
        raise ConfigError(f"`{name}` must be {' or '.join(map(repr, allowed))}, got {value!r}.{suggestions}")


def _check_filename(filename: str) -> None:
    try:
        list(string.Formatter().parse(filename))
    except ValueError as error:
        raise ConfigError(f"The checkpoint filename {filename!r} is malformed: {error}.") from None
    if os.path.isabs(filename) or ".." in PurePath(filename).parts:
        raise ConfigError(
            f"The checkpoint filename {filename!r} is outside the run's directory. Use `checkpoint.dir`."
        )
