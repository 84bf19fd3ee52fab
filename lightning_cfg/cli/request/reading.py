"""Read a command line into a resolved config, before jsonargparse parses any of it."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_cfg.cli.request.flags import Flags, find_subcommand, parse_flags
from lightning_cfg.cli.request.merging import (
    apply_flags,
    find_default_files,
    merge_layers,
    read_config_arguments,
    select_subcommand_layers,
)
from lightning_cfg.cli.request.signatures import adapt_arguments
from lightning_cfg.cli.request.validation import PACKAGE_KEYS, check_keys, check_redactions, check_sections
from lightning_cfg.config.conversion import convert_to_nodes
from lightning_cfg.config.nodes import Node, get_origins, to_plain
from lightning_cfg.config.resolver import Resolver
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.integration.lightning_cli import (
    get_declared_class,
    get_declared_keys,
    get_declared_options,
)


class Request(NamedTuple):
    """A command line's subcommand, resolved config and flags."""

    subcommand: str | None
    config: RunConfig
    flags: Flags


def read_request(
    arguments: list[str] | Mapping[str, Any] | Namespace, main_parser: Any, subparsers: Mapping[str, Any]
) -> Request | None:
    """Merge and resolve the files and flags in ``arguments``.

    Args:
        arguments: The command line, or a config.
        main_parser: The CLI's parser.
        subparsers: The parser of each subcommand. It is empty under ``run=False``.

    Returns:
        The request, or None if a subcommand is required and none is named.
    """
    if isinstance(arguments, list):
        index = find_subcommand(arguments, subparsers)
        subcommand = None if index is None else arguments[index]
        before, after = arguments[:index], [] if index is None else arguments[index + 1 :]
        given_layers = []
    else:
        subcommand, before, after, given_layers = None, [], [], [convert_to_nodes(arguments)]

    options = get_declared_options(main_parser if subcommand is None else subparsers[subcommand])
    leading, trailing = parse_flags(before, options), parse_flags(after, options)
    shared = [*read_config_arguments([*_pop_default_files(main_parser), *leading.files]), *given_layers]
    if subparsers:
        subcommand = subcommand or _find_configured_subcommand(shared, subparsers)
        if subcommand is None:
            return None
        shared = [
            part for layer in shared for part in select_subcommand_layers(layer, subcommand, subparsers)
        ]
    parser = main_parser if subcommand is None else subparsers[subcommand]
    layers = [
        *read_config_arguments(_pop_default_files(parser)),
        *shared,
        *read_config_arguments(trailing.files),
    ]
    flags = Flags(
        overrides=leading.overrides + trailing.overrides,
        forwarded_arguments=leading.forwarded_arguments + trailing.forwarded_arguments,
        forwarded_keys=leading.forwarded_keys + trailing.forwarded_keys,
    )
    subcommand_keys = {key for subparser in subparsers.values() for key in get_declared_keys(subparser)}
    return Request(subcommand, _resolve_layers(layers, flags, parser, subcommand_keys), flags)


def _resolve_layers(layers: list[Node], flags: Flags, parser: Any, subcommand_keys: set[str]) -> RunConfig:
    declared = get_declared_keys(parser)
    merged = merge_layers(layers, {*declared, *PACKAGE_KEYS})
    resolver = Resolver(apply_flags(merged, flags.overrides, declared))
    # A file can have keys for any subcommand, but a flag is for this one.
    accepted = declared | (subcommand_keys & merged.value.keys())
    check_keys(layers, merged, flags.overrides, accepted, resolver.names)
    root = resolver.resolve_all(add_corpus=True)
    check_redactions(root, declared)
    check_sections(root, declared)
    sections = {
        key: adapt_arguments(node, get_declared_class(parser, key)) if key in declared else node
        for key, node in root.value.items()
    }
    root = replace(root, value=sections)
    return RunConfig(to_plain(root, name_keys=resolver.names.leaf_keys), get_origins(root))


def _pop_default_files(parser: Any) -> list[str]:
    """Return the parser's default files and remove them from it, because it cannot read ``extends``."""
    files = find_default_files(parser.default_config_files)
    parser.default_config_files = []
    return files


def _find_configured_subcommand(layers: list[Node], names: Mapping[str, Any]) -> str | None:
    """Return the subcommand that ``subcommand:`` names, or else the only one that has a section."""
    entries = {key: node.value for layer in layers for key, node in layer.value.items()}
    named = [name for name in names if name == entries.get("subcommand")]
    candidates = named or [name for name in names if name in entries]
    return candidates[0] if len(candidates) == 1 else None
