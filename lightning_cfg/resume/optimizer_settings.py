"""Record optimizers and schedulers as the user constructed them, and compare two records."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_cfg.checkpoint.compare import ABSENT, Change, UnquotedName, format_value
from lightning_cfg.errors import format_name_list
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.params.wrappers import strip_wrappers
from lightning_cfg.resume.change_policy import (
    INCIDENTAL,
    OPTIMIZER,
    TRAINING,
    compare_settings,
)
from lightning_cfg.resume.setting_values import summarize_value
from lightning_cfg.utils.key_paths import parse_path

Record = dict[str, Any]

PARAMETER_KEYS = ("params", "param_names")
#: These select a kernel. They often depend on the hardware, and so may differ in a requeued job.
KERNEL_KEYS = ("foreach", "fused", "capturable")
# A scheduler's running state, and what it derives from other settings.
_SCHEDULER_STATE_KEYS = frozenset(
    {"T_cur", "T_i", "_get_lr_called_within_step", "_is_initial", "_last_lr", "_step_count", "base_lrs"}
    | {"best", "cooldown_counter", "default_min_lr", "last_epoch", "mode_worse", "num_bad_epochs", "verbose"}
    | {"lr_lambdas"}
)


def get_parameter_names(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[list[list[str]]]:
    """Return the parameter names by optimizer and group. One outside the model is named by its index."""
    names = {id(param): strip_wrappers(name) for name, param in model.named_parameters()}
    return [
        [
            [names.get(id(param), f"#{number}.{index}") for index, param in enumerate(group["params"])]
            for number, group in enumerate(optimizer.param_groups)
        ]
        for optimizer in optimizers
    ]


def record_optimizers(model: nn.Module, optimizers: Sequence[Optimizer], redactor: Redactor) -> list[Record]:
    """Return the class, the redacted group settings and the parameter names of each optimizer."""
    return [
        {
            "class": type(optimizer).__name__,
            "groups": redactor.redact_data([summarize_settings(group) for group in optimizer.param_groups]),
            "params": names,
        }
        for optimizer, names in zip(optimizers, get_parameter_names(model, optimizers), strict=True)
    ]


def summarize_settings(values: Mapping[str, Any]) -> Record:
    """Summarize a parameter group or a scheduler state, without its parameters."""
    return {key: summarize_value(value) for key, value in values.items() if key not in PARAMETER_KEYS}


def record_scheduler(scheduler: Any) -> Record:
    """Return a scheduler's record. A checkpoint overrides its ``state``, but not its ``functions``."""
    parts = getattr(scheduler, "_schedulers", ())
    state = {key: value for key, value in scheduler.state_dict().items() if key != "_schedulers"}
    record: Record = {"class": type(scheduler).__name__, "state": summarize_settings(state)}
    if parts:
        record["parts"] = list(map(record_scheduler, parts))
    if functions := getattr(scheduler, "lr_lambdas", None):
        record["functions"] = list(map(_record_function, functions))
    return record


def _record_function(function: Callable[..., Any]) -> Record:
    if isinstance(function, functools.partial):
        return summarize_settings(function.keywords) | {
            str(i): summarize_value(arg) for i, arg in enumerate(function.args)
        }
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: summarize_value(cell.cell_contents) for name, cell in cells}


def get_base_lr(group: Mapping[str, Any]) -> Any:
    """Return the configured learning rate. A scheduler has already scaled ``lr`` for the first step."""
    return group.get("initial_lr", group.get("lr"))


def compare_optimizers(
    old: Sequence[Record],
    new: Sequence[Record],
    names_at_save: Sequence[Any],
    is_rebuilt: Callable[[str], bool],
) -> list[Change]:
    """Compare optimizer records. A parameter for which ``is_rebuilt`` is true may be added or removed."""

    def filter_names(groups: Sequence[Sequence[str]]) -> list[set[str]]:
        return [{name for name in group if not is_rebuilt(name)} for group in groups]

    changes = []
    for index, (name, before, after) in enumerate(_pair_records("optimizer", old, new)):
        if before.get("class") != after.get("class"):
            changes.append(_make_class_change(name, before, after))
            continue
        settings = compare_settings(
            "optimizer", OPTIMIZER, _merge_group_settings(before), _merge_group_settings(after)
        )
        changes += [_set_path_root(change, name) for change in settings]
        # A reused model object has the parameters that it had at the save.
        known = [before["params"], *names_at_save[index : index + 1]]
        if all(filter_names(names) != filter_names(after["params"]) for names in known):
            changes.append(_make_parameter_change(name, before["params"], after["params"]))
    return changes


