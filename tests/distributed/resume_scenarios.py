"""Resume scenarios for two ranks. Run as a program, whose argument selects a function of `MODES`."""

import logging
import os
import sys
import traceback
import warnings
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler

from lightning_cfg import PoolCheckpoint, ResumeGuard, Snapshot, read_snapshot
from lightning_cfg.errors import ResumeError
from tests.integration.test_cli_overrides import QUIET, Flagged
from tests.resume.interruptions import (
    WORKERS,
    AugmentedDataset,
    SampleRecorder,
    StatefulModel,
    assert_equal_runs,
    make_map_loader,
    make_stateful_loader,
    run_training,
)
from tests.resume.optimizers import STEP_SCHEDULER, make_adamw_factory
from tests.resume.support import (
    GroupRecorder,
    StochasticModel,
    get_weights,
    read_files,
    run_fit,
    seed_generators,
)
from tests.support import gather_objects, make_loader


class ShardedModel(StochasticModel):
    def configure_model(self):
        for layer in (self.backbone, self.head):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class RankSeeder(L.Callback):
    def __init__(self, base):
        self.base = base

    def on_train_start(self, trainer, pl_module):
        seed_generators(self.base + trainer.global_rank)


class FailingCallback(L.Callback):
    def on_train_batch_end(self, *_):
        raise ZeroDivisionError


class RankZeroSaver(L.Callback):
    def on_exception(self, trainer, *_):
        save_on_rank_zero(trainer, "alone.ckpt")


def save_on_rank_zero(trainer, path):
    if trainer.is_global_zero:
        with mock.patch.object(trainer.strategy, "barrier"):
            trainer.save_checkpoint(path)


def read_files_after_barrier(directory):
    gather_objects(None)
    return gather_objects(read_files(directory))[0]


def check_repeated_resumes(directory, model_class, strategy, **loading):
    model = partial(model_class, scheduler=STEP_SCHEDULER, outputs=2)

    def run_attempt(make_model, *callbacks, path=directory, epochs=2, resume="last", **options):
        torch.manual_seed(0)
        saving = [PoolCheckpoint(dirpath=path), Snapshot(), RankSeeder(epochs if resume else 0)]
        options |= {"strategy": strategy(), "devices": 2, "train": make_loader(32, shuffle=True, **loading)}
        return run_fit(
            make_model(), *saving, *callbacks, epochs=epochs, resume=resume, val=make_loader(8), **options
        )

    run_attempt(model, epochs=1, resume=None)
    ranks = read_snapshot(f"{directory}/last.ckpt").section("resume_state")["ranks"]
    states = [rank["random"] for rank in ranks]
    assert len(states) == 2 and states[0] != states[1]

    before = read_files_after_barrier(directory)
    on_one_rank = partial(model, make_adamw_factory(0.5 if os.environ["LOCAL_RANK"] == "1" else 0.01))
    for changed, message in ((partial(model, outputs=4), "model.head.weight"), (on_one_rank, "0.01 -> 0.5")):
        with pytest.raises(ResumeError, match=message):
            run_attempt(changed)
        assert read_files_after_barrier(directory) == before

    resumed = get_weights(run_attempt(model, guard={"strict": True}))
    assert resumed == get_weights(run_attempt(model, path=f"{directory}-uninterrupted", resume=None))

    rates = GroupRecorder()
    run_attempt(partial(model, make_adamw_factory(0.16)), rates, epochs=3, guard={"accept": ["lr"]})
    run_attempt(partial(model, make_adamw_factory(0.16)), rates, epochs=4)
    assert rates.get_values()[::2] == [0.01, 0.005, 0.0025, 0.00125]

    run_wider_model = partial(
        run_attempt, partial(model, make_adamw_factory(0.16), outputs=4), epochs=5, guard={"accept": ["head"]}
    )
    if model_class is ShardedModel:
        with pytest.raises(ResumeError, match="from_pretrained"):
            run_wider_model()
    else:
        assert run_wider_model().global_step == 20


