"""Read and set the private state of Lightning's fit loop and of its loaders."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.call import _call_lightning_module_hook
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from torch.utils.data import DataLoader

from lightning_cfg.integration.torch_dataloader import has_live_workers

type LoaderStage = Literal["train", "val"]


def get_loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that Lightning is about to restore. Clearing it leaves nothing to restore."""
    return trainer._checkpoint_connector._loaded_checkpoint


def get_loaders(trainer: Trainer, stage: LoaderStage) -> list[Any]:
    """Return the loaders that the fit uses for ``stage``, or none before they have been requested."""
    combined_loader = _get_loop(trainer, stage)._combined_loader
    return [] if combined_loader is None else list(combined_loader.flattened)


def get_known_train_loaders(trainer: Trainer) -> list[Any]:
    """Return the training loaders. Before they have been requested, return the argument of ``fit``."""
    argument = trainer.fit_loop._data_source.instance
    return get_loaders(trainer, "train") or ([argument] if isinstance(argument, DataLoader) else [])


def will_request_loaders(trainer: Trainer, stage: LoaderStage) -> bool:
    """Return whether the next ``setup_data`` of ``stage`` calls the user's ``*_dataloader`` method."""
    loop = _get_loop(trainer, stage)
    return loop._combined_loader is None or bool(getattr(loop, f"_should_reload_{stage}_dl"))


def discard_loaders(trainer: Trainer, stage: LoaderStage) -> None:
    """Stop the workers of ``stage``, and make the next ``setup_data`` request its loaders again."""
    stop_workers(trainer, stage)
    _get_loop(trainer, stage)._combined_loader = None


def stop_workers(trainer: Trainer, stage: LoaderStage) -> None:
    """Stop the persistent workers of the loaders of ``stage``."""
    for loader in get_loaders(trainer, stage):
        _shutdown_workers_and_reset_iterator(loader)


def discard_loader_states(trainer: Trainer) -> None:
    """Keep Lightning from loading rank zero's loader states on every rank."""
    trainer.fit_loop._combined_loader_states_to_load = []


def replace_train_loaders(trainer: Trainer, loaders: Sequence[Any]) -> None:
    """Set the iterables of the next epoch iterator. ``trainer.train_dataloader`` does not change."""
    _get_loop(trainer, "train")._combined_loader._flattened = list(loaders)


def get_reload_epochs(trainer: Trainer) -> list[int | None]:
    """Return the epochs in which the training and the validation loaders were last requested."""
    epochs = (
        getattr(_get_loop(trainer, stage), f"_last_{stage}_dl_reload_epoch") for stage in ("train", "val")
    )
    return [epoch if epoch >= 0 else None for epoch in epochs]


def set_reload_epochs(trainer: Trainer, epochs: Sequence[int | None]) -> None:
    """Restore the result of ``get_reload_epochs``."""
    for stage, epoch in zip(("train", "val"), epochs, strict=True):
        value = float("-inf") if epoch is None else int(epoch)
        setattr(_get_loop(trainer, stage), f"_last_{stage}_dl_reload_epoch", value)


@contextmanager
def override_current_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    """Make ``trainer.current_epoch`` return ``epoch``."""
    progress = _get_loop(trainer, "train").epoch_progress.current
    actual_epoch, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = actual_epoch


def restore_validation_loaders(trainer: Trainer, had_live_workers: Sequence[bool]) -> None:
    """Request the loaders and start the workers that the saved run had, as both draw random numbers."""
    if not had_live_workers:
        discard_loaders(trainer, "val")
    elif not get_loaders(trainer, "val"):
        trainer.validating = True
        _get_loop(trainer, "val").setup_data()
        trainer.training = True
    for loader, had_workers in zip(get_loaders(trainer, "val"), had_live_workers, strict=False):
        if had_workers and getattr(loader, "persistent_workers", False) and not has_live_workers(loader):
            iter(loader)


def get_fetch_count(trainer: Trainer) -> int:
    """Return the number of batches that the epoch has fetched, a prefetched one included."""
    return int(_get_loop(trainer, "train")._data_fetcher.fetched)


def is_prefetching(trainer: Trainer) -> bool:
    """Return whether Lightning fetches one batch ahead, to find the end of an epoch of unknown length."""
    fetcher = _get_loop(trainer, "train")._data_fetcher
    return fetcher.length is None and hasattr(fetcher, "batches")


def fetches_in_training_step(trainer: Trainer) -> bool:
    """Return whether ``training_step`` takes a ``dataloader_iter``, and so any number of batches."""
    return not hasattr(_get_loop(trainer, "train")._data_fetcher, "batches")


