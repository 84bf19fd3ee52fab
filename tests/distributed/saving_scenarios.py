"""Checkpoint scenarios for two real processes. Each rank prints one line per scenario that passes."""

import logging
import os
import resource
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint import state_dict_saver

import lightning_cfg as lc
from lightning_cfg import PoolCheckpoint, Snapshot
from lightning_cfg.checkpoint.directory.listing import RunMetadata, find_best_checkpoint
from lightning_cfg.checkpoint.staging import PickledCheckpoint
from lightning_cfg.errors import CheckpointError, FolderError
from lightning_cfg.integration.collectives import find_first_value, is_true_on_all_ranks
from tests.saving.support import (
    HookCallback,
    ScriptedRegressor,
    ShardedRegressor,
    hash_files,
    list_names,
    make_callback,
    read_checkpoint,
    run_fit,
)
from tests.support import assert_equal_tensors, gather_objects, make_loader, make_trainer

TWO_RANKS = {"devices": 2, "use_distributed_sampler": False}


def hash_files_between_barriers(directory):
    gather_objects(None)
    return gather_objects(hash_files(directory))[0]


def check_run_lifecycle(directory, model_class, make_strategy, failing_rank, error_class, **settings):
    """Start, reject, fail, resume and archive a run."""

    def fit_run(*callbacks, epochs=1, ckpt_path=None, path=directory, **options):
        checkpoints = make_callback(path, filename="{epoch}", **settings, **options)
        torch.manual_seed(0)
        options = {"model": model_class(), "strategy": make_strategy(), **TWO_RANKS}
        return run_fit(checkpoints, *callbacks, epochs=epochs, ckpt_path=ckpt_path, **options)

    def get_weight(trainer):
        weight = trainer.lightning_module.head.weight
        return weight.full_tensor() if hasattr(weight, "full_tensor") else weight

    fit_run(ckpt_path="last")
    before = hash_files_between_barriers(directory)
    with pytest.raises(FolderError, match="another run"):
        fit_run()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(trainer):
        if trainer.global_rank == failing_rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    free_disk = HookCallback("on_exception", lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    with pytest.raises(error_class):
        fit_run(HookCallback("on_validation_start", fill_disk), free_disk, epochs=2, ckpt_path="last")
    after = hash_files_between_barriers(directory)
    assert {name: digest for name, digest in after.items() if ".resumed" not in name} == before

    resumed = fit_run(epochs=4, ckpt_path="last")
    hash_files_between_barriers(directory)
    assert list_names(directory) == ["epoch=1.ckpt", "last.ckpt", "last.ckpt.resumed"]
    assert resumed.checkpoint_callback.best_model_path == find_best_checkpoint(directory)
    metadata = RunMetadata.read(f"{directory}/last.ckpt")
    assert metadata.step == 16
    assert gather_objects(resumed.checkpoint_callback.run.id) == [metadata.run] * 2
    assert_equal_tensors(
        get_weight(resumed), get_weight(fit_run(epochs=4, path=f"{directory}-uninterrupted"))
    )

    before = hash_files_between_barriers(directory)
    with pytest.raises(ZeroDivisionError):
        fit_run(
            HookCallback("on_after_backward", lambda _: 1 / 0), if_exists="archive", save_on_exception=True
        )
    assert hash_files_between_barriers(directory) == before
    fit_run(Snapshot(), ModelCheckpoint(directory, filename="sibling"), if_exists="archive")
    hash_files_between_barriers(directory)
    assert hash_files(next(Path(directory, "archive").iterdir())) == before
    assert list_names(f"{directory}/snapshots") == ["0"]
    assert RunMetadata.read(f"{directory}/sibling.ckpt").run == RunMetadata.read(f"{directory}/last.ckpt").run


def check_ddp_lifecycle():
    check_run_lifecycle("ddp", ScriptedRegressor, lambda: "ddp", 0, OSError)


def check_background_sharded_lifecycle():
    with mock.patch.object(state_dict_saver, "async_save", wraps=state_dict_saver.async_save) as async_save:
        check_run_lifecycle(
            "shards", ShardedRegressor, lambda: ModelParallelStrategy(2, 1), 1, CheckpointError
        )
    assert async_save.called


def check_synchronous_sharded_lifecycle():
    check_run_lifecycle(
        "sync", ShardedRegressor, lambda: ModelParallelStrategy(2, 1), 1, CheckpointError, async_save=False
    )


def check_fsdp2_single_file_lifecycle():
    def make_strategy():
        return ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)

    check_run_lifecycle("single", ShardedRegressor, make_strategy, 0, OSError)


def check_unshared_directory_raises():
    run_fit(make_callback("rank0"), strategy="ddp", **TWO_RANKS)
    with pytest.raises(CheckpointError, match="Only some ranks"):
        run_fit(make_callback(f"rank{dist.get_rank()}"), ckpt_path="last", strategy="ddp", **TWO_RANKS)


