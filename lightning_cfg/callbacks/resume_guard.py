"""The callback that makes a resume exact, or reports what differs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.errors import ConfigError, ResumeError
from lightning_cfg.integration.cli_overrides import OverriddenFlags, find_overridden_flags
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from lightning_cfg.integration.trainer_context import TrainerContext, get_context
from lightning_cfg.loading.renaming import Renaming
from lightning_cfg.resume.controller import ResumeController
from lightning_cfg.resume.summary import make_resume_rows
from lightning_cfg.utils.key_paths import parse_path
from lightning_cfg.utils.validation import check_bool, check_known_keys


class ResumeGuard(RunCallback):
    """Continue an interrupted run bit for bit, and compare the resumed fit with the saved one.

    Each checkpoint gets every rank's random state, its position in the data and in the fit loop, and the
    state that training keeps outside ``state_dict``. On SIGTERM and on SLURM's requeue signal, the run is
    saved at the next batch boundary.

    A resume stops if the model's structure or the pool has changed, or if the checkpoint would override
    optimizer settings, scheduler settings or model flags. Other changes are listed and recorded.

    Args:
        accept: The changes to apply, each as its path or as consecutive segments of it: ``"optimizer.lr"``,
            ``"scheduler"``, ``"lr"``. A segment may contain wildcards.
        strict: Whether to stop also for a change that alters training, such as the batch size, and for a
            resume that cannot be exact.
        rename: Maps the stored name of a class, function or package to its new name or to the object itself,
            so that the new name is not a change.

    Raises:
        ConfigError: If an argument is invalid, or the Trainer has two guards.
        ResumeError: From ``Trainer.fit``, if a change is refused or the checkpoint's record is malformed.

    Example:
        >>> trainer = Trainer(callbacks=[ResumeGuard(accept="optimizer.lr"), PoolCheckpoint(dirpath="run")])
        >>> trainer.fit(model, loader, ckpt_path="last")
    """

    def __init__(
        self,
        accept: str | Sequence[str] | None = None,
        strict: bool = False,
        rename: Mapping[str, Any] | None = None,
    ) -> None:
        self.accept = _parse_accept(accept)
        self.strict = check_bool(strict, "ResumeGuard's strict")
        self._renaming = Renaming(rename)
        self.rename = rename
        self._controller: ResumeController | None = None
        self._flags: OverriddenFlags | None = None

    @classmethod
    def from_config(cls, section: Any) -> Self:
        """Return the guard for a config's ``resume`` section.

        Args:
            section: A mapping of the constructor's arguments. Any other value, such as a path, belongs to
                the user's program and gives the defaults.

        Returns:
            The callback.

        Raises:
            ConfigError: If the mapping has an unknown key or an invalid value.

        Example:
            >>> ResumeGuard.from_config({"accept": ["optimizer.lr"]}).accept
            ['optimizer.lr']
        """
        if not isinstance(section, Mapping):
            return cls()
        check_known_keys(section, ("accept", "strict", "rename"), "The resume section")
        return cls(**{key: value for key, value in section.items() if value is not None})

    @property
    def history(self) -> list[dict[str, Any]]:
        """Each resume of this run that changed something: its ``epoch``, ``step`` and ``changes``."""
        return self._controller.get_history() if self._controller else []

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot see the CLI that started it.
        return {**super().__getstate__(), "_controller": None, "_flags": find_overridden_flags()}

    @override
    def attach(self, context: TrainerContext) -> None:
        context.get_call_state(_AttachedGuards).count += 1

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._controller and self._controller.trainer is not trainer:
            self._controller = None
        if stage != "fit":
            return
        context = get_context(trainer)
        if (guard_count := context.get_call_state(_AttachedGuards).count) > 1:
            raise ConfigError(
                f"The Trainer has more than one ResumeGuard ({guard_count}). Keep one: default_callbacks "
                "includes one, which the config's `resume` section configures."
            )
        history, flags = self.history, self._flags
        self._controller = self._flags = None
        if context.is_trial:
            return
        self._controller = ResumeController(context, self.accept, self.strict, self._renaming, history)
        if context.checkpoint_path and (flags := flags or find_overridden_flags()):
            self._controller.apply_requested_flags(flags)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._controller:
            self._controller.record_loaders()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._controller:
            self._controller.recorder.cache_state()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, ResumeError):  # A save would replace the run's files by an unrestored model.
            get_save_pipeline(trainer).is_enabled = False
        if self._controller:
            self._controller.recorder.cache_state(is_silent=True)
            self._controller.close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._controller:
            self._controller.close()

    @override
    def get_checkpoint_sections(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        is_resumable = "lr_schedulers" in checkpoint
        if self._controller is None or self._controller.trainer is not trainer or not is_resumable:
            return {}
        return self._controller.collect_sections()

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        return make_resume_rows(self._controller) if self._controller else {}


@dataclass
class _AttachedGuards:
    count: int = 0


def _parse_accept(accept: Any) -> list[str]:
    patterns = [] if accept is None else [accept] if isinstance(accept, str) else accept
    if not isinstance(patterns, Sequence) or not all(isinstance(item, str) and item for item in patterns):
        raise ConfigError(
            f'ResumeGuard\'s accept must be a list of paths, such as ["optimizer.lr"], got {accept!r}.'
        )
    for pattern in patterns:
        parse_path(pattern)
    return list(patterns)
