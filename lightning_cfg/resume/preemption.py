"""Save at the next batch boundary after SIGTERM or SLURM's requeue signal."""

import signal
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightning_cfg.integration.fit_loop import get_loaders, is_accumulating
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from lightning_cfg.integration.signals import (
    SIGTERM_EXIT_STATUS,
    raise_sigterm_exit,
    save_with_model_checkpoints,
    stop_observing_ranks,
)
from lightning_cfg.integration.trainer_context import TrainerContext
from lightning_cfg.resume.gradient_state import can_store_gradients
from lightning_cfg.resume.state_recorder import StateRecorder
from lightning_cfg.resume.worker_signals import protect_workers
from lightning_cfg.utils.filesystem import strip_credentials
from lightning_cfg.utils.terminal import make_text, print_renderables


class PreemptionHandler:
    """Replaces Lightning's two signal handlers by flags, which all ranks combine after each batch.

    Lightning's handlers run collectives and save in the middle of a step. The combination replaces the
    broadcast that Lightning makes for each batch, so it adds no synchronization.
    """

    def __init__(self, context: TrainerContext, recorder: StateRecorder) -> None:
        self._trainer = context.trainer
        self._recorder = recorder
        self._has_sigterm = self._has_validated = False
        self._requeue_signal = 0
        #: Lightning's handler, which saves ``hpc_ckpt_N.ckpt`` and requeues the job.
        self._requeue_job: Callable[..., None] = context.hooks.get_method(Hook.REQUEUE_HANDLER)
        for hook, interceptor in (
            (Hook.SIGTERM_HANDLER, self._receive_sigterm),
            (Hook.REQUEUE_HANDLER, self._receive_requeue_signal),
            (Hook.BROADCAST_SIGTERM, lambda call_next: None),
            (Hook.AFTER_BATCH, self._finish_batch),
            (Hook.VALIDATION_RUN, self._run_validation),
            (Hook.EPOCH_END, self._check_after_call),
            (Hook.FIT_LOOP_RUN, self._check_after_call),
        ):
            context.hooks.intercept(hook, Subscriber.PREEMPTION, interceptor)  # type: ignore[arg-type,unused-ignore]

    def _receive_sigterm(self, call_next: Any, signal_number: int, frame: Any) -> None:
        self._has_sigterm = True

    def _receive_requeue_signal(self, call_next: Any, signal_number: int, frame: Any) -> None:
        self._requeue_signal = signal_number

    def _finish_batch(self, call_next: Callable[[Any], None], data_fetcher: Any) -> None:
        self._handle_signals()
        call_next(data_fetcher)
        if self._has_validated:
            self._has_validated = False
            self._handle_signals()

    def _run_validation(self, call_next: Callable[[], Any]) -> Any:
        self._has_validated = True
        with protect_workers(get_loaders(self._trainer, "val")):
            return call_next()

    def _check_after_call(self, call_next: Callable[[], None]) -> None:
        call_next()
        self._handle_signals()

    def _handle_signals(self) -> None:
        trainer = self._trainer
        has_sigterm, requeue_signal = self._has_sigterm, self._requeue_signal
        if trainer.world_size > 1 and dist.is_initialized():
            flags = torch.tensor([has_sigterm, requeue_signal], dtype=torch.int32)
            dist.all_reduce(flags := flags.to(trainer.strategy.root_device), dist.ReduceOp.MAX)
            has_sigterm, requeue_signal = flags.tolist()
        if not (has_sigterm or requeue_signal) or self._recorder.is_in_trial:
            return
        if is_accumulating(trainer) and not can_store_gradients(trainer):
            return  # The flags stay set until the optimizer step.
        if has_sigterm:
            stop_observing_ranks(trainer)
        # A later save in `on_exception` could not gather the other ranks' states.
        previous_state = self._recorder.cached_state
        self._recorder.cache_state()
        path = get_save_pipeline(trainer).save_last_checkpoint() or save_with_model_checkpoints(trainer)
        if requeue_signal:
            self._requeue_job(requeue_signal, None)
            self._requeue_signal = 0
        if has_sigterm:
            self._print_exit_message(path)
            trainer.strategy.barrier()
            raise_sigterm_exit(trainer)
        self._recorder.cached_state = previous_state

    def _print_exit_message(self, path: str | None) -> None:
        outcome = f"saved {strip_credentials(path)}" if path else "no callback keeps a last checkpoint"
        message = (
            f"{signal.SIGTERM.name} at step {self._trainer.global_step:,}: {outcome}. "
            f"Exiting with status {SIGTERM_EXIT_STATUS}."
        )
        if self._trainer.is_global_zero:
            print_renderables(make_text(message), stderr=True)
