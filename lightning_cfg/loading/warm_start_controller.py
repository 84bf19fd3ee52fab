"""Apply the warm start of a Trainer's first fit, and record it in every checkpoint of the run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from rich.console import RenderableType
from torch.optim.swa_utils import AveragedModel

from lightning_cfg.checkpoint.record import read_snapshot
from lightning_cfg.checkpoint.schema import WARM_START_SECTION
from lightning_cfg.errors import CheckpointError, format_name_list
from lightning_cfg.integration.collectives import run_on_all_ranks
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.trainer_context import TrainerContext, get_callbacks, get_context
from lightning_cfg.loading.warm_start import WarmStartReport, warm_start
from lightning_cfg.utils.filesystem import PathLike, strip_credentials
from lightning_cfg.utils.terminal import make_text

# An attribute of `trainer.state`, which, unlike the context, is returned from spawned workers. It exists once
# the Trainer's run has begun, and is None if the run began without a warm start.
_REPORT_ATTRIBUTE = "lightning_cfg_warm_start"
_SUMMARY_LABEL = "Warm start"


def request_warm_start(context: TrainerContext, path: PathLike) -> None:
    """Load ``path`` if the current call is the Trainer's first fit and is not resumed.

    Call it from ``attach`` or ``setup``. Where the files of several requests overlap, the first one wins.
    """
    controller = context.get_call_state(_WarmStartController)
    if not controller.reports:
        context.section_collectors.append(("WarmStart", _collect_section))
        if context.stage == "fit" and not hasattr(context.trainer.state, _REPORT_ATTRIBUTE):
            # No callback hook runs between `configure_model` and the wrapping of the model.
            context.hooks.subscribe(Hook.STRATEGY_SETUP, Subscriber.WARM_START, controller.begin_run)
            context.hooks.subscribe(
                Hook.STRATEGY_ON_EXCEPTION,
                Subscriber.WARM_START,
                partial(_reset_unstarted_run, context.trainer),
            )
    controller.reports.setdefault(os.fspath(path))


def get_warm_start_report(trainer: Trainer) -> WarmStartReport | None:
    """Return the report of the warm start that the Trainer's run began with, if there was one."""
    return getattr(trainer.state, _REPORT_ATTRIBUTE, None)


def get_warm_start_rows(context: TrainerContext, path: PathLike) -> Mapping[str, RenderableType]:
    """Return the fit summary's row for the requested ``path``."""
    report = context.get_call_state(_WarmStartController).reports.get(os.fspath(path))
    if report is None:
        message = f"not applied, as the run continues: {strip_credentials(os.fspath(path))}"
        return {_SUMMARY_LABEL: make_text(message, "dim")}
    tensor_count = len(report.matched) + len(report.missing) + len(report.mismatched)
    row = make_text(f"{len(report.matched):,} of {tensor_count:,} tensors from {report.path}")
    if report.prefix_added:
        row.append(make_text(f", into {report.prefix_added}*"))
    if report.prefix_removed:
        row.append(make_text(f", its {report.prefix_removed}*"))
    names_by_label = {
        "not in the file": report.missing,
        "mismatched": [f"{name} ({reason})" for name, reason in report.mismatched.items()],
        "unused": report.unexpected,
    }
    for label, names in names_by_label.items():
        if names:
            row.append(make_text(f"\n{label}: {format_name_list(names, 2)}", "yellow"))
    return {_SUMMARY_LABEL: row}


class _WarmStartController:
    """The warm starts of one Trainer call. ``reports`` maps each path to its report, once applied."""

    def __init__(self) -> None:
        self.reports: dict[str, WarmStartReport | None] = {}

    @contextmanager
    def begin_run(self, trainer: Trainer) -> Iterator[None]:
        model = trainer.lightning_module
        if checkpoint_path := get_context(trainer).checkpoint_path:
            setattr(trainer.state, _REPORT_ATTRIBUTE, _read_recorded_report(checkpoint_path))
            yield
        elif any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
            yield  # The strategy allocates the model and initializes every layer.
            self._apply_requests(trainer)
        else:
            self._apply_requests(trainer)
            yield

    def _apply_requests(self, trainer: Trainer) -> None:
        for path in reversed(list(self.reports)):
            self.reports[path] = run_on_all_ranks(trainer, partial(_load_weights, trainer, path))
        setattr(trainer.state, _REPORT_ATTRIBUTE, next(iter(self.reports.values())))


def _load_weights(trainer: Trainer, path: str) -> WarmStartReport:
    report = warm_start(trainer.lightning_module, path)
    # `WeightAveraging` copies the model in `setup`, and validates with that copy from the start.
    for callback in get_callbacks(trainer):
        for value in vars(callback).values():
            if isinstance(value, AveragedModel):
                warm_start(value.module, path)
    return report


@contextmanager
def _reset_unstarted_run(trainer: Trainer, exception: BaseException) -> Iterator[None]:
    """After a failure before the first step, treat the next fit as the Trainer's first."""
    if not trainer.global_step:
        vars(trainer.state).pop(_REPORT_ATTRIBUTE, None)
    yield


def _collect_section(trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    report = get_warm_start_report(trainer)
    return {WARM_START_SECTION: asdict(report)} if report else {}


def _read_recorded_report(checkpoint_path: str) -> WarmStartReport | None:
    """Return the report in a resumed checkpoint. The resume itself reports an unreadable checkpoint."""
    with suppress(CheckpointError, TypeError):
        return WarmStartReport(**read_snapshot(checkpoint_path).section(WARM_START_SECTION))
    return None
