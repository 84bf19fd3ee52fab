"""The streaming ``CheckpointIO``, and how each strategy writes its checkpoints."""

from typing import Any, override

from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy

from lightning_cfg.checkpoint.writer import write_checkpoint
from lightning_cfg.integration.namespaces import get_counterparts, is_lightning_instance
from lightning_cfg.utils.filesystem import PathLike, remove_path


class StreamingCheckpointIO(TorchCheckpointIO):
    """Writes Lightning's usual file atomically, without a copy in memory, and raises every error."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError(
                f"storage_options={storage_options!r} is not supported by the default CheckpointIO. "
                "Pass None, or pass a custom CheckpointIO as Trainer(plugins=...)."
            )
        write_checkpoint(checkpoint, path)

    @override
    def remove_checkpoint(self, path: PathLike) -> None:
        remove_path(path)


def install_streaming_io(strategy: Strategy) -> bool:
    """Replace Lightning's default ``CheckpointIO``, and return whether it was in an ``AsyncCheckpointIO``.

    That wrapper is removed: the save pipeline's writer thread takes its role, and also orders removals.
    """
    checkpoint_io = _unwrap_async_io(strategy)
    was_async = checkpoint_io is not strategy.checkpoint_io
    if type(checkpoint_io) in get_counterparts(TorchCheckpointIO):
        strategy.checkpoint_io = StreamingCheckpointIO()
    elif was_async:
        strategy.checkpoint_io = checkpoint_io
    return was_async


def wait_for_async_io(strategy: Strategy) -> None:
    """Wait for the queued writes of a subclass of ``AsyncCheckpointIO``, and raise their error."""
    if is_lightning_instance(strategy.checkpoint_io, AsyncCheckpointIO):
        strategy.checkpoint_io.teardown()


def uses_default_format(strategy: Strategy) -> bool:
    """Return whether the strategy writes torch's format, which this package may copy, link and verify."""
    default_types = (StreamingCheckpointIO, *get_counterparts(TorchCheckpointIO))
    is_default = type(_unwrap_async_io(strategy)) in default_types
    return is_default and not is_lightning_instance(strategy, DeepSpeedStrategy)


def requires_local_directory(strategy: Strategy) -> bool:
    """Return whether the strategy would treat a URL as a local path, such as ``s3:/bucket``."""
    return is_lightning_instance(strategy, FSDPStrategy, ModelParallelStrategy)


def saves_shards(strategy: Strategy) -> bool:
    """Return whether every rank writes a part of a ``torch.distributed.checkpoint`` directory."""
    if is_lightning_instance(strategy, ModelParallelStrategy):
        return strategy._save_distributed_checkpoint
    return is_lightning_instance(strategy, FSDPStrategy) and strategy._state_dict_type == "sharded"


def saves_without_collectives(strategy: Strategy) -> bool:
    """Return whether ``strategy.save_checkpoint`` only calls the ``CheckpointIO`` on rank zero."""
    return type(strategy).save_checkpoint in get_counterparts(Strategy.save_checkpoint)


def has_standard_save(strategy: Strategy) -> bool:
    """Return whether the pipeline can write what ``strategy.save_checkpoint`` would, without calling it."""
    return any(
        type(strategy).save_checkpoint in get_counterparts(strategy_class.save_checkpoint)
        for strategy_class in (Strategy, FSDPStrategy, ModelParallelStrategy)
    )


def supports_incremental(strategy: Strategy) -> bool:
    """Return whether rank zero writes each checkpoint as one file of the default format."""
    return has_standard_save(strategy) and uses_default_format(strategy) and not saves_shards(strategy)


def _unwrap_async_io(strategy: Strategy) -> Any:
    checkpoint_io: Any = strategy.checkpoint_io
    is_async = type(checkpoint_io) in get_counterparts(AsyncCheckpointIO)
    return checkpoint_io.checkpoint_io if is_async else checkpoint_io