def ddp_repeated_resumes():
    check_repeated_resumes(
        "ddp", StochasticModel, lambda: "ddp", num_workers=1, multiprocessing_context="fork"
    )


def fsdp2_sharded_repeated_resumes():
    check_repeated_resumes("shards", ShardedModel, lambda: ModelParallelStrategy(2, 1))


def fsdp2_full_repeated_resumes():
    make_strategy = partial(ModelParallelStrategy, 2, 1, save_distributed_checkpoint=False)
    check_repeated_resumes("full", ShardedModel, make_strategy)


def second_rank_without_saved_state():
    trainer = run_fit(StochasticModel(), epochs=2, resume="run/last.ckpt", strategy="ddp", devices=2)
    assert trainer.global_step == 6
    assert "inexact.ranks" in {change["path"] for change in trainer.callbacks[0].history[-1]["changes"]}


def save_without_other_ranks():
    """After a fit or an error, a rank writes its file before it waits for any other, as in Lightning."""
    options = {"directory": "failed", "strategy": "ddp", "devices": 2}
    save_on_rank_zero(run_fit(StochasticModel(), **options), "after_fit.ckpt")
    with pytest.raises(ZeroDivisionError):
        run_fit(StochasticModel(), FailingCallback(), RankZeroSaver(), **options)
    gather_objects(None)
    sections = [read_snapshot(name).section("resume") for name in ("after_fit.ckpt", "alone.ckpt")]
    assert [section["rank_count"] for section in sections] == [2, 1]


def one_device_trainer_in_process_group():
    if os.environ["LOCAL_RANK"] == "0":
        assert run_fit(StochasticModel(), epochs=3, resume="run/last.ckpt").global_step == 10


class SteppingModel(StatefulModel):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


def stateful_loader_on_every_rank():
    def make_loader():
        dataset = AugmentedDataset(28)
        sampler = DistributedSampler(dataset, 2, int(os.environ["LOCAL_RANK"]))
        return make_stateful_loader(dataset, sampler=sampler, **WORKERS["forked"])

    settings = {"make_loader": make_loader, "make_model": SteppingModel, "strategy": "ddp", "devices": 2}
    expected = run_training("stateful_expected", **settings, max_epochs=2)
    run_training("stateful", ("sigterm", 10, 1), **settings, max_epochs=2)
    assert_equal_runs(run_training("stateful", **settings, max_epochs=2), expected)


def ddp_accumulation_keeps_buffers_of_each_rank():
    class NormalizedModel(StatefulModel):
        def __init__(self):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(4))

    settings = {"make_loader": partial(make_map_loader, 28), "make_model": NormalizedModel, "max_epochs": 1}
    settings |= {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}
    for batch_count in (1, 3, 6):
        run_training("buffers", ("sigterm", batch_count), **settings)
    assert_equal_runs(run_training("buffers", **settings), run_training("buffers_expected", **settings))


def world_size_change_trains_on_each_sample_once():
    """One rank, then two, then one again, all in the first epoch."""
    recorder, is_rank_zero = SampleRecorder(), os.environ["LOCAL_RANK"] == "0"
    settings = {
        "make_loader": partial(make_map_loader, 31, shuffle=True),
        "make_callbacks": lambda: [recorder],
    }
    settings |= {"resume": {"strict": False}, "max_epochs": 1}
    # torchmetrics would wait for the rank that takes no part in the one-device fits.
    settings["make_model"] = partial(StatefulModel, sync_on_compute=False)
    if is_rank_zero:
        run_training("resized", ("sigterm", 3), **settings)
    gather_objects(None)
    run_training("resized", ("sigterm", 6), **settings, strategy="ddp", devices=2)
    if is_rank_zero:
        run_training("resized", **settings)
    rank_samples = gather_objects(recorder.samples)
    assert len(rank_samples[1]) == 6
    assert sorted(rank_samples[0] + rank_samples[1]) == list(range(31))