def compare_schedulers(old: Sequence[Record], new: Sequence[Record]) -> list[Change]:
    """Compare scheduler records, including those of nested schedulers."""
    return [change for pair in _pair_records("scheduler", old, new) for change in _compare_scheduler(*pair)]


def _compare_scheduler(name: str, old: Record, new: Record) -> list[Change]:
    if old.get("class") != new.get("class"):
        return [_make_class_change(name, old, new)]
    settings = compare_settings(
        "scheduler", OPTIMIZER, _get_stored_scheduler_settings(old), _get_stored_scheduler_settings(new)
    )
    changes = [_set_path_root(change, name) for change in settings]
    for change in compare_settings(
        "scheduler", TRAINING, _get_unstored_scheduler_settings(old), _get_unstored_scheduler_settings(new)
    ):
        changes.append(_set_path_root(change, name))
    parts = [record.get("parts", []) for record in (old, new)]
    for index in range(max(map(len, parts))):
        changes += _compare_scheduler(f"{name}.{index}", *(get_record(side, index) for side in parts))
    return changes


def _get_stored_scheduler_settings(record: Record) -> Record:
    state = record["state"]
    settings = {key.lstrip("_"): value for key, value in state.items() if key not in _SCHEDULER_STATE_KEYS}
    if record["class"] == "MultiStepLR":  # It counts its milestones.
        counts = state["milestones"].items()
        settings["milestones"] = sorted(json.loads(step) for step, count in counts for _ in range(count))
    if any(state.get("lr_lambdas") or ()):  # The attributes of a callable object are stored.
        settings["lr_lambda"] = _collapse_equal_values(state["lr_lambdas"])
    return {
        key: _collapse_equal_values(value) if key in ("min_lrs", "max_lrs") else value
        for key, value in settings.items()
    }


def _get_unstored_scheduler_settings(record: Record) -> Record:
    return {"lr_lambda": _collapse_equal_values(record.get("functions", [{}])), **record.get("timing", {})}


def _merge_group_settings(record: Record) -> Record:
    """Return each setting as one value, or as a list if it differs between the groups."""
    groups = [{**group, "lr": get_base_lr(group)} for group in record["groups"]]
    keys = dict.fromkeys(key for group in groups for key in group if key != "initial_lr")
    return {key: _collapse_equal_values([group.get(key) for group in groups]) for key in keys}


def _collapse_equal_values(values: Any) -> Any:
    return values[0] if isinstance(values, list) and len(set(map(format_value, values))) == 1 else values


def _pair_records(
    kind: str, old: Sequence[Record], new: Sequence[Record]
) -> list[tuple[str, Record, Record]]:
    count = max(len(old), len(new))
    return [
        (f"{kind}.{i}" if count > 1 else kind, get_record(old, i), get_record(new, i)) for i in range(count)
    ]


def get_record(records: Sequence[Record], index: int) -> Record:
    """Return ``records[index]``, or an empty record if there is none."""
    return records[index] if index < len(records) else {}


def _make_class_change(name: str, old: Record, new: Record) -> Change:
    return Change(OPTIMIZER, name, *(UnquotedName(side["class"]) if side else ABSENT for side in (old, new)))


def _set_path_root(change: Change, name: str) -> Change:
    kind, setting, *deeper = parse_path(change.path)
    # Within one class, only a new library version adds or removes a setting.
    incidental = setting in KERNEL_KEYS or (not deeper and any(v is ABSENT for v in change[2:]))
    section = INCIDENTAL if incidental else change.section
    return change._replace(path=name + change.path.removeprefix(kind), section=section)


def _make_parameter_change(name: str, old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> Change:
    def describe_groups(groups: Sequence[Sequence[str]], others: Sequence[Sequence[str]]) -> UnquotedName:
        elsewhere = {member for group in others for member in group}
        own = [member for group in groups for member in group if member not in elsewhere]
        sizes = " + ".join(str(len(group)) for group in groups)
        return UnquotedName(f"{sizes} tensors" + (f", with {format_name_list(own)}" if own else ""))

    before, after = describe_groups(old, new), describe_groups(new, old)
    return Change(
        OPTIMIZER, f"{name}.params", before, UnquotedName(f"{after}, regrouped") if before == after else after
    )
