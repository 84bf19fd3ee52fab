"""Parse the stages of a freeze schedule, and resolve them to the paths of one model."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_cfg.errors import ConfigError, SelectorError
from lightning_cfg.freezing.functional import find_paths_to_unfreeze, select_freezable
from lightning_cfg.freezing.targets import FreezeTargets
from lightning_cfg.params.selector import Selector
from lightning_cfg.params.tree import ModelNode
from lightning_cfg.utils.validation import check_bool, check_known_keys


@dataclass
class FreezeSchedules:
    """The constructor arguments of the Trainer's ``Freeze`` callback, as call state of the TrainerContext."""

    arguments: list[Mapping[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    """One item of ``Freeze(unfreeze=...)``.

    Attributes:
        unit: ``"epoch"`` or ``"step"``.
        start: The epoch index, or the number of completed optimizer steps, at which the stage begins.
        match: The part to unfreeze, or None for all that the callback froze.
        lr_scale: The factor for the learning rate of that part.
        force: Whether to also unfreeze what the model froze itself.
    """

    unit: str
    start: int
    match: Selector | None
    lr_scale: float | None
    force: bool

    def __str__(self) -> str:
        return f"{self.unit} {self.start}"

    def has_started(self, epoch: int, step: int) -> bool:
        return (epoch if self.unit == "epoch" else step) >= self.start

    def to_dict(self) -> dict[str, Any]:
        match = None if self.match is None else self.match.terms
        return {self.unit: self.start, "match": match, "lr_scale": self.lr_scale, "force": self.force}


def parse_stages(items: object) -> list[Stage]:
    """Validate the ``unfreeze`` argument. Stages are sorted by start, unless they mix epochs and steps."""
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise ConfigError(
            "Freeze's unfreeze must be a list of stages, such as [{epoch: 2, match: backbone}], "
            f"got type {type(items).__name__}."
        )
    stages = [_parse_stage(item, f"Freeze's unfreeze[{index}]") for index, item in enumerate(items)]
    has_one_unit = len({stage.unit for stage in stages}) == 1
    return sorted(stages, key=lambda stage: stage.start) if has_one_unit else stages


def _parse_stage(item: object, location: str) -> Stage:
    if not isinstance(item, Mapping):
        raise ConfigError(
            f"{location} must be a mapping, such as {{epoch: 2, match: backbone}}, got {item!r}."
        )
    check_known_keys(item, ("epoch", "step", "match", "lr_scale", "force"), location)
    units = [unit for unit in ("epoch", "step") if item.get(unit) is not None]
    if len(units) != 1:
        raise ConfigError(f"{location} must have either epoch or step, got {'both' if units else 'neither'}.")
    start, scale = item[units[0]], item.get("lr_scale")
    if type(start) is not int or start < 0:
        raise ConfigError(f"{location}.{units[0]} must be a non-negative integer, got {start!r}.")
    if scale is not None and (
        type(scale) is bool or not isinstance(scale, int | float) or not 0 < scale <= sys.float_info.max
    ):
        raise ConfigError(f"{location}.lr_scale must be a positive number, such as 0.1, got {scale!r}.")
    try:
        match = None if item.get("match") is None else Selector(item["match"])
    except SelectorError as error:
        raise SelectorError(f"{location}: {error}") from None
    force = check_bool(item.get("force", False), f"{location}.force")
    return Stage(units[0], start, match, None if scale is None else float(scale), force)


class FreezePlan:
    """A schedule resolved to paths, which stay valid when sharding or conversion replaces the objects.

    What is frozen depends only on which stages have started, so a resume needs no history.

    Attributes:
        selected_paths: The paths that the callback's ``match`` selects.
        unfrozen_by_stage: The paths that each stage unfreezes.
        skipped_by_stage: The paths that each stage selects but leaves frozen, because the model froze them.
        unfrozen_paths: The paths that any stage unfreezes.
        initially_frozen_paths: The schedule's paths that are frozen before its first stage.
        ties: A message for each name that is affected only through a tied weight.
    """

    def __init__(
        self,
        root: ModelNode,
        targets: FreezeTargets,
        match: Selector,
        stages: Sequence[Stage],
        model_frozen_paths: Collection[str],
    ) -> None:
        selection = select_freezable(root, match)
        self.ties = list(selection.ties)
        self.selected_paths = targets.filter_by_node(selection.get_originals()).get_paths()
        self.unfrozen_by_stage: dict[Stage, set[str]] = {}
        self.skipped_by_stage: dict[Stage, set[str]] = {}
        for stage in stages:
            protected_paths = () if stage.force else model_frozen_paths
            if stage.match is None:
                selected = self.selected_paths
                unfrozen = selected.difference(protected_paths)
            else:
                selection = select_freezable(root, stage.match)
                self.ties = list(dict.fromkeys(self.ties + selection.ties))
                unfrozen = selected = targets.filter_by_node(selection.get_originals()).get_paths()
                if not selected.isdisjoint(protected_paths):
                    unfrozen = selected & find_paths_to_unfreeze(targets, selection, protected_paths)
            self.unfrozen_by_stage[stage], self.skipped_by_stage[stage] = unfrozen, selected - unfrozen
        self.unfrozen_paths = set[str]().union(*self.unfrozen_by_stage.values())
        already_frozen = targets.filter_by_path(self.unfrozen_paths).filter_by_state(frozen=True)
        self.initially_frozen_paths = self.selected_paths | already_frozen.get_paths()
        for stage in stages:
            self._check_stage_has_effect(stage, targets, match)

    def get_frozen_paths(self, started_stages: Iterable[Stage]) -> set[str]:
        """Return the paths that are frozen once ``started_stages`` have started."""
        return self.initially_frozen_paths.difference(
            *map(self.unfrozen_by_stage.__getitem__, started_stages)
        )

    def get_lr_scales(self, started_stages: Iterable[Stage]) -> dict[str, float]:
        """Return the learning rate factors by path. The last stage that sets one takes precedence."""
        return {
            path: stage.lr_scale
            for stage in started_stages
            if stage.lr_scale
            for path in self.unfrozen_by_stage[stage]
        }

    def _check_stage_has_effect(self, stage: Stage, targets: FreezeTargets, match: Selector) -> None:
        paths = self.unfrozen_by_stage[stage]
        affected_paths = paths if stage.lr_scale else paths & self.initially_frozen_paths
        # Unfreezing only statistics would conceal that every parameter was skipped.
        if not affected_paths or (
            self.skipped_by_stage[stage] and not targets.filter_by_path(affected_paths).parameters
        ):
            raise ConfigError(
                f"Freeze's stage at {stage} has no effect: {str(stage.match or match)!r} selects no "
                "parameter that the callback freezes. Correct the selector, or add force: true to unfreeze "
                "parameters that were already frozen."
            )
