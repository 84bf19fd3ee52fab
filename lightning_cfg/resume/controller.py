"""Check and restore the checkpoint of one fit, at each step of Lightning's resume sequence."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_cfg.checkpoint.compare import Change
from lightning_cfg.checkpoint.record import RunRecord, read_snapshot
from lightning_cfg.checkpoint.schema import RESUME_SECTION, RESUME_STATE_SECTION
from lightning_cfg.errors import CheckpointError, ResumeError
from lightning_cfg.integration.cli_overrides import OverriddenFlags, reinitialize_model
from lightning_cfg.integration.collectives import gather_from_ranks, run_on_all_ranks, run_on_rank_zero
from lightning_cfg.integration.fit_loop import get_loaded_checkpoint
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.trainer_context import TrainerContext
from lightning_cfg.loading.renaming import Renaming
from lightning_cfg.resume.change_policy import (
    FLAG,
    STRUCTURE,
    ChangeReview,
    classify_user_setting,
    compare_settings,
    is_blocking,
    make_picklable,
)
from lightning_cfg.resume.inexact import InexactReasons, make_inexact_changes
from lightning_cfg.resume.messages import format_refusal
from lightning_cfg.resume.model_changes import make_coverage_predicate
from lightning_cfg.resume.preemption import PreemptionHandler
from lightning_cfg.resume.record import make_sections, parse_resume_section, read_training_state
from lightning_cfg.resume.start_state import StartState
from lightning_cfg.resume.state_loading import StateLoader, print_late_changes
from lightning_cfg.resume.state_recorder import StateRecorder
from lightning_cfg.resume.state_restorer import StateRestorer
from lightning_cfg.resume.worker_signals import release_workers
from lightning_cfg.utils.filesystem import strip_credentials
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import parse_path
from lightning_cfg.utils.terminal import make_text

_SUBSCRIBERS = (
    Subscriber.PREEMPTION,
    Subscriber.RESUME,
    Subscriber.STATE_RESTORER,
    Subscriber.STATE_RECORDER,
    Subscriber.LOOP_POSITION,
    Subscriber.DATALOADER_STATE,
)


class ResumeController:
    """Guards one fit. Every rank has one, and calls the same methods in the same order.

    Attributes:
        trainer: The Trainer.
        checkpoint_path: The checkpoint that the fit resumes, or None.
        saved_section: The checkpoint's resume section. It is empty if no ``ResumeGuard`` wrote one.
        review: The changes found so far.
        recorder: Captures the training state for each save.
    """

    def __init__(
        self,
        context: TrainerContext,
        accept: Sequence[str],
        strict: bool,
        renaming: Renaming,
        history: list[dict[str, Any]],
    ) -> None:
        self.trainer = context.trainer
        self.checkpoint_path = context.checkpoint_path
        self.saved_section: dict[str, Any] = {}
        self.review = ChangeReview([], [], [])
        self.recorder = StateRecorder(context)
        self._context = context
        self._accept, self._strict, self._history = accept, strict, history
        self._renaming = renaming
        self._start: StartState | None = None
        self._state_loader: StateLoader | None = None
        self._restorer: StateRestorer | None = None
        self._checkpoint: dict[str, Any] = {}
        self._changes: list[Change] = []
        PreemptionHandler(context, self.recorder)
        self._subscribe(Hook.RESUME_START, self._read_checkpoint)
        self._subscribe(Hook.STRATEGY_SETUP, self._set_up_strategy)

    def get_history(self) -> list[dict[str, Any]]:
        """Return an entry for each resume of the run that changed something, this one included."""
        if not (self._state_loader and self._state_loader.is_done):
            return list(self._history)
        saved, changes = self.saved_section, self.review.to_history()
        entry = {"epoch": saved["epoch"], "step": saved["step"], "changes": changes}
        return [*saved["history"], *([entry] if changes else [])]

    @defer_garbage_collection()
    def collect_sections(self) -> dict[str, Any]:
        """Return the checkpoint sections, or none before the optimizers have been recorded."""
        state = self.recorder.gather_state()
        if self._start is None or "schedulers" not in self._start.data:
            return {}
        return make_sections(self.trainer, self._start, self.get_history(), state)

    def apply_requested_flags(self, flags: OverriddenFlags) -> None:
        """Construct the model with the user's flags, so that one error lists everything that they change."""
        if not self._peek_section():
            return
        old, new = flags.effective, flags.requested
        if old["class_path"] != new["class_path"]:
            raise ResumeError(
                f"--model is {new['class_path']}, but LightningCLI has constructed {old['class_path']} "
                f"from {self._get_display_path()}. Use ConfigCLI or --ckpt_path last to change the class."
            )

        def compare_flags() -> list[Change]:
            changes = compare_settings("model", FLAG, old["init_args"], new["init_args"])
            return list(map(classify_user_setting, changes))

        trainer = self.trainer
        self._add_changes(compare_flags)
        run_on_all_ranks(trainer, lambda: reinitialize_model(trainer, trainer.lightning_module, flags))

    def record_loaders(self) -> None:
        """Record the loaders of a fit that resumes nothing. Call this at the start of training."""
        if self._start and not self.saved_section:
            self.recorder.run_guarded(self._start.record_loaders)

    def close(self) -> None:
        """Stop following the fit. Later saves still get the sections."""
        for subscriber in _SUBSCRIBERS:
            self._context.hooks.unsubscribe(subscriber)
        self.recorder.close()
        self._checkpoint, self._restorer = {}, None
        release_workers()

    def run_checked[T](self, function: Callable[[], T]) -> T:
        """Run a function that reads the saved state, and raise its error on every rank."""

        def run_function() -> T:
            try:
                return function()
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
                raise ResumeError(
                    f"ResumeGuard cannot use its record in {self._get_display_path()} ({error!r}). Resume "
                    "from another checkpoint, or remove ResumeGuard to resume unchecked."
                ) from error

        return run_on_all_ranks(self.trainer, run_function)

    def report_inexact(self, reasons: InexactReasons) -> None:
        """Record and print ``reasons``, or raise ``ResumeError`` under ``strict``."""
        self._add_late_changes(lambda: make_inexact_changes(reasons))

    def _subscribe(self, hook: Hook, make_context: Callable[..., Any]) -> None:
        self._context.hooks.subscribe(hook, Subscriber.RESUME, make_context)

    @defer_garbage_collection()
    def _record_model(self) -> None:
        self._start = self._start or self.recorder.run_guarded(lambda: StartState(self.trainer))

    @contextmanager
    def _read_checkpoint(
        self, checkpoint_path: Any = None, weights_only: bool | None = None
    ) -> Iterator[None]:
        is_sharded = self.trainer.strategy.restore_checkpoint_after_setup
        if not is_sharded:
            self._record_model()
        yield
        checkpoint = get_loaded_checkpoint(self.trainer)
        # The Tuner's callbacks read checkpoints of their own, and Lightning rejects one with only weights.
        if str(checkpoint_path) != self.checkpoint_path or "lr_schedulers" not in checkpoint:
            return
        record = self.run_checked(lambda: RunRecord(self._get_display_path(), checkpoint))
        if self._state_loader is None:
            self._compare_with_saved_start(self.run_checked(lambda: record.section(RESUME_SECTION)))
            if self.saved_section and is_sharded:
                self._compare_optimizers()
        if any(change.section == STRUCTURE for change in self.review.refused):
            checkpoint.clear()  # Loading would fail before the error can name the optimizers' changes too.
        elif self.saved_section and self._restorer is None:
            self._checkpoint = checkpoint
            self._restorer = self.run_checked(lambda: self._make_restorer(record, checkpoint))
            self._subscribe(Hook.LOAD_MODEL_STATE, self._load_weights)
            self._subscribe(Hook.RESTORE_TRAINING_STATE, self._restore_training_state)

    def _make_restorer(self, record: RunRecord, checkpoint: dict[str, Any]) -> StateRestorer | None:
        state = read_training_state(self.saved_section, record.get_raw_section(RESUME_STATE_SECTION))
        if state is None:
            return None
        assert self._start is not None
        is_changed = make_coverage_predicate(c for c in self._changes if parse_path(c.path)[0] == "model")

        def keeps_new_value(path: str) -> bool:
            return path.startswith("model.") and is_changed(
                path.removeprefix("model.").removeprefix("hparams.")
            )

        has_freeze = bool(self._start.data["freeze"] or self.saved_section["start"]["freeze"])
        restorer = StateRestorer(self._context, self.recorder, state, self, keeps_new_value, not has_freeze)
        restorer.prepare_checkpoint(checkpoint)
        return restorer

    @contextmanager
    def _set_up_strategy(self, trainer: Trainer) -> Iterator[None]:
        self._record_model()
        if self.checkpoint_path and trainer.strategy.restore_checkpoint_after_setup:
            self._compare_with_saved_start(self._peek_section())
        yield
        if self._start and self.saved_section:
            self.run_checked(self._start.record_optimizers)
            self._compare_optimizers()
        elif self._start:
            self.recorder.run_guarded(self._start.record_optimizers)

    def _peek_section(self) -> dict[str, Any]:
        """Read the resume section before Lightning reads the file, which reports an unreadable one."""

        def read_section() -> dict[str, Any]:
            with suppress(CheckpointError):
                return read_snapshot(str(self.checkpoint_path)).section(RESUME_SECTION)
            return {}

        return run_on_rank_zero(self.trainer, read_section)

    def _compare_with_saved_start(self, section: Mapping[str, Any]) -> None:
        start = self._start
        if not all(gather_from_ranks(self.trainer, bool(section) and start is not None)):
            return
        assert start is not None
        self.saved_section = saved = self.run_checked(lambda: parse_resume_section(section, self.trainer))
        self._add_changes(
            lambda: [*start.compare_model(saved, self._renaming), *start.compare_settings(saved)]
        )
        self._add_changes(lambda: make_inexact_changes(self._get_saved_reasons()))
        structure = [change for change in self.review.accepted if change.section == STRUCTURE]
        self._state_loader = StateLoader(self.trainer, saved, structure)

    def _get_saved_reasons(self) -> InexactReasons:
        saved, world_size = self.saved_section, self.trainer.world_size
        reasons: InexactReasons = dict(saved["loop"]["inexact"].items()) if saved["loop"] else {}
        if saved["rank_count"] < world_size and (saved["loop"] or saved["step"]):
            reasons["ranks"] = f"{saved['rank_count']} of {world_size}"
        return reasons

    def _compare_optimizers(self) -> None:
        start, state_loader, saved = self._start, self._state_loader, self.saved_section
        assert start is not None and state_loader is not None
        structure = [change for change in self._changes if change.section == STRUCTURE]
        self._add_changes(
            lambda: [*start.compare_optimizers(saved, structure), *start.compare_loaders(saved)]
        )
        self._raise_if_refused()
        self.run_checked(lambda: state_loader.capture_optimizers(self.review.accepted))

    @contextmanager
    def _load_weights(self, checkpoint: Mapping[str, Any], strict: bool = True) -> Iterator[None]:
        if state_loader := self._state_loader:
            self.run_checked(lambda: state_loader.adapt_weights(checkpoint))
        yield

    @contextmanager
    def _restore_training_state(self) -> Iterator[None]:
        start, state_loader = self._start, self._state_loader
        assert start is not None and state_loader is not None
        checkpoint = get_loaded_checkpoint(self.trainer)
        if not checkpoint:  # A Tuner callback has restored a checkpoint of its own, which dropped this one.
            checkpoint.update(self._checkpoint)
        elif checkpoint is not self._checkpoint:
            yield
            return
        self._context.hooks.unsubscribe(Subscriber.RESUME, Hook.RESTORE_TRAINING_STATE)
        self._checkpoint = {}
        self.run_checked(lambda: state_loader.adapt_optimizer_states(checkpoint))
        yield
        self.run_checked(state_loader.apply_settings)
        self.run_checked(lambda: start.apply_callback_settings(self.saved_section))
        self._subscribe(Hook.FIT_LOOP_RESET, self._compare_loaders)
        if self._restorer:
            self._restorer.schedule_restore()

    @contextmanager
    def _compare_loaders(self) -> Iterator[None]:
        start, state_loader, restorer = self._start, self._state_loader, self._restorer
        assert start is not None and state_loader is not None
        self._context.hooks.unsubscribe(Subscriber.RESUME, Hook.FIT_LOOP_RESET)
        self._restorer = None
        self.run_checked(start.record_loaders)
        self._add_late_changes(
            lambda: [
                *start.compare_loaders(self.saved_section),
                *make_inexact_changes(restorer.compare_loaders() if restorer else {}),
            ]
        )
        if self.trainer.is_global_zero:
            state_loader.print_outcomes()
        yield

    def _add_changes(self, find_changes: Callable[[], list[Change]]) -> None:
        """Add every rank's changes. Only rank zero's start is stored, so others add only blocking ones."""
        changes = self.run_checked(find_changes)
        own_changes = [make_picklable(c) for c in changes if self.trainer.is_global_zero or is_blocking(c)]
        self._changes += [
            change for items in gather_from_ranks(self.trainer, own_changes) for change in items
        ]
        self.review = ChangeReview.from_changes(self._changes, self._accept, self._strict)

    def _add_late_changes(self, find_changes: Callable[[], list[Change]]) -> None:
        """Add changes that were unknown when the fit summary was printed."""
        known_paths = {change.path for change in self._changes}
        self._add_changes(find_changes)
        self._raise_if_refused()
        if self.trainer.is_global_zero:
            changes = [*self.review.accepted, *self.review.listed]
            print_late_changes([change for change in changes if change.path not in known_paths])

    def _raise_if_refused(self) -> None:
        if self.review.refused:
            message = format_refusal(self.review.refused, self._get_display_path(), self._accept)
            raise ResumeError(make_text(message).plain)

    def _get_display_path(self) -> str:
        return strip_credentials(str(self.checkpoint_path))
