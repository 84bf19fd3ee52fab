"""Write the sharded checkpoints of FSDP and FSDP2 through a temporary directory."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, cast

import torch.distributed as dist
from lightning.fabric.utilities.apply_func import apply_to_collection  # type: ignore[attr-defined]
from lightning.fabric.utilities.load import _METADATA_FILENAME
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy
from torch import Tensor

from lightning_cfg.checkpoint.staging import StagingBuffer, pickle_checkpoint
from lightning_cfg.checkpoint.writer import write_checkpoint
from lightning_cfg.errors import CheckpointError
from lightning_cfg.integration.collectives import run_on_all_ranks, run_on_rank_zero
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.utils.filesystem import commit_path, make_temporary_path, remove_local_path, sync_path

_SHARDED_KEYS = ("state_dict", "optimizer_states")


def write_shards(trainer: Trainer, save_to: Callable[[str], object], path: str) -> None:
    """Call ``save_to`` with a temporary directory on all ranks, then commit that directory to ``path``."""
    temporary_path = _create_temporary_directory(trainer, path)
    with _commit_directory(trainer, temporary_path, path):
        run_on_all_ranks(trainer, lambda: _call_translating_errors(lambda: save_to(temporary_path)))


def count_shard_bytes(checkpoint: dict[str, Any]) -> int:
    """Return the size of this rank's part of the model and optimizer states."""
    sizes: list[int] = []

    def add_size(tensor: Any) -> None:
        if hasattr(tensor, "local_shards"):
            sizes.extend(shard.tensor.nbytes for shard in tensor.local_shards())
        else:
            sizes.append((tensor.to_local() if hasattr(tensor, "to_local") else tensor).nbytes)

    apply_to_collection([checkpoint.get(key) for key in _SHARDED_KEYS], Tensor, add_size)
    return sum(sizes)


class AsyncShardWriter:
    """Starts sharded saves with ``torch.distributed.checkpoint.async_save``."""

    def __init__(self) -> None:
        self._process_group: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def start_write(self, trainer: Trainer, checkpoint: dict[str, Any], path: str) -> Callable[[], None]:
        """Stage ``checkpoint`` on all ranks, and return the job that completes the write on this rank."""
        from torch.distributed.checkpoint.state_dict_saver import async_save  # The import takes a second.

        # The writer threads need their own group, because their collectives overlap with training's.
        self._process_group = self._process_group or dist.new_group(backend="gloo")
        model_key = "model" if is_lightning_instance(trainer.strategy, FSDPStrategy) else "state_dict"
        shards = {model_key: checkpoint["state_dict"]}
        for index, optimizer_state in enumerate(checkpoint.get("optimizer_states", [])):
            shards[f"optimizer_{index}"] = optimizer_state
        remainder = {key: value for key, value in checkpoint.items() if key not in _SHARDED_KEYS}
        staged = run_on_all_ranks(
            trainer, lambda: StagingBuffer().stage_checkpoint(pickle_checkpoint(remainder))
        )
        temporary_path = _create_temporary_directory(trainer, path)
        future = async_save(shards, checkpoint_id=temporary_path, process_group=self._process_group)

        def complete_write() -> None:
            with _commit_directory(trainer, temporary_path, path):
                _call_translating_errors(cast(Future[Any], future).result)
                if trainer.is_global_zero:
                    write_checkpoint(staged, os.path.join(temporary_path, _METADATA_FILENAME))

        return complete_write

    def close(self) -> None:
        """Destroy the process group. No write may be pending."""
        process_group, self._process_group = self._process_group, None
        if process_group is not None and dist.is_initialized():
            dist.destroy_process_group(process_group)


def _create_temporary_directory(trainer: Trainer, path: str) -> str:
    def create_directory() -> str:
        names = os.listdir(path) if os.path.isdir(path) else []
        if names and not {_METADATA_FILENAME, ".metadata"}.intersection(names):
            raise IsADirectoryError(
                f"Cannot save a sharded checkpoint as {path}: the directory holds other files, such as "
                f"{names[0]!r}. Pass a new path."
            )
        os.makedirs(temporary_path := make_temporary_path(os.path.abspath(path)))
        return temporary_path

    def check_visibility() -> None:
        if not os.path.isdir(temporary_path):
            raise CheckpointError(
                f"Cannot save the sharded checkpoint {path}: rank {trainer.global_rank} does not share that "
                "directory with rank 0. Use a filesystem that every rank has mounted."
            )

    temporary_path = run_on_rank_zero(trainer, create_directory)
    run_on_all_ranks(trainer, check_visibility)
    return temporary_path


@contextmanager
def _commit_directory(trainer: Trainer, temporary_path: str, path: str) -> Iterator[None]:
    try:
        yield
        if trainer.is_global_zero:
            sync_path(temporary_path)
            commit_path(temporary_path, os.path.abspath(path))
    finally:
        if trainer.is_global_zero:
            remove_local_path(temporary_path)


def _call_translating_errors(function: Callable[[], object]) -> None:
    try:
        function()
    except BaseException as error:
        # torch's `CheckpointException` is not an `Exception`, so the usual handlers would miss it.
        failures = getattr(error, "failures", None)
        if isinstance(error, Exception) or not failures:
            raise
        causes = "; ".join(f"rank {rank}: {cause!r}" for rank, (cause, _) in failures.items())
        raise CheckpointError(f"A sharded checkpoint could not be written ({causes}).") from error
