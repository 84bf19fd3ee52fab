"""Warm starts and resumes on two ranks. Each rank prints a line for each scenario that passes."""

import os
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_cfg import WarmStart
from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.reader.materialization import read_checkpoint
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError
from tests.checkpoint.support import flip_tensor_bit
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer


def gather_state_dict(model):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()
        for name, tensor in model.state_dict().items()
    }


class RecordingModel(Regressor):
    """Has a `Path` among its hyperparameters, which restricted `torch.load` rejects."""

    def __init__(self, data=Path("a")):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def on_train_start(self):
        self.initial_weights = gather_state_dict(self)


class ShardedModel(RecordingModel):
    def configure_model(self):
        fully_shard(self.backbone[0], mesh=self.device_mesh["data_parallel"])
        fully_shard(self.head, mesh=self.device_mesh["data_parallel"])


class TensorParallelModel(RecordingModel):
    def configure_model(self):
        plan = {"backbone.0": ColwiseParallel(), "head": RowwiseParallel()}
        parallelize_module(self, self.device_mesh["tensor_parallel"], plan)


def fit_on_two_ranks(model, strategy, source="initial.pt", ckpt_path=None, max_epochs=1):
    trainer = make_trainer(
        WarmStart(source), devices=2, strategy=strategy, max_epochs=max_epochs, enable_checkpointing=False
    )
    trainer.fit(model, make_loader(), ckpt_path=ckpt_path)
    return trainer


def make_fsdp_strategy(is_sharded=True):
    return ModelParallelStrategy(
        data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=is_sharded
    )


def check_warm_start_and_save(model, strategy, path):
    """Warm-start, train and save. Warm-start another fit from the result, and return its weights."""
    fit_on_two_ranks(model, strategy).save_checkpoint(path)
    assert_equal_tensors(model.initial_weights, torch.load("initial.pt"))
    trained_weights = gather_state_dict(model)
    fit_on_two_ranks(next_model := ShardedModel(), make_fsdp_strategy(), source=path)
    assert_equal_tensors(next_model.initial_weights, trained_weights)
    return trained_weights


def check_sharded_checkpoint(path, expected_weights):
    with open_checkpoint(path) as file:
        weight = file.contents["state_dict"]["backbone.0.weight"]
    assert (file.format, weight.shape, len(weight.parts)) == ("sharded", (8, 4), 2)
    checkpoint = read_checkpoint(path)
    assert_equal_tensors(checkpoint["state_dict"], expected_weights)
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0.05
    assert checkpoint["lightning_cfg"]["warm_start"]["path"] == "initial.pt"


def check_ddp_warm_start():
    fit_on_two_ranks(model := RecordingModel(), "ddp")
    assert_equal_tensors(model.initial_weights, torch.load("initial.pt"))


def check_missing_file_on_one_rank():
    with pytest.raises(CheckpointError, match=r"absent\.pt"):
        fit_on_two_ranks(RecordingModel(), "ddp", source="absent.pt" if dist.get_rank() else "initial.pt")


def check_fsdp2_warm_start_and_resume(is_sharded):
    path = f"sharded={is_sharded}.ckpt"
    with torch.device("meta" if is_sharded else "cpu"):
        model = ShardedModel()
    trained_weights = check_warm_start_and_save(model, make_fsdp_strategy(is_sharded), path)
    if is_sharded:
        check_sharded_checkpoint(path, trained_weights)
    resumed, uninterrupted = ShardedModel(), ShardedModel()
    fit_on_two_ranks(resumed, make_fsdp_strategy(), source="absent.pt", ckpt_path=path, max_epochs=2)
    assert_equal_tensors(resumed.initial_weights, trained_weights)
    fit_on_two_ranks(uninterrupted, make_fsdp_strategy(), max_epochs=2)
    assert_equal_tensors(gather_state_dict(resumed), gather_state_dict(uninterrupted))


def check_tensor_parallel_warm_start():
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trained_weights = check_warm_start_and_save(TensorParallelModel(), strategy, "tensor_parallel.ckpt")
    check_sharded_checkpoint("tensor_parallel.ckpt", trained_weights)


def check_corrupt_shard_on_resume():
    fit_on_two_ranks(model := ShardedModel(), make_fsdp_strategy()).save_checkpoint("corrupt.ckpt")
    if dist.get_rank() == 1:
        flip_tensor_bit("corrupt.ckpt/__1_0.distcp", model.backbone[0].weight.to_local())
    dist.barrier()
    with pytest.raises(CorruptCheckpointError, match=r"backbone\.0\.weight is corrupt in __1_0"):
        fit_on_two_ranks(ShardedModel(), make_fsdp_strategy(), ckpt_path="corrupt.ckpt", max_epochs=2)


SCENARIOS = {
    "ddp_warm_start": check_ddp_warm_start,
    "missing_file_on_one_rank": check_missing_file_on_one_rank,
    "fsdp2_sharded_checkpoint": partial(check_fsdp2_warm_start_and_resume, True),
    "fsdp2_single_file": partial(check_fsdp2_warm_start_and_resume, False),
    "tensor_parallel_warm_start": check_tensor_parallel_warm_start,
    "corrupt_shard_on_resume": check_corrupt_shard_on_resume,
}


def main():
    for name, check_scenario in SCENARIOS.items():
        try:
            check_scenario()
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
        else:
            os.write(1, f"passed {name}\n".encode())
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
