"""Merge the files and flags of a command line, including LightningCLI's short forms."""

import glob
import os
from collections.abc import Collection, Iterable
from functools import reduce

from lightning_cfg.config.composer import compose_document
from lightning_cfg.config.files import is_config_file, read_layers, require_mapping, resolve_relative_path
from lightning_cfg.config.loader import merge_files
from lightning_cfg.config.merging import is_append_key, merge_nodes
from lightning_cfg.config.nodes import Node, Template
from lightning_cfg.config.overrides import Override

CLASS_SECTIONS = ("model", "data", "trainer", "optimizer", "lr_scheduler")


def read_config_arguments(arguments: Iterable[str]) -> list[Node]:
    """Return the layers of each ``--config`` value, which is a path or the text of a config."""
    arguments = list(arguments)
    inline_texts = [
        argument for argument in arguments if argument.lstrip().startswith("{") or "\n" in argument
    ]
    if not inline_texts:
        return read_layers(*arguments)
    layers = []
    for argument in arguments:
        if argument in inline_texts:
            layers.append(require_mapping(compose_document(argument, "--config", check_typos=True)))
        else:
            layers += read_layers(argument)
    return layers


def find_default_files(patterns: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return the files that a parser's ``default_config_files`` match."""
    return [name for pattern in patterns for name in sorted(glob.glob(os.path.expanduser(pattern)))]


def select_subcommand_layers(layer: Node, subcommand: str, names: Collection[str]) -> list[Node]:
    """Split a layer that precedes the subcommand into its shared keys and the section of ``subcommand``."""
    shared = {key: node for key, node in layer.value.items() if key not in names and key != "subcommand"}
    section = layer.value.get(subcommand)
    return [layer.with_value(shared), *([require_mapping(section)] if section else [])]


def merge_layers(layers: Iterable[Node], declared: Collection[str]) -> Node:
    """Merge ``layers``. A key such as ``trainer.max_epochs`` is a path if its start is in ``declared``."""

    def merge_layer(root: Node, layer: Node) -> Node:
        dotted = {
            key: node
            for key, node in layer.value.items()
            if isinstance(key, str) and "." in key and key.partition(".")[0] in declared
        }
        entries = {key: _inline_file(key, node) for key, node in layer.value.items() if key not in dotted}
        root = merge_nodes(root, layer.with_value(entries))
        for key, node in dotted.items():
            appends = is_append_key(key)
            root = Override(tuple(key[: -1 if appends else None].split(".")), node, appends).apply(root)
        return root

    return reduce(merge_layer, layers, Node({}, "config"))


def apply_flags(root: Node, overrides: Iterable[Override], declared: Collection[str]) -> Node:
    """Apply ``overrides`` in order. The short forms apply under the ``declared`` keys."""
    for override in overrides:
        if len(override.keys) == 1:
            override = override._replace(value=_inline_file(override.keys[0], override.value))
        root = override.apply(root, shorthand=override.keys[0] in declared)
    return root


def _inline_file(key: object, node: Node) -> Node:
    """Replace the path in ``model: model.yaml`` by the file's content, so that a snapshot is complete."""
    is_path = type(node.value) is str and is_config_file(node.value)
    if key not in CLASS_SECTIONS or not is_path or isinstance(node, Template):
        return node
    return merge_files(node.value if node.line is None else resolve_relative_path(node.source, node.value))
