"""Apply changed optimizer and scheduler settings that loading a checkpoint would override."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_cfg.checkpoint.compare import format_value
from lightning_cfg.errors import ResumeError
from lightning_cfg.resume.optimizer_settings import (
    KERNEL_KEYS,
    PARAMETER_KEYS,
    Record,
    get_base_lr,
    record_scheduler,
    summarize_settings,
)
from lightning_cfg.utils.signatures import get_signature

# What schedulers read and write in a group.
_SCHEDULED_KEYS = (
    "lr",
    "initial_lr",
    "max_lr",
    "min_lr",
    "betas",
    "momentum",
    "max_momentum",
    "base_momentum",
)
_LR_KEYS = _SCHEDULED_KEYS[:4]


class OptimizerOverride:
    """The new settings of one optimizer and its schedulers, captured before the checkpoint is loaded.

    A new schedule is replayed up to the checkpoint's step. A schedule that depends on a metric cannot be
    replayed, so it keeps its state and its accumulated decay.
    """

    def __init__(self, optimizer: Optimizer, saved_record: Record) -> None:
        """Capture ``optimizer``. ``saved_record`` is its record in the checkpoint, or empty if it is new."""
        self.optimizer = optimizer
        self.is_new = saved_record.get("class") != type(optimizer).__name__
        self._built = [_copy_group_settings(group) for group in optimizer.param_groups]
        self._saved_record = (
            list(map(summarize_settings, self._built)) if self.is_new else saved_record["groups"]
        )
        self._schedulers: list[SchedulerOverride] = []
        #: Whether the schedule changed. The caller sets this if a scheduler was removed.
        self.has_new_schedule = self.is_new or len(self._saved_record) != len(self._built)

    def add_scheduler(self, scheduler: Any, saved_record: Record) -> None:
        self._schedulers.append(schedule := SchedulerOverride(scheduler, saved_record))
        self.has_new_schedule |= schedule.has_changed

    def find_scheduler_override(self, scheduler: Any) -> "SchedulerOverride | None":
        return next((schedule for schedule in self._schedulers if schedule.scheduler is scheduler), None)

    def get_state_to_load(
        self,
        saved: Mapping[str, Any],
        saved_names: Sequence[Sequence[str]],
        names: Sequence[Sequence[str]],
        reinitialized_names: Collection[str],
    ) -> dict[str, Any]:
        """Match ``saved`` to the current parameters by name. ``reinitialized_names`` get no state."""
        by_name: dict[str, Any] = {}
        if not self.is_new:
            for group, members in zip(saved["param_groups"], saved_names, strict=True):
                by_name |= dict(zip(members, map(saved["state"].get, group["params"]), strict=True))
        state, groups, count = {}, [], 0
        for index, (live, members) in enumerate(zip(self.optimizer.param_groups, names, strict=True)):
            numbers = range(count, count := count + len(members))
            for number, name in zip(numbers, members, strict=True):
                if by_name.get(name) and name not in reinitialized_names:
                    state[number] = by_name[name]
                elif initial := self.optimizer.state.get(live["params"][number - numbers.start]):
                    state[number] = initial  # Adagrad creates its state in its constructor.
            settings = live if self.is_new else _get_nearest_group(saved["param_groups"], index)
            groups.append({**_copy_group_settings(settings), "params": list(numbers)})
        return {"state": state, "param_groups": groups}

    def override_kernels(self, saved: Mapping[str, Any]) -> None:
        """Write the kernel options into ``saved``, which determine the device of the loaded step counters."""
        for group, built in zip(saved.get("param_groups", ()), self._built, strict=False):
            group.update({key: built[key] for key in KERNEL_KEYS if key in built})

    @property
    def _changed_keys(self) -> list[list[str]]:
        return [
            _find_changed_keys(_get_nearest_group(self._saved_record, index), summarize_settings(built))
            for index, built in enumerate(self._built)
        ]

    @property
    def changes_lr(self) -> bool:
        relevant_keys = _SCHEDULED_KEYS if self._schedulers else _LR_KEYS
        return self.has_new_schedule or any(
            key in relevant_keys for keys in self._changed_keys for key in keys
        )

    @property
    def replays_schedule(self) -> bool:
        # Groups that a callback adds during the run are unknown to a replayed schedule.
        same_groups = len(self._built) == len(self.optimizer.param_groups)
        return self.changes_lr and same_groups and all(item.can_replay for item in self._schedulers)

    def apply_settings(self) -> None:
        """Apply the new settings. Call this after the optimizer and its schedulers have been loaded."""
        replays_schedule, scales = self.replays_schedule, self.changes_lr and not self.replays_schedule
        restarts = any(schedule.is_new for schedule in self._schedulers)
        groups = zip(self.optimizer.param_groups, self._built, self._changed_keys, strict=False)
        for index, (group, built, changed) in enumerate(groups):
            current_lr, old_value = (
                float(group.get("lr") or 0),
                get_base_lr(_get_nearest_group(self._saved_record, index)),
            )
            for key in {*changed, *(_SCHEDULED_KEYS if replays_schedule else ())}:
                if key in built:
                    group[key] = deepcopy(built[key])
                elif key in _SCHEDULED_KEYS:
                    group.pop(key, None)
            if scales:
                decay = current_lr / old_value if old_value and not restarts else 1
                unchanged = float(get_base_lr(built)) == old_value and not restarts
                group["lr"] = current_lr if unchanged else get_base_lr(built) * decay
            _add_missing_state(self.optimizer, group, changed)
        if replays_schedule:
            _replay_schedulers(self._schedulers)
        for schedule in self._schedulers if scales else ():
            if hasattr(schedule.scheduler, "_last_lr"):
                schedule.scheduler._last_lr = [group["lr"] for group in self.optimizer.param_groups]


class SchedulerOverride:
    """The new settings of one scheduler, captured before the checkpoint is loaded."""

    def __init__(self, scheduler: Any, saved_record: Record) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self._saved_record, self._record = saved_record, record_scheduler(scheduler)
        self._built = dict(scheduler.state_dict())
        self.is_new = _get_class_names(saved_record) != _get_class_names(self._record)
        self.has_changed = self.is_new or _has_changed(saved_record, self._record)
        self.can_replay = isinstance(scheduler, LRScheduler) and all(
            parameter.default is not parameter.empty
            or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            for parameter in get_signature(scheduler.step).parameters.values()
        )

    def get_state_to_load(
        self, saved: Mapping[str, Any], replays_schedule: bool, steps_so_far: int
    ) -> Mapping[str, Any]:
        """Return the state to load. ``steps_so_far`` is used for a scheduler without a step count."""
        counted = None if self.is_new else _get_step_count(saved)
        self.steps = steps_so_far if counted is None else counted - (_get_step_count(self._built) or 0)
        return (
            self._built
            if replays_schedule or self.is_new
            else _override_scheduler_state(saved, self._built, self._saved_record, self._record)
        )


def _override_scheduler_state(
    saved: Mapping[str, Any], built: Mapping[str, Any], old: Record, new: Record
) -> dict[str, Any]:
    state = {
        **saved,
        **{key: built[key] for key in _find_changed_keys(old["state"], new["state"]) if key in built},
    }
    if "base_lrs" in saved and "base_lrs" in built:  # Those of groups that a callback has added.
        state["base_lrs"] = [*state["base_lrs"], *saved["base_lrs"][len(state["base_lrs"]) :]]
    if "parts" in new:
        parts = zip(saved["_schedulers"], built["_schedulers"], old["parts"], new["parts"], strict=True)
        state["_schedulers"] = [_override_scheduler_state(*part) for part in parts]
    return state


def _get_class_names(record: Record) -> list[Any]:
    return [record.get("class"), *map(_get_class_names, record.get("parts", ()))]


def _has_changed(old: Record, new: Record) -> bool:
    shared = old["state"].keys() & new["state"].keys()
    return not shared.isdisjoint(_find_changed_keys(old["state"], new["state"])) or any(
        map(_has_changed, old.get("parts", ()), new.get("parts", ()))
    )


def _get_step_count(state: Mapping[str, Any]) -> int | None:
    if "last_epoch" not in state and state.get("_schedulers"):
        return _get_step_count(state["_schedulers"][0])
    count = state.get("last_epoch")
    return count if type(count) is int else None


def _replay_schedulers(schedules: Sequence[SchedulerOverride]) -> None:
    """Step the schedulers of one optimizer, interleaved in proportion to their step counts."""
    longest = max((schedule.steps for schedule in schedules), default=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        for iteration in range(longest):
            for schedule in schedules:
                if (iteration + 1) * schedule.steps // longest > iteration * schedule.steps // longest:
                    _step_scheduler(schedule)


def _step_scheduler(schedule: SchedulerOverride) -> None:
    try:
        schedule.scheduler.step()
    except Exception as error:
        raise ResumeError(
            f"The new {type(schedule.scheduler).__name__} cannot reach the checkpoint, which needs "
            f"{schedule.steps:,} scheduler steps: {error}. Use a longer schedule."
        ) from error


def _add_missing_state(optimizer: Optimizer, group: Mapping[str, Any], changed: Collection[str]) -> None:
    """Create the state that a newly enabled option needs, which torch creates only at the first step."""
    needs = {"amsgrad": ("max_exp_avg_sq", "exp_avg_sq"), "centered": ("grad_avg", "square_avg")}
    needs["momentum"] = ("momentum_buffer", "square_avg")
    for option, (name, like) in needs.items():
        for param in group["params"] if option in changed and group.get(option) else ():
            state = optimizer.state.get(param, {})
            if like in state and name not in state:
                state[name] = torch.zeros_like(state[like])


def _find_changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if format_value(old.get(key)) != format_value(new.get(key))]


def _get_nearest_group(groups: Sequence[Any], index: int) -> Any:
    return groups[min(index, len(groups) - 1)]


def _copy_group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: deepcopy(value) for key, value in group.items() if key not in PARAMETER_KEYS}
