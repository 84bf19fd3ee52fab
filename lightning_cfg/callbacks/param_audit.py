"""The callback that counts parameters and reports those that would not be trained or saved."""

from collections.abc import Mapping
from functools import partial
from typing import Any, override

from lightning.pytorch import LightningModule, Trainer
from rich.console import RenderableType
from torch.optim import Optimizer

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.errors import ConfigError, emit_warning
from lightning_cfg.integration.collectives import gather_from_ranks
from lightning_cfg.integration.parallel_wrappers import check_gradients_synchronized
from lightning_cfg.integration.strategies import exposes_gradients
from lightning_cfg.params.audit import Findings, ParameterAuditor
from lightning_cfg.params.counting import ParamCounts
from lightning_cfg.params.selector import Selector, SelectorLike
from lightning_cfg.params.wrappers import unwrap_module


class ParamAudit(RunCallback):
    """Print and log the parameter counts at fit start, and check the gradients of the first step.

    A warning lists the trainable parameters that are in no optimizer or get no gradient.

    Args:
        allow: A selector for parameters that are intentionally unregistered, unoptimized or unused.
        max_rows: The maximum number of rows for the module tree in the summary. 0 omits the tree.

    Attributes:
        counts: The counts at fit start.
        findings: The paths of the reported parameters, complete after the first step.

    Raises:
        ConfigError: If ``max_rows`` is invalid.
        SelectorError: If ``allow`` is malformed or, at fit start, matches nothing.
        ParameterError: During the fit, if an unregistered parameter gets a gradient, or a parameter becomes
            trainable after DDP has wrapped the model.

    Example:
        >>> trainer = Trainer(callbacks=[ParamAudit(allow="teacher")])
    """

    def __init__(self, allow: SelectorLike | None = None, max_rows: int = 12) -> None:
        if type(max_rows) is not int or max_rows < 0:
            raise ConfigError(f"ParamAudit's max_rows must be a non-negative integer, got {max_rows!r}.")
        self.allow = None if allow is None or allow in ([], ()) else Selector(allow).terms
        self.max_rows = max_rows
        self.counts: ParamCounts | None = None
        self.findings = Findings()
        self._auditor: ParameterAuditor | None = None
        # The optimizers that have yet to step. Empty once the first step has been checked.
        self._pending_optimizer_ids: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_auditor": None, "_pending_optimizer_ids": set()}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only FSDP's outer wrapper knows the full sizes of the shards inside it.
        wrapper = trainer.model
        model = wrapper if wrapper is not None and unwrap_module(wrapper) is pl_module else pl_module
        allow = Selector(self.allow) if self.allow else None
        self._auditor = ParameterAuditor(model, allow, self.max_rows, partial(gather_from_ranks, trainer))
        self.counts, self.findings = self._auditor.counts, self._auditor.findings
        super().on_fit_start(trainer, pl_module)

    @override
    def get_hyperparameters(self) -> Mapping[str, Any]:
        if (counts := self.counts) is None:
            return {}
        names = ["total", "trainable", "frozen", "buffers", "bytes"]
        if counts.unregistered:
            names.append("unregistered")
        if not counts.complete:
            names.append("complete")
        return {f"params/{name}": getattr(counts, name) for name in names}

    @override
    def get_summary_rows(self, trainer: Trainer, pl_module: LightningModule) -> Mapping[str, RenderableType]:
        return {} if self._auditor is None else self._auditor.make_summary_rows()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pending_optimizer_ids = set(map(id, trainer.optimizers))

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._pending_optimizer_ids and self._auditor is not None:
            self._auditor.record_gradients(pl_module)

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not self._pending_optimizer_ids or self._auditor is None:
            return
        if not pl_module.automatic_optimization:  # The model may have called `loss.backward()` directly.
            self._auditor.record_gradients(pl_module)
        if self._auditor.has_gradients:  # False if `training_step` skipped the batch.
            self._pending_optimizer_ids.discard(id(optimizer))
            self._auditor.check_unregistered_gradients()
            if not self._pending_optimizer_ids:
                self._report_untrained(trainer, self._auditor)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the branches that ran, and the parameters that became trainable, after the first step."""
        if self._auditor is not None:
            self._auditor.check_unregistered_gradients()
            if self._pending_optimizer_ids and self._auditor.has_gradients:
                self._report_untrained(trainer, self._auditor)
        check_gradients_synchronized(trainer.model)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._auditor = None

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._auditor = None

    def _report_untrained(self, trainer: Trainer, auditor: ParameterAuditor) -> None:
        pending_ids, self._pending_optimizer_ids = self._pending_optimizer_ids, set()
        if exposes_gradients(trainer.strategy):
            stepped = [optimizer for optimizer in trainer.optimizers if id(optimizer) not in pending_ids]
            messages = auditor.find_untrained(trainer.optimizers, stepped)
            self.findings = auditor.findings
            for message in messages if trainer.is_global_zero else ():
                emit_warning(message)
