"""Read common settings from any mapping."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from lightning_cfg.config.pool_names import parse_name
from lightning_cfg.config.scalars import parse_scalar
from lightning_cfg.errors import ConfigError

Config = Mapping[Any, Any] | None


def cfg_get(cfg: Config, *keys: Hashable, default: Any = None) -> Any:
    """Return the value at a path.

    Args:
        cfg: The config.
        *keys: The path's segments. An integer also indexes a list.
        default: The result if a segment is missing or its value is None.

    Returns:
        The value, or ``default``.

    Example:
        >>> cfg_get({"model": {"layers": [8, 4]}}, "model", "layers", -1)
        4
    """
    value: Any = cfg
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes) and isinstance(key, int):
            value = value[key] if -len(value) <= key < len(value) else None
        else:
            return default
    return default if value is None else value


def pretrained_checkpoint(cfg: Config, default: Any = None) -> Any:
    """Return ``checkpoint.from_pretrained``.

    Args:
        cfg: The config.
        default: The result if the setting is missing or empty.

    Returns:
        The source of the initial weights, or ``default``.

    Example:
        >>> pretrained_checkpoint({"checkpoint": {"from_pretrained": "base.ckpt"}})
        'base.ckpt'
    """
    return cfg_get(cfg, "checkpoint", "from_pretrained") or default


def resolve_pretrained(model_cfg: Config, data_cfg: Config, language: str, default: Any = None) -> Any:
    """Return the source of the initial weights for one language.

    Args:
        model_cfg: The config that may set ``checkpoint.from_pretrained``, which takes precedence.
        data_cfg: The config that may set ``languages.<language>.pretrained_slt``.
        language: The key in ``languages``.
        default: The result if neither is set.

    Returns:
        The first of these values that is set.

    Raises:
        ConfigError: If ``language`` is ``"no"`` and another YAML reader has turned that key into False.

    Example:
        >>> resolve_pretrained({}, {"languages": {"de": {"pretrained_slt": "de.ckpt"}}}, "de")
        'de.ckpt'
    """
    return (
        pretrained_checkpoint(model_cfg)
        or _get_language_setting(data_cfg, language, "pretrained_slt")
        or default
    )


def save_best_enabled(cfg: Config, default: bool = True) -> bool:
    """Return ``checkpoint.save_best``. A string such as ``"false"``, from the environment, is parsed.

    Args:
        cfg: The config.
        default: The result if the setting is missing or null.

    Returns:
        Whether the best checkpoint is kept.

    Raises:
        ConfigError: If the value is not a boolean.

    Example:
        >>> save_best_enabled({"checkpoint": {"save_best": "false"}})
        False
    """
    setting = cfg_get(cfg, "checkpoint", "save_best")
    value = parse_scalar(setting.strip().lower()) if isinstance(setting, str) else setting
    if value is None:
        return default
    if value not in (True, False):
        raise ConfigError(f"checkpoint.save_best must be true or false, got {setting!r}.")
    return bool(value)


def language_model_name(cfg: Config, default: str = "google/mt5-base") -> str:
    """Return ``language_model.name``.

    Args:
        cfg: The config.
        default: The result if the setting is missing or empty.

    Returns:
        The model's name.

    Example:
        >>> language_model_name({"language_model": {"name": "mbart"}})
        'mbart'
    """
    return str(cfg_get(cfg, "language_model", "name") or default)


def target_language(data_cfg: Config, language: str, default: str = "en_XX") -> str:
    """Return ``languages.<language>.target_lang``.

    Args:
        data_cfg: The config.
        language: The key in ``languages``.
        default: The result if the setting is missing or null.

    Returns:
        The target language's code.

    Raises:
        ConfigError: If the value is not a name, or another YAML reader has turned ``no`` into False.

    Example:
        >>> target_language({"languages": {"de": {"target_lang": "de_DE"}}}, "de")
        'de_DE'
    """
    target = _get_language_setting(data_cfg, language, "target_lang")
    return default if target is None else parse_name(target, f"languages.{language}.target_lang")


def _get_language_setting(data_cfg: Config, language: str, key: str) -> Any:
    languages = cfg_get(data_cfg, "languages")
    if language == "no" and isinstance(languages, Mapping) and any(name is False for name in languages):
        parse_name(False, "languages")  # Raises, because the default would replace Norwegian's setting.
    return cfg_get(languages, language, key)