SCENARIOS = (
    ddp_repeated_resumes,
    fsdp2_sharded_repeated_resumes,
    fsdp2_full_repeated_resumes,
    second_rank_without_saved_state,
    save_without_other_ranks,
    one_device_trainer_in_process_group,
    stateful_loader_on_every_rank,
    ddp_accumulation_keeps_buffers_of_each_rank,
    world_size_change_trains_on_each_sample_once,
)


def run_scenarios(*names):
    for scenario in SCENARIOS:
        if scenario.__name__ in names or not names:
            try:
                scenario()
            except (Exception, pytest.fail.Exception):
                traceback.print_exc()
            else:
                os.write(1, f"passed {scenario.__name__}\n".encode())
            gather_objects(None)
    torch.distributed.destroy_process_group()


class ShardedStatefulModel(StatefulModel):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def run_preempted_attempt(strategy_name, interruption):
    """Run the one command of a job: interrupted by a signal, or to its end and then compared."""

    def run_job(directory, *interruption):
        is_sharded = strategy_name == "fsdp2"
        return run_training(
            directory,
            interruption,
            make_loader=partial(make_map_loader, 28, shuffle=True, **WORKERS["persistent"]),
            make_model=partial(ShardedStatefulModel if is_sharded else StatefulModel, "plateau"),
            checkpoint={"every_n_train_steps": 2},
            strategy=ModelParallelStrategy(2, 1) if is_sharded else "ddp",
            devices=2,
            accumulate_grad_batches=2,
            val_check_interval=3,
        )

    if interruption == "sigterm":  # Only rank 1 receives it, inside an accumulation window.
        sys.exit(run_job("run", "sigterm", 3, 1).exit_status)
    if interruption == "sigkill":
        run_job("run", "sigkill", 13, int(os.environ.get("LOCAL_RANK", "0")))
    assert read_snapshot("run").global_step >= 1
    assert_equal_runs(run_job("run"), run_job("uninterrupted"))
    torch.distributed.destroy_process_group()


def check_spawned_workers():
    options = {"strategy": "ddp_spawn", "devices": 2, "val": make_loader(8)}
    saving = ModelCheckpoint("run", filename="{epoch}", save_top_k=-1)
    uninterrupted = get_weights(run_fit(StochasticModel(), saving, RankSeeder(0), epochs=2, **options))
    resumed = run_fit(
        StochasticModel(), RankSeeder(5), epochs=2, resume="run/epoch=0.ckpt", directory="again", **options
    )
    assert get_weights(resumed) == uninterrupted

    sys.argv[1:] = []
    settings = {**QUIET, "max_epochs": 1, "callbacks": [ResumeGuard(), PoolCheckpoint(dirpath="cli")]}
    LightningCLI(Flagged, trainer_defaults=settings, args=["fit"], save_config_callback=None)
    before = read_files("cli")
    settings |= {"strategy": "ddp_spawn", "devices": 2, "max_epochs": 2}
    settings["callbacks"] = [ResumeGuard(), PoolCheckpoint(dirpath="cli"), OnExceptionCheckpoint("cli")]
    flags = ["fit", "--ckpt_path=cli/last.ckpt", "--model.lr=0.5"]
    with pytest.raises(Exception, match=r"model\.lr: 0\.01 -> 0\.5"):
        LightningCLI(Flagged, trainer_defaults=settings, args=flags, save_config_callback=None)
    after = read_files("cli")
    after.pop("cli/.lock", None)  # The parent may terminate rank zero before it has removed the file.
    assert after == before, [path for path in {**before, **after} if before.get(path) != after.get(path)]

    settings["callbacks"] = [ResumeGuard(["lr"]), PoolCheckpoint(dirpath="cli"), Snapshot()]
    LightningCLI(Flagged, trainer_defaults=settings, args=flags, save_config_callback=None)
    assert read_snapshot("cli").config["model"]["lr"] == 0.5


MODES = {"scenarios": run_scenarios, "spawn": check_spawned_workers, "attempt": run_preempted_attempt}

if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    MODES[sys.argv[1]](*sys.argv[2:])
