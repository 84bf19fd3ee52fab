"""``PoolCheckpoint``'s reports: its summary row, its checkpoint section and the changes between two runs."""

import os
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from rich.text import Text
from torch import Tensor, nn

from lightning_cfg.checkpoint.compare import compare_data
from lightning_cfg.checkpoint.directory.listing import get_relative_name
from lightning_cfg.checkpoint.record import RunRecord, read_snapshot
from lightning_cfg.checkpoint.staging import fits_in_memory
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.errors import CheckpointError
from lightning_cfg.integration.checkpoint_io import supports_incremental
from lightning_cfg.integration.model_checkpoint import ModelCheckpointAdapter
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from lightning_cfg.snapshot.capture import to_plain_config
from lightning_cfg.utils.filesystem import strip_credentials
from lightning_cfg.utils.plain_data import to_plain_data
from lightning_cfg.utils.terminal import make_text

# The summary precedes the first optimizer step, so it assumes Adam's two moments per parameter.
_OPTIMIZER_STATES_PER_PARAMETER = 2
_MIN_FROZEN_BYTES_FOR_HINT = 50_000_000


def format_summary_row(callback: ModelCheckpointAdapter, trainer: Trainer) -> Text:
    """Return the directory, the files that the callback keeps, and how it writes them."""
    kept = ["last"] if callback.save_last else []
    count = {-1: "all", 1: "best"}.get(callback.save_top_k, f"best {callback.save_top_k}")
    if callback.monitor and callback.save_top_k:
        kept.append(f"{count} by {callback.mode} {callback.monitor}")
    elif callback.save_top_k == -1:
        kept.append(count)
    row = make_text(
        get_relative_name(callback.directory, os.getcwd()) or strip_credentials(callback.directory)
    )
    if kept:
        row.append(make_text(f"  ({', '.join(kept)})", "dim"))
    if archive_name := callback.run and callback.run.archive_names.get(callback.directory):
        row.append(make_text(f"\nearlier run moves to {archive_name}", "yellow"))
    parameters = list(trainer.lightning_module.parameters())
    parameter_bytes = sum(map(_count_bytes, parameters))
    frozen_bytes = sum(_count_bytes(parameter) for parameter in parameters if not parameter.requires_grad)
    if callback.async_save == "auto" and get_save_pipeline(trainer).supports_background("auto"):
        byte_count = parameter_bytes + sum(map(_count_bytes, trainer.lightning_module.buffers()))
        if not callback.save_weights_only:
            byte_count += _OPTIMIZER_STATES_PER_PARAMETER * (parameter_bytes - frozen_bytes)
        if not fits_in_memory(byte_count):
            note = f"\nsaves are synchronous: a {byte_count / 1e6:,.0f} MB copy does not fit in host memory"
            row.append(make_text(note, "yellow"))
    is_mostly_frozen = frozen_bytes > max(_MIN_FROZEN_BYTES_FOR_HINT, parameter_bytes / 2)
    if is_mostly_frozen and not callback.incremental and supports_incremental(trainer.strategy):
        hint = f"\n`checkpoint.incremental: true` would save {frozen_bytes / 1e6:,.0f} MB per checkpoint"
        row.append(make_text(hint, "dim"))
    return row


def make_directory_section(
    saver: ModelCheckpointAdapter, ranker: ModelCheckpointAdapter, pool_key: str | None
) -> dict[str, Any]:
    """Return the section that ``RunMetadata`` reads. ``ranker`` decides the directory's best checkpoint."""
    score = ranker.best_model_score
    return {
        "run": saver.run and saver.run.id,
        "path": saver.dirpath and strip_credentials(saver.directory),
        "pool": pool_key,
        "monitor": ranker.monitor,
        "mode": ranker.mode,
        "best": None if score is None else get_relative_name(ranker.best_model_path, saver.directory),
        "score": None if score is None else float(score),
    }


def list_run_changes(model: LightningModule, config: RunConfig, checkpoint_path: str) -> list[str]:
    """Return how a fit differs from a checkpoint's run: in its config, or else in its hyperparameters."""
    # Objects are stored as their type only, so they cannot be compared.
    plain_values = {key: value for key, value in model.hparams.items() if _is_plain_data(value)}
    try:
        stored = read_snapshot(checkpoint_path)
        values = to_plain_config(config.values)
        changes = compare_data("config", stored.config, values) if stored.config and values else []
        if not changes:
            object_keys = model.hparams.keys() - plain_values.keys()
            stored_values = {
                key: value for key, value in stored.hyper_parameters.items() if key not in object_keys
            }
            current = RunRecord("this run", {"hyper_parameters": plain_values})
            changes = compare_data("hyper_parameters", stored_values, current.hyper_parameters)
    except CheckpointError:
        return []
    return [make_text(change).plain for change in changes]


def _is_plain_data(value: Any) -> bool:
    objects: list[Any] = []
    to_plain_data(value, objects.append)
    return not objects


def _count_bytes(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()