def get_cycled_flags(trainer: Trainer) -> list[bool]:
    """Return for each loader of a ``max_size_cycle`` combination whether it has been exhausted."""
    return list(getattr(_get_loop(trainer, "train")._combined_loader._iterator, "_consumed", ()))


def restart_fetcher(trainer: Trainer, fetch_count: int, cycled_flags: Sequence[bool]) -> None:
    """Create the epoch's iterator, as if it had yielded ``fetch_count`` batches. Fetches nothing."""
    loop = _get_loop(trainer, "train")
    fetcher = loop._data_fetcher
    prefetch_count, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
    iter(fetcher)
    fetcher.prefetch_batches = prefetch_count
    iterator = loop._combined_loader._iterator
    fetcher.fetched = iterator._idx = fetch_count
    fetcher.done = fetcher.length is not None and fetch_count >= fetcher.length
    if len(cycled_flags) == len(getattr(iterator, "_consumed", ())):
        iterator._consumed = list(cycled_flags)
    fetcher._start_profiler = loop.epoch_loop._on_before_fetch
    fetcher._stop_profiler = loop.epoch_loop._on_after_fetch


def prefetch_batch(trainer: Trainer) -> None:
    """Fetch the batch that a prefetching fetcher holds ahead of training."""
    fetcher = _get_loop(trainer, "train")._data_fetcher
    fetcher.batches = [None]
    with suppress(StopIteration):
        next(fetcher)


def get_batch_count(trainer: Trainer) -> int:
    """Return the number of batches that the current epoch has begun."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def set_batch_count(trainer: Trainer, batch_count: int) -> None:
    """Set the number of batches that the current epoch has completed. The run's total does not change."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    progress.increment_by(batch_count - progress.ready)


def is_accumulating(trainer: Trainer) -> bool:
    """Return whether the latest batch left gradients for a later optimizer step."""
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def is_validation_forced(trainer: Trainer) -> bool:
    """Return whether Lightning validates after this batch only because ``should_stop`` is set."""
    loop = _get_loop(trainer, "train")
    if not (trainer.should_stop and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)):
        return False
    trainer.should_stop = False
    is_due = loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
    trainer.should_stop = True
    return not is_due


def is_stopping(trainer: Trainer) -> bool:
    """Return whether ``max_steps`` or ``should_stop`` ends the fit at this batch."""
    return has_reached_max_steps(trainer, trainer.global_step) or (
        trainer.should_stop and trainer.fit_loop._can_stop_early
    )


def has_reached_max_steps(trainer: Trainer, step: int) -> bool:
    """Return whether a fit at ``step`` has no step left."""
    return 0 <= trainer.max_steps <= step


def has_reached_max_epochs(trainer: Trainer) -> bool:
    """Return whether the fit has trained on the last batch of its last epoch, and begun to end it."""
    epoch_count = _get_loop(trainer, "train").epoch_progress.current.processed
    return trainer.max_epochs is not None and bool(0 <= trainer.max_epochs <= epoch_count)


def get_loop_progress(trainer: Trainer) -> dict[str, Any]:
    """Return the counters of the fit loop: its ``state_dict`` without the loaders' states."""
    loop = _get_loop(trainer, "train")
    progress = {"state_dict": {}, "epoch_progress": loop.epoch_progress.state_dict()}
    return loop.epoch_loop.state_dict(progress, "epoch_loop.")  # type: ignore[no-any-return]


def restore_loop_progress(trainer: Trainer, progress: Mapping[str, Any] | None) -> None:
    """Load the counters, and clear the flags with which Lightning would guess the position from them."""
    loop = trainer.fit_loop
    if progress is not None:
        loop.load_state_dict(dict(progress))
    for part in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        part.on_iteration_done()


def run_empty_fit(trainer: Trainer) -> None:
    """Run the start and the end of the fit loop, which Lightning skips if a limit has been reached."""
    loop = trainer.fit_loop
    loop.setup_data()
    loop.reset()
    loop.on_run_start()
    loop.on_run_end()


def call_module_hook(trainer: Trainer, hook_name: str) -> None:
    """Call a hook of the ``LightningModule`` in the way that lets it use ``self.log``."""
    _call_lightning_module_hook(trainer, hook_name)


def _get_loop(trainer: Trainer, stage: str) -> Any:
    return trainer.fit_loop if stage == "train" else trainer.fit_loop.epoch_loop.val_loop
