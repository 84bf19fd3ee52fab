"""Pass a resolved config to jsonargparse, which validates it against the signatures."""

import re
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import yaml
from jsonargparse import get_loader, set_dumper, set_loader

from lightning_cfg.cli.request.reading import Request
from lightning_cfg.cli.request.validation import PACKAGE_KEYS
from lightning_cfg.config.dialect import Dumper, dump_yaml
from lightning_cfg.config.key_names import is_user_key
from lightning_cfg.config.pool_names import read_pool_names
from lightning_cfg.config.run_config import RunConfig, escape_config, to_run_config
from lightning_cfg.config.scalars import AMBIGUOUS_BOOLEANS, parse_scalar
from lightning_cfg.config.templates import escape_templates
from lightning_cfg.errors import ConfigError
from lightning_cfg.integration.lightning_cli import get_declared_keys

_PARSER_MODE = "lightning_cfg"
# The lines that jsonargparse adds for each optional value. They repeat whole sections, including secrets.
_VERBOSE_LINE = re.compile(
    r"\n *(?:Given value|Subtypes: |Errors:|Does not validate against|- Expected a <class 'NoneType'>).*"
)
_NAMED_KEY = re.compile(r"""\b(?:[Kk]ey|[Oo]ption) ["']([^"']+)["']""")


class _Dumper(Dumper):
    """Also writes an enum member that is the default of a string parameter, as in Lightning's ``Timer``."""


_Dumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))


def register_parser_mode() -> str:
    """Register a jsonargparse mode that keeps strings such as ``"no"``, and return its name.

    jsonargparse parses each string for an untyped parameter as YAML again, so that by default ``"no"``
    reaches the model as False, and ``"12:00:00"`` as 43200.
    """
    set_loader(_PARSER_MODE, _load_value, exceptions=(yaml.YAMLError,))
    set_dumper(_PARSER_MODE, _dump_value)
    return _PARSER_MODE


def is_reparsed(text: str) -> bool:
    """Return whether jsonargparse turns ``text`` into another value for a parameter that is not a ``str``."""
    return _is_yaml_document(text) or _load_value(text) != text


def parse_request(request: Request, main_parser: Any, parser: Any) -> Any:
    """Return the namespace of ``main_parser``. ``parser`` is the subcommand's parser, or the same one."""
    declared = get_declared_keys(parser)
    subcommand, forwarded = request.subcommand, request.flags.forwarded_arguments
    values = to_run_config(request.config).values  # A copy: jsonargparse modifies nested lists and dicts.
    cleared = {key for key in parser.groups if values.get(key) is None}
    arguments = {key: value for key, value in values.items() if key in declared and key not in cleared}
    with _add_origin_to_errors(request.config, {main_parser, parser}):
        if not forwarded:
            return main_parser.parse_object(
                {"subcommand": subcommand, subcommand: arguments} if subcommand else arguments
            )
        prints_config = any(argument.startswith("--print_config") for argument in forwarded)
        config_text = dump_yaml(escape_templates(arguments) if prints_config else arguments)
        config_flags = ["--config", config_text] if arguments else []
        try:
            return main_parser.parse_args([*([subcommand] if subcommand else []), *config_flags, *forwarded])
        except SystemExit as exit_request:
            if prints_config and not exit_request.code:
                _print_undeclared_sections(values, declared)
            raise


def _print_undeclared_sections(values: dict[Any, Any], declared: set[str]) -> None:
    """Complete ``--print_config``, without keys that only placeholders used: a rerun reports those."""
    names = read_pool_names(values.get("pool_names"))
    keys = {*PACKAGE_KEYS, *names, names.pool_path[0], names.member_path[0]} - declared
    if sections := {key: value for key, value in values.items() if key in keys or is_user_key(str(key))}:
        print(dump_yaml(escape_config(sections)), end="")


def _dump_value(data: Any) -> str:
    return dump_yaml(data, dumper=_Dumper)


def _load_value(text: str) -> Any:
    if _is_yaml_document(text):
        return get_loader("yaml")(text)
    return text if text in AMBIGUOUS_BOOLEANS or not text else parse_scalar(text)


def _is_yaml_document(text: str) -> bool:
    return "\n" in text or text.startswith(("[", "{"))


@contextmanager
def _add_origin_to_errors(config: RunConfig, parsers: set[Any]) -> Iterator[None]:
    """Raise jsonargparse's errors as ``ConfigError`` with a file and line, which it does not know."""
    saved_settings = {parser: parser.exit_on_error for parser in parsers}
    for parser in parsers:
        parser.exit_on_error = False
    try:
        yield
    except ArgumentError as error:
        message = _VERBOSE_LINE.sub("", str(error))
        raise ConfigError(f"{_find_origin_prefix(message, config)}{message}") from error
    finally:
        for parser, exit_on_error in saved_settings.items():
            parser.exit_on_error = exit_on_error


def _find_origin_prefix(message: str, config: RunConfig) -> str:
    """Return the origin of the value whose path has every key in ``message``, if it is unique."""
    keys = {key for path in _NAMED_KEY.findall(message) for key in path.split(".")}
    prefixes = {
        f"{origin}: " for path, origin in config.origins.items() if keys and keys <= set(path.split("."))
    }
    return prefixes.pop() if len(prefixes) == 1 else ""
