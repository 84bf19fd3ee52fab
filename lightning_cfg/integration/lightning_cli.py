"""Read the private state of LightningCLI and jsonargparse. Importing this module imports neither."""

import gc
import inspect
from argparse import SUPPRESS, Action
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_cfg.integration.namespaces import get_imported_cli_modules
from lightning_cfg.integration.trainer_context import get_callbacks
from lightning_cfg.utils.signatures import get_signature


class ArgumentLink(NamedTuple):
    """A call of ``parser.link_arguments``, with dotted keys."""

    sources: list[str]
    target: str
    apply_on: str


def find_parsed_arguments(trainer: Trainer) -> tuple[Any, Any] | None:
    """Return the running subcommand's parser and parsed arguments, if a LightningCLI created ``trainer``."""
    modules = get_imported_cli_modules()
    callback: Any
    for callback in get_callbacks(trainer):
        if any(isinstance(callback, module.SaveConfigCallback) for module in modules):
            return callback.parser, callback.config
    # Under `fast_dev_run`, or with config saving off, the Trainer has no reference to its CLI. But an
    # instance refers to its class, and the garbage collector can follow that reference backwards.
    classes = [module.LightningCLI for module in modules]
    for cls in classes:
        classes += cls.__subclasses__()
    for candidate in gc.get_referrers(*classes) if classes else ():
        if type(candidate) in classes and vars(candidate).get("trainer") is trainer:
            return get_parsed_arguments(candidate)
    return None


def get_parsed_arguments(cli: Any) -> tuple[Any, Any]:
    """Return the parser and the parsed arguments of the running subcommand."""
    return get_subcommand_parser(cli, cli.subcommand), cli.config.get(str(cli.subcommand), cli.config)


def get_subcommand_parser(cli: Any, subcommand: str | None) -> Any:
    """Return the parser of ``subcommand``, or the main parser for None."""
    return cli._parser(subcommand)


def get_subcommand_parsers(cli: Any) -> dict[str, Any]:
    """Return the parser of each subcommand. There are none under ``run=False``."""
    return dict(getattr(cli, "_subcommand_parsers", {}))


def get_declared_options(parser: Any) -> dict[str, Action]:
    """Return the action of each flag, including its dashes."""
    return dict(parser._option_string_actions)


def get_declared_class(parser: Any, key: str) -> Any:
    """Return the class or function whose arguments are directly under ``key``, without a ``class_path``."""
    declared = getattr((parser.groups or {}).get(key), "group_class", None)
    return getattr(declared, "wrapped_function", declared)


def get_declared_keys(parser: Any) -> set[str]:
    """Return the top-level keys that ``parser`` accepts in a config."""
    destinations = [action.dest for action in parser._actions if not is_output_action(action)]
    return {path.partition(".")[0] for path in [*destinations, *(parser.groups or ())]} - {"config"}


def get_argument_links(parser: Any) -> list[ArgumentLink]:
    """Return the links that ``parser`` declares."""
    actions = parser._links_group._group_actions if hasattr(parser, "_links_group") else ()
    return [ArgumentLink([key for key, _ in link.source], link.target[0], link.apply_on) for link in actions]


def is_output_action(action: Action) -> bool:
    """Return whether the flag prints something and exits, like ``--help`` and ``--print_config``."""
    return action.dest == SUPPRESS or action.dest.rpartition(".")[2] in ("help", "version", "print_shtab")


def resolve_parameters(target: Any) -> list[Any]:
    """Return the parameters that jsonargparse finds for a class or function, following ``**kwargs``.

    Each has a ``name``, ``annotation``, ``default`` and ``kind``, like an ``inspect.Parameter``.
    """
    from jsonargparse._parameter_resolvers import get_signature_parameters

    with allow_deferred_annotations():
        return get_signature_parameters(target, logger=False)


@contextmanager
def allow_deferred_annotations() -> Iterator[None]:
    """Let jsonargparse read signatures whose annotations name a ``TYPE_CHECKING`` import.

    jsonargparse catches the ``NameError`` of ``inspect.signature``, and then finds no parameter at all. It
    resolves a ``ForwardRef`` like a quoted annotation. Only its own reference to ``inspect`` is replaced.
    """
    from jsonargparse import _parameter_resolvers

    namespace = vars(_parameter_resolvers)
    original = namespace["inspect"]
    namespace["inspect"] = SimpleNamespace(**{**vars(inspect), "signature": get_signature})
    try:
        yield
    finally:
        namespace["inspect"] = original
