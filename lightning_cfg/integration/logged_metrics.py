"""Read and restore the values that ``self.log`` is reducing over an epoch, and ``callback_metrics``."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

_METADATA_FIELDS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_STATE_FIELDS = ("value", "cumulated_batch_size", "_computed", "_forward_cache", "_update_count")


def get_logged_metrics(trainer: Trainer) -> dict[str, Any]:
    """Return this rank's logged values. Computes none of them, since that may be a collective."""
    state: dict[str, Any] = {"callback_metrics": dict(trainer._logger_connector._callback_metrics)}
    for stage, results in _get_result_collections(trainer).items():
        state[stage] = {
            key: _describe_result(result)
            for key, result in results.items()
            # A process group cannot be stored, and a result without it would conflict with the next `log`.
            if not result.has_reset and result.meta.sync.group is None
        }
    return state


def is_metric_computed(trainer: Trainer, metric: Any) -> bool:
    """Return whether Lightning has the epoch's value of a logged metric, and will reset it."""
    results = (result for results in _get_result_collections(trainer).values() for result in results.values())
    return any(result.value is metric and result._computed is not None for result in results)


def remove_uncomputed_metrics(state: dict[str, Any]) -> None:
    """Remove the training metric objects that a resume would compute, from ``get_logged_metrics``' result."""
    state["train"] = {
        key: entry
        for key, entry in state["train"].items()
        if entry["is_tensor"] or "_computed" in entry["state"]
    }


def has_unrestorable_metrics(trainer: Trainer) -> bool:
    """Return whether a value is being reduced over the epoch with a ``sync_dist_group``."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return any(
        item.meta.on_epoch and not item.has_reset and item.meta.sync.group is not None for item in results
    )


def restore_logged_metrics(trainer: Trainer, state: Mapping[str, Any], is_in_epoch: bool) -> None:
    """Restore the result of ``get_logged_metrics``."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(state["callback_metrics"].items())
    # At the first batch of an epoch, Lightning would reset the values.
    connector._first_loop_iter = False if is_in_epoch else None
    modules = dict(trainer.lightning_module.named_modules())
    for stage, results in _get_result_collections(trainer).items():
        classes = sys.modules[type(results).__module__]
        for key, entry in state.get(stage, {}).items():
            metadata = classes._Metadata(**entry["metadata"], reduce_fx=entry["reduce_fx"])
            metadata.sync = classes._Sync(
                fn=trainer.strategy.reduce,
                _should=entry["sync_dist"] and trainer._accelerator_connector.is_distributed,
                rank_zero_only=entry["rank_zero_only"],
            )
            result = classes._ResultMetric(metadata, entry["is_tensor"])
            vars(result).update(
                {name: entry["state"][name] for name in _STATE_FIELDS if name in entry["state"]}
            )
            if not result.is_tensor:
                result.value = modules.get(metadata.metric_attribute)
            # With another number of ranks, the metadata may differ from that of the next `log`.
            if result.value is not None and entry["world_size"] == trainer.world_size:
                results[key] = result


def _describe_result(result: Any) -> dict[str, Any]:
    metadata = result.meta
    return {
        "metadata": {name: getattr(metadata, name) for name in _METADATA_FIELDS},
        "reduce_fx": metadata.reduce_fx.__name__,
        "sync_dist": metadata.sync.should,
        "rank_zero_only": metadata.sync.rank_zero_only,
        "world_size": getattr(getattr(metadata.sync.fn, "__self__", None), "world_size", 1),
        "is_tensor": result.is_tensor,
        "state": {
            name: value
            for name in _STATE_FIELDS
            if isinstance(value := vars(result).get(name), torch.Tensor | int)
        },
    }


def _get_result_collections(trainer: Trainer) -> dict[str, Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return {"train": epoch_loop._results, "val": epoch_loop.val_loop._results}
