"""Split a command line into config files, overrides, and arguments that only jsonargparse can parse."""

from argparse import Action
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lightning_cfg.config.overrides import Override, make_override
from lightning_cfg.errors import ConfigError
from lightning_cfg.integration.lightning_cli import is_output_action


@dataclass
class Flags:
    """The parts of a command line.

    Attributes:
        files: The values of ``--config``.
        overrides: The flags that have one value.
        forwarded_arguments: The arguments for jsonargparse: help, switches and flags with several values.
        forwarded_keys: The keys that ``forwarded_arguments`` set.
    """

    files: list[str] = field(default_factory=list)
    overrides: list[Override] = field(default_factory=list)
    forwarded_arguments: list[str] = field(default_factory=list)
    forwarded_keys: list[str] = field(default_factory=list)


def find_subcommand(arguments: list[str], names: Iterable[str]) -> int | None:
    """Return the index of the subcommand. In ``--split test fit``, ``test`` is a flag's value."""
    for index, argument in enumerate(arguments):
        previous = arguments[index - 1] if index else ""
        is_value = previous.startswith("-") and "=" not in previous and not _is_output_flag(previous)
        if argument in names and not is_value:
            return index
    return None


def parse_flags(arguments: Iterable[str], declared_options: Mapping[str, Action]) -> Flags:
    """Classify ``arguments``. ``declared_options`` has the parser's own actions, by flag."""
    flags = Flags()
    remaining = deque(arguments)
    while remaining:
        argument = remaining.popleft()
        flag, equals_sign, value = argument.partition("=")
        action = declared_options.get(flag)
        if action and (is_output_action(action) or action.nargs is not None):
            flags.forwarded_arguments.append(argument)
            flags.forwarded_keys += [] if is_output_action(action) else [action.dest]
        elif _is_output_flag(flag) or not (action or flag.startswith("--")):
            flags.forwarded_arguments.append(argument)
        elif not equals_sign and (not remaining or remaining[0].startswith("--")):
            raise ConfigError(f"{flag} needs a value.")
        else:
            value = value if equals_sign else remaining.popleft()
            path = action.dest + "+" * flag.endswith("+") if action else flag[2:]
            if path == "config":
                flags.files.append(value)
            else:
                flags.overrides.append(make_override(path, value, flag))
    return flags


def _is_output_flag(flag: str) -> bool:
    return flag in ("-h", "--help", "--print_config") or flag.endswith(".help")
