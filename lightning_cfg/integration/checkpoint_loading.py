"""Load the checkpoint of a Trainer call with verified checksums.

Compared with Lightning's loading, it also resolves the tensor store references of an incremental checkpoint,
and accepts objects among the hyperparameters without unrestricted unpickling.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from lightning.fabric.strategies.model_parallel import (
    _load_raw_module_state,
    _rekey_optimizer_state_if_needed,
)
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy

from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from lightning_cfg.checkpoint.reader.byte_source import (
    HTTP_PREFIXES,
    UnsupportedFormatError,
    translate_read_errors,
)
from lightning_cfg.checkpoint.reader.checkpoint_file import open_archive, open_checkpoint
from lightning_cfg.checkpoint.reader.materialization import read_checkpoint
from lightning_cfg.checkpoint.reader.sharded import METADATA_FILE
from lightning_cfg.checkpoint.tensor_store import write_full_checkpoint
from lightning_cfg.checkpoint.verification import verify_file, verify_members
from lightning_cfg.errors import CheckpointError
from lightning_cfg.integration.collectives import run_on_all_ranks
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.namespaces import get_counterparts, is_lightning_instance
from lightning_cfg.integration.trainer_context import get_context
from lightning_cfg.utils.filesystem import PathLike, strip_credentials

type _LoadFunction = Callable[[PathLike], dict[str, Any]]


def install(trainer: Trainer) -> None:
    """Intercept ``strategy.load_checkpoint`` for the current Trainer call."""
    hooks = get_context(trainer).hooks
    hooks.intercept(Hook.LOAD_CHECKPOINT, Subscriber.CHECKPOINT_LOADING, partial(_load_checkpoint, trainer))


def _load_checkpoint(
    trainer: Trainer,
    call_next: Callable[..., dict[str, Any]],
    checkpoint_path: PathLike,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    wait_for_pending_writes()
    load_with_lightning = partial(call_next, weights_only=weights_only)
    if is_lightning_instance(trainer.strategy, FSDPStrategy, ModelParallelStrategy):
        return _load_into_sharded_model(trainer, load_with_lightning, checkpoint_path)
    if _is_restricted(checkpoint_path, weights_only) and _has_default_loading(trainer.strategy):
        # torch.load supports more, such as a compressed archive, and Lightning reports a missing file.
        with _suppress_unverifiable():
            return read_checkpoint(checkpoint_path)
    if _verify_checkpoint(checkpoint_path):
        return _load_full_copy(load_with_lightning, checkpoint_path)
    return load_with_lightning(checkpoint_path)


def _is_restricted(path: PathLike, weights_only: bool | None) -> bool:
    """Return whether Lightning would load ``path`` with torch's restricted unpickler."""
    if weights_only is not None:
        return weights_only
    is_forced_off = os.getenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    return not (is_forced_off or os.fspath(path).startswith(HTTP_PREFIXES))


def _has_default_loading(strategy: Strategy) -> bool:
    checkpoint_io: Any = strategy.checkpoint_io
    if is_lightning_instance(checkpoint_io, AsyncCheckpointIO):
        checkpoint_io = checkpoint_io.checkpoint_io
    is_default_io = type(checkpoint_io).load_checkpoint in get_counterparts(TorchCheckpointIO.load_checkpoint)
    return is_default_io and type(strategy).load_checkpoint in get_counterparts(Strategy.load_checkpoint)


@contextmanager
def _suppress_unverifiable() -> Iterator[None]:
    """Suppress the errors for a missing file or an unsupported format, but no corruption or I/O error."""
    try:
        yield
    except CheckpointError as error:
        if not (isinstance(error, UnsupportedFormatError) or isinstance(error.__cause__, FileNotFoundError)):
            raise


def _verify_checkpoint(path: PathLike, rank: int = 0, world_size: int = 1) -> bool:
    """Verify as much of a checkpoint as its format permits, and return whether it is incremental."""
    with _suppress_unverifiable(), open_checkpoint(path) as file:
        verify_file(file, rank=rank, world_size=world_size)
        return file.is_incremental
    # The reader does not support the pickle, but the archive may have checksums.
    file_name = strip_credentials(os.fspath(path))
    with _suppress_unverifiable(), open_archive(path) as archive, translate_read_errors(file_name):
        verify_members(archive)
        return archive.is_incremental
    return False


def _load_full_copy(load: _LoadFunction, path: PathLike) -> dict[str, Any]:
    """Load an incremental checkpoint through a temporary ordinary one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        full_path = os.path.join(directory, "full.ckpt")
        write_full_checkpoint(path, full_path)
        return load(full_path)


def _load_into_sharded_model(
    trainer: Trainer, load: _LoadFunction, checkpoint_path: PathLike
) -> dict[str, Any]:
    """Load under a strategy that restores the model and the optimizers itself. Every rank must call it."""
    strategy = trainer.strategy
    path = Path(strategy.broadcast(checkpoint_path))
    verify_share = partial(_verify_checkpoint, path, trainer.global_rank, trainer.world_size)
    is_incremental = run_on_all_ranks(trainer, verify_share)
    if not is_incremental:
        # Not an `except` block, which would keep the tensors of the failed attempt in memory.
        with suppress(UnpicklingError):
            return load(path)
    if path.is_dir():  # The strategies restore all shards first, and unpickle this file last.
        return read_checkpoint(path / METADATA_FILE)
    if is_lightning_instance(strategy, ModelParallelStrategy):  # It unpickles before it restores anything.
        return _restore_full_checkpoint(strategy, read_checkpoint(path, mmap=True))
    raise CheckpointError(
        f"{type(strategy).__name__} cannot load {path}, which is incremental or holds unsupported objects. "
        "Convert an incremental checkpoint with `lightning-cfg export CHECKPOINT -o full.ckpt`."
    )


def _restore_full_checkpoint(strategy: Strategy, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Restore the model and the optimizers as ``ModelParallelStrategy`` does from a single file."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

    assert strategy.model is not None and strategy.lightning_module is not None
    is_strict = strategy.lightning_module.strict_loading
    _load_raw_module_state(checkpoint.pop("state_dict"), strategy.model, strict=is_strict)
    options = StateDictOptions(broadcast_from_rank0=True, full_state_dict=True, strict=is_strict)
    for index, optimizer in enumerate(strategy.optimizers):
        state = _rekey_optimizer_state_if_needed(checkpoint["optimizer_states"][index], strategy.model)
        set_optimizer_state_dict(strategy.model, optimizer, optim_state_dict=state, options=options)
    return checkpoint
