"""Initialize the attributes that a class's constructor sets now, but did not set at the time of the save."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_cfg.errors import GraphError, TrustError
from lightning_cfg.graph.nodes import Graph, NodePath, find_nodes, format_node_path, get_distinct_nodes
from lightning_cfg.graph.trust.audit import TrustPolicy
from lightning_cfg.reflection.bytecode import find_init_attributes
from lightning_cfg.reflection.module_classes import get_original_class
from lightning_cfg.reflection.stored_names import get_qualified_name
from lightning_cfg.utils.signatures import get_signature

_USE_INTO = "build the model yourself, and pass it as into="


def initialize_added_attributes(
    graph: Graph, built_objects: Mapping[NodePath, Any], trust: TrustPolicy
) -> list[str]:
    """Copy each added attribute from a new instance of its trusted class, and return notes on them."""
    added_names = {}
    for node, path in get_distinct_nodes(graph.root).items():
        if node.kind == "module" and node.head in graph.initialised and node.head not in added_names:
            current_names = find_init_attributes(get_original_class(type(built_objects[path])))
            added_names[node.head] = sorted(set(current_names) - set(graph.initialised[node.head]))
    if not any(added_names.values()):
        return []

    notes = {}
    for path, node in find_nodes(graph.root, {"module"}):
        module = built_objects[path]
        if names := [name for name in added_names.get(node.head, ()) if not hasattr(module, name)]:
            cls = get_original_class(type(module))
            problem = (
                f"At {format_node_path(path)}, {node.head} now sets {', '.join(names)}, "
                "which the checkpoint lacks."
            )
            if not trust.is_trusted(cls):
                raise TrustError(
                    f"{problem} Pass trusted={[get_qualified_name(cls)]!r} to let its constructor run, "
                    f"or {_USE_INTO}."
                )
            _copy_attributes(_construct_instance(module, problem), module, names, problem)
            notes[node.head] = f"{node.head} has changed: {', '.join(names)} came from its constructor."
    return list(notes.values())


def _construct_instance(module: nn.Module, problem: str) -> nn.Module:
    """Construct the class again, with arguments from the hyperparameters or attributes of the same name."""
    cls = get_original_class(type(module))
    hparams = getattr(module, "hparams", {})
    arguments = {}
    for name, parameter in get_signature(cls).parameters.items():
        if name in hparams or hasattr(module, name):
            arguments[name] = hparams[name] if name in hparams else getattr(module, name)
        elif parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        ):
            raise GraphError(f"{problem} Its argument {name!r} is not known, so {_USE_INTO}.")
    try:
        # The arguments are copied, because a constructor may initialize a backbone that it receives.
        with torch.random.fork_rng(devices=[]):
            new_instance: nn.Module = cls(**copy.deepcopy(arguments))
    except Exception as error:
        raise GraphError(f"{problem} Its constructor failed with {error!r}, so {_USE_INTO}.") from error
    return new_instance


def _copy_attributes(new_instance: nn.Module, module: nn.Module, names: list[str], problem: str) -> None:
    for name in filter(lambda name: hasattr(new_instance, name), names):
        value = getattr(new_instance, name)
        if isinstance(value, nn.Parameter) or (
            isinstance(value, nn.Module) and any(True for _ in value.parameters())
        ):
            raise GraphError(f"{problem} There are no weights for {name}: warm-start a new model instead.")
        if name in new_instance._buffers:
            module.register_buffer(
                name, value, persistent=name not in new_instance._non_persistent_buffers_set
            )
        else:
            setattr(module, name, value)
