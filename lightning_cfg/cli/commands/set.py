"""The ``set`` command: change one value of a config file."""

from argparse import Namespace
from typing import Any

from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.config.edit import update_yaml_scalar
from lightning_cfg.config.loader import merge_files
from lightning_cfg.config.nodes import Node, get_origins, to_plain
from lightning_cfg.config.overrides import make_override
from lightning_cfg.errors import ConfigError, format_suggestions
from lightning_cfg.utils.key_paths import format_path, parse_path


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a config file, or its URL")
    parser.add_argument("key", metavar="KEY", help="a path that the file sets, such as trainer.max_epochs")
    parser.add_argument("value", metavar="VALUE", help="a number, true, false, null or a string")


def run_command(arguments: Namespace) -> None:
    file, key = arguments.file, arguments.key
    try:
        is_found = update_yaml_scalar(file, key, _parse_value(key, arguments.value))
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error}") from None
    if not is_found:
        raise ConfigError(f"{file} does not set {key}, so it is unchanged.{_suggest_remedy(file, key)}")


def _parse_value(key: str, text: str) -> Any:
    """Parse ``text`` like an override of ``key``: ``no`` is a string under ``language``."""
    name = next((part for part in reversed(parse_path(key)) if not part.lstrip("-").isdecimal()), "")
    return to_plain(Node({name: make_override("value", text, "VALUE").value}, "VALUE"))[name]


def _suggest_remedy(file: str, key: str) -> str:
    origins = get_origins(merge_files(file))
    if origin := origins.get(format_path(parse_path(key))):
        return f" It inherits the value from {origin}. Change it there, or add the key to this file."
    return format_suggestions(key, origins) or " Add the key in an editor first."
