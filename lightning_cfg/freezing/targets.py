"""The two kinds of freeze target: a parameter, and the running statistics of a norm layer."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from lightning_cfg.errors import ParameterError
from lightning_cfg.params.frozen_method import STATISTICS_NAME, has_frozen_statistics, remove_frozen_methods
from lightning_cfg.params.scan import find_owner
from lightning_cfg.params.tree import ModelNode

#: The plain data that restores a target when it is unfrozen. Torch's defaults replace missing entries.
type SavedSettings = dict[str, Any]

_DEFAULT_MOMENTUM = 0.1
_TRAINABLE_DTYPES = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
)


@dataclass(slots=True)
class ParameterTarget:
    """A parameter, with its first path and node, and with its name in the module ``owner``."""

    path: str
    node: ModelNode
    owner: nn.Module
    name: str
    parameter: nn.Parameter


@dataclass(slots=True)
class StatisticsTarget:
    """The running statistics of the norm layer ``owner``, whose enclosing module is ``parent``.

    ``eval()`` lasts only until the next ``train()``, so the layer's settings stop the updates.
    """

    path: str
    node: ModelNode
    owner: _NormBase
    parent: nn.Module | None
    name: str = STATISTICS_NAME

    @property
    def layer_path(self) -> str:
        return self.path.removesuffix(self.name).removesuffix(".")

    def is_selected(self, nodes: Collection[ModelNode]) -> bool:
        """Return whether ``nodes`` contains the layer, or all of its parameters."""
        if self.node in nodes:
            return True
        parameter_nodes = [child.original for child in self.node.children if child.is_parameter]
        return bool(parameter_nodes) and all(node in nodes for node in parameter_nodes)

    def check_initialized(self) -> None:
        if type(self.owner._buffers["running_mean"]) is nn.UninitializedBuffer:
            raise ParameterError(
                f"{self.layer_path or 'The model'} is an uninitialized {type(self.owner).__name__}, which "
                "has no statistics to freeze. Run one batch through the model first."
            )

    def freeze(self) -> SavedSettings:
        settings: SavedSettings = {"stays_in_eval": self._is_parent_training() and not self.owner.training}
        if isinstance(self.owner, _BatchNorm):
            vars(self.owner)["track_running_stats"] = False  # `Module.__setattr__` is slow.
        else:
            settings["momentum"], self.owner.momentum = self.owner.momentum, 0.0
        return settings

    def unfreeze(self, settings: SavedSettings) -> None:
        remove_frozen_methods(self.owner)
        if isinstance(self.owner, _BatchNorm):
            vars(self.owner)["track_running_stats"] = True
        else:
            self.owner.momentum = settings.get("momentum", _DEFAULT_MOMENTUM)
        if not settings.get("stays_in_eval"):
            self.owner.train(self._is_parent_training())

    def _is_parent_training(self) -> bool:
        return self.parent is None or self.parent.training


@dataclass(frozen=True)
class FreezeTargets:
    """Targets that are frozen or unfrozen together, in the model's order.

    Attributes:
        parameters: Each parameter once.
        statistics: Each norm layer once.
        tied_parameters: A tied parameter again for each additional owner.
    """

    parameters: list[ParameterTarget] = field(default_factory=list)
    statistics: list[StatisticsTarget] = field(default_factory=list)
    tied_parameters: list[ParameterTarget] = field(default_factory=list)

    def __iter__(self) -> Iterator[ParameterTarget | StatisticsTarget]:
        return chain(self.parameters, self.statistics, self.tied_parameters)

    def __len__(self) -> int:
        return len(self.parameters) + len(self.statistics)

    def get_paths(self) -> set[str]:
        return {target.path for target in self}

    def get_parameters_by_path(self) -> dict[str, nn.Parameter]:
        return {target.path: target.parameter for target in self.parameters}

    def filter_by_path(self, paths: Collection[str]) -> "FreezeTargets":
        return FreezeTargets(
            [target for target in self.parameters if target.path in paths],
            [target for target in self.statistics if target.path in paths],
            [target for target in self.tied_parameters if target.path in paths],
        )

    def filter_by_node(self, nodes: Collection[ModelNode]) -> "FreezeTargets":
        """Return the targets among ``nodes``, the result of ``Selection.get_originals``."""
        return FreezeTargets(
            [target for target in self.parameters if target.node in nodes],
            [target for target in self.statistics if target.is_selected(nodes)],
            [target for target in self.tied_parameters if target.node in nodes],
        )

    def filter_by_state(self, *, frozen: bool) -> "FreezeTargets":
        return FreezeTargets(
            [target for target in self.parameters if target.parameter.requires_grad is not frozen],
            [target for target in self.statistics if has_frozen_statistics(target.owner) is frozen],
            [target for target in self.tied_parameters if target.parameter.requires_grad is not frozen],
        )

    def check_initialized(self) -> None:
        """Raise ``ParameterError`` if a lazy norm layer has no statistics yet."""
        for target in self.statistics:
            target.check_initialized()

    def freeze(self) -> dict[str, SavedSettings]:
        """Freeze every target, and return the saved settings of each by path."""
        saved_settings: dict[str, SavedSettings] = {}
        for target in self.parameters:
            target.parameter.requires_grad = False
            target.parameter.grad = None  # Optimizers apply weight decay to any parameter with a gradient.
            saved_settings[target.path] = {}
        return saved_settings | {target.path: target.freeze() for target in self.statistics}

    def unfreeze(self, saved_settings: Mapping[str, SavedSettings]) -> None:
        for parameter_target in self.parameters:
            parameter_target.parameter.requires_grad = True
        for target in self.statistics:
            target.unfreeze(saved_settings.get(target.path, {}))


def collect_targets(root: ModelNode, *, include_statistics: bool = True) -> FreezeTargets:
    """Return all targets in the tree of ``root``."""
    targets = FreezeTargets()
    for path, node in chain([("", root)], root.iter_paths()):
        value = node.value
        if node.is_parameter:
            if not isinstance(value, nn.Parameter) or value.dtype not in _TRAINABLE_DTYPES:
                continue
            owner, name = _find_owner_and_name(node)
            if node.alias_of is None:
                targets.parameters.append(ParameterTarget(path, node, owner, name, value))
            # Under an alias of a module, the owner is the same as under the module's first name.
            elif node.parent and not (node.parent.alias_of and node.parent.value is owner):
                original = node.alias_of
                targets.tied_parameters.append(ParameterTarget(original.path, original, owner, name, value))
        elif include_statistics and node.alias_of is None and has_running_statistics(value):
            statistics_path = f"{path}.{STATISTICS_NAME}" if path else STATISTICS_NAME
            targets.statistics.append(StatisticsTarget(statistics_path, node, value, find_owner(node)))
    return targets


def has_running_statistics(value: object) -> bool:
    """Return whether ``value`` is a norm layer with running statistics."""
    return isinstance(value, _NormBase) and value._buffers.get("running_mean") is not None


def _find_owner_and_name(node: ModelNode) -> tuple[nn.Module, str]:
    name, ancestor = node.name, node.parent
    while ancestor is not None and not isinstance(ancestor.value, nn.Module):
        name, ancestor = f"{ancestor.name}.{name}", ancestor.parent
    # For a parameter outside any module, a temporary owner discards the record.
    return nn.Module() if ancestor is None else ancestor.value, name