def check_every_rank_waits_for_slow_write():
    steps, write_to = [], PickledCheckpoint.write_to

    def read_best(trainer):
        if trainer.current_epoch:
            steps.append(torch.load(trainer.checkpoint_callback.best_model_path)["global_step"])

    with mock.patch.object(PickledCheckpoint, "write_to", lambda *args: time.sleep(0.3) or write_to(*args)):
        observer = HookCallback("on_train_epoch_start", read_best)
        run_fit(make_callback("slow", save_top_k=-1), observer, epochs=3, strategy="ddp", **TWO_RANKS)
    assert steps == [4, 8]


def check_nonfinite_shard_on_one_rank_keeps_last():
    def diverge(trainer):
        if trainer.global_step == 8 and trainer.global_rank == 1:
            trainer.lightning_module.backbone[0].bias.data.to_local().fill_(torch.nan)

    options = {"model": ShardedRegressor(), "strategy": ModelParallelStrategy(2, 1), **TWO_RANKS}
    run_fit(make_callback("nan"), HookCallback("on_train_epoch_end", diverge), epochs=2, **options)
    assert [RunMetadata.read(f"nan/last.ckpt{suffix}").step for suffix in ("", ".nonfinite")] == [4, 8]


def check_incremental_version_is_shared_by_ranks():
    for epochs in (1, 2):
        callback = make_callback("sweep", if_exists="version", incremental=True)
        run_fit(callback, epochs=epochs, ckpt_path="last", strategy="ddp", **TWO_RANKS)
    assert list_names("sweep") == ["version_0"]
    assert RunMetadata.read(callback.last_model_path).step == 8


def check_collectives_share_lowest_rank_value():
    trainer = run_fit(strategy="ddp", enable_checkpointing=False, **TWO_RANKS)
    rank = trainer.global_rank
    values = [find_first_value(trainer, value) for value in (None, rank, "second" if rank else None)]
    assert values == [None, 0, "second"]
    assert [is_true_on_all_ranks(trainer, flag) for flag in (True, rank == 0)] == [True, False]


def check_spawn_resumes_and_parent_saves():
    config = {"checkpoint": {"dir": "spawned", "monitor": "val_loss"}}
    options = {"strategy": "ddp_spawn", **TWO_RANKS}
    run_fit(PoolCheckpoint(config))
    trainer = run_fit(Snapshot(), PoolCheckpoint(config), epochs=3, ckpt_path="last", **options)
    assert trainer.checkpoint_callback.best_model_path == find_best_checkpoint("spawned")
    assert list_names("spawned") == ["epoch=1-step=8.ckpt", "last.ckpt", "last.ckpt.resumed", "snapshots"]
    assert RunMetadata.read("spawned/last.ckpt").run == RunMetadata.read("spawned/last.ckpt.resumed").run
    for weights_only in (True, False):
        trainer.save_checkpoint("parent.ckpt", weights_only=weights_only)
        loaded = lc.load("parent.ckpt", trusted=[ScriptedRegressor])
        assert_equal_tensors(loaded.state_dict(), trainer.lightning_module.state_dict())
    make_trainer(PoolCheckpoint(config)).validate(ScriptedRegressor(), make_loader(), ckpt_path="best")
    with pytest.raises(Exception, match="holds the checkpoints of another run"):
        run_fit(PoolCheckpoint(config), **options)


class CrashingRegressor(ScriptedRegressor):
    def on_train_batch_start(self, *_):
        assert self.global_step != 5, "simulated crash"


def check_spawn_parent_keeps_progress_of_workers():
    callbacks = make_callback("crash"), OnExceptionCheckpoint("crash")
    with pytest.raises(Exception, match="simulated crash"):
        run_fit(*callbacks, model=CrashingRegressor(), epochs=2, strategy="ddp_spawn", **TWO_RANKS)
    # Lightning calls `on_exception` only in the parent, whose model is untrained.
    assert {read_checkpoint(path)["global_step"] for path in Path("crash").glob("*.ckpt")} == {4}


SCENARIOS = {
    "subprocess": [
        check_ddp_lifecycle,
        check_background_sharded_lifecycle,
        check_synchronous_sharded_lifecycle,
        check_fsdp2_single_file_lifecycle,
        check_unshared_directory_raises,
        check_collectives_share_lowest_rank_value,
        check_every_rank_waits_for_slow_write,
        check_nonfinite_shard_on_one_rank_keeps_last,
        check_incremental_version_is_shared_by_ranks,
    ],
    "spawn": [check_spawn_resumes_and_parent_saves, check_spawn_parent_keeps_progress_of_workers],
}


def run_scenarios(scenarios):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for scenario in scenarios:
        try:
            scenario()
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
        else:
            os.write(1, f"passed {scenario.__name__}\n".encode())
        gather_objects(None)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    run_scenarios(SCENARIOS[sys.argv[1]])
