"""Scenarios for two real processes, all in one launch. Each asserts on both ranks."""

import os
import sys
import traceback
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lightning_cfg as lc
from lightning_cfg.errors import ParameterError
from tests.params.models import (
    Batches,
    Manual,
    Net,
    clone_state_dict,
    fit_model,
    make_parameter,
    make_staged_freeze,
)
from tests.support import assert_equal_tensors, gather_objects


class Split(L.LightningDataModule):
    def train_dataloader(self):
        return Batches(self.trainer.global_rank, self.trainer.world_size)


class RankEqualityCheck(L.Callback):
    def on_train_end(self, trainer, model):
        if isinstance(trainer.strategy, DDPStrategy):
            assert_equal_tensors(*gather_objects([parameter.detach() for parameter in model.parameters()]))


def fit_on_two_ranks(model, *callbacks, **options):
    fit_model(model, *callbacks, RankEqualityCheck(), data=Split(), **{"devices": 2, **options})
    return {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in clone_state_dict(model).items()
    }


def assert_close(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=2e-5)


def check_resumes(make_model, make_strategy, output_directory, steps=(2, 3, 4, 6, 8, 9), **options):
    checkpoint_callback = ModelCheckpoint(output_directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    expected = fit_on_two_ranks(
        make_model(),
        make_staged_freeze(),
        lc.ParamAudit(),
        checkpoint_callback,
        strategy=make_strategy(),
        **options,
    )
    for step in steps:
        path = Path(output_directory, f"step={step}.ckpt")
        assert_equal_tensors(
            fit_on_two_ranks(
                make_model(), make_staged_freeze(), strategy=make_strategy(), ckpt_path=path, **options
            ),
            expected,
        )
    return expected


def check_ddp_resume_equals_single_device(references):
    assert_close(check_resumes(Net, DDPStrategy, "ddp"), references[1])
    check_resumes(lambda: Net(norm=nn.BatchNorm1d), DDPStrategy, "norm", steps=[6])


def check_ddp_any_option_equals_single_device(references):
    assert_close(
        fit_on_two_ranks(Net(), make_staged_freeze(), strategy="ddp", accumulate_grad_batches=2),
        references[2],
    )
    for option in ("static_graph", "gradient_as_bucket_view", "find_unused_parameters"):
        assert_close(
            fit_on_two_ranks(Net(), make_staged_freeze(), strategy=DDPStrategy(**{option: True})),
            references[1],
        )
    stages = [{"step": 6, "match": "backbone[-1]", "lr_scale": 0.25}, {"epoch": 2}]
    assert_close(fit_on_two_ranks(Manual(), lc.Freeze("backbone", stages), strategy="ddp"), references[1])


def check_ddp_rebuild_keeps_communication_hook(references):
    calls = []

    def count_calls(group, bucket):
        calls.append(bucket.index())
        return allreduce_hook(group, bucket)

    class Hooked(Net):
        def on_fit_start(self):
            self.trainer.model.register_comm_hook(None, count_calls)

    assert_close(fit_on_two_ranks(Hooked(), make_staged_freeze(), strategy="ddp"), references[1])
    assert len(calls) == 12


def check_zero_optimizer_unfreezes_but_rejects_lr_scale(references):
    def make_zero_optimizer(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05, weight_decay=0.1)

    sharded, plain = (
        fit_on_two_ranks(m, lc.Freeze("backbone", [{"step": 3}]), strategy="ddp")
        for m in (Net(make_zero_optimizer), Net())
    )
    assert_close(sharded, plain)
    with pytest.raises(ParameterError, match="ZeroRedundancyOptimizer cannot"):
        fit_on_two_ranks(Net(make_zero_optimizer), make_staged_freeze(), strategy="ddp")


def check_ddp_unfreeze_after_wrapping_raises(references):
    class UnfreezingModel(Net):
        def setup(self, stage):
            lc.freeze(self, "backbone")

        def on_train_start(self):
            with pytest.raises(ParameterError, match="ranks would diverge"):
                lc.unfreeze(self, "backbone")
            self.requires_grad_(True)

    with pytest.raises(ParameterError, match="6 parameter tensors became trainable"):
        fit_on_two_ranks(
            UnfreezingModel(lambda model: torch.optim.SGD(model.parameters())),
            lc.ParamAudit(),
            strategy="ddp",
        )


def check_ddp_unsupported_setup_raises(references):
    class SelfWrappingModel(Net):
        def configure_model(self):
            self.backbone = DistributedDataParallel(self.backbone)

    power_sgd = DDPStrategy(ddp_comm_state=PowerSGDState(None), ddp_comm_hook=powerSGD_hook)
    for model, strategy, cause in (
        (Net(), power_sgd, "PowerSGD"),
        (SelfWrappingModel(), "ddp", "applies itself"),
    ):
        with pytest.raises(ParameterError, match=cause):
            fit_on_two_ranks(model, make_staged_freeze(), strategy=strategy)


def check_audit_error_on_one_rank_raises_on_all(references):
    class OnOneRank(Net):
        def forward(self, x):
            return super().forward(x) * (self.scale[0] if self.global_rank == 1 else 1)

    model = OnOneRank()
    model.scale = [make_parameter()]
    with pytest.raises(ParameterError, match=r"scale\.0"):
        fit_on_two_ranks(model, lc.ParamAudit(), strategy="ddp")


def check_single_device_fit_inside_group_completes(references):
    """As a probe that rank make_zero_optimizer trains between two epochs of the main fit."""
    if dist.get_rank() == 0:
        callbacks = lc.default_callbacks({"checkpoint": {"dir": "probe"}})
        assert fit_model(Net(), *callbacks, devices=1).global_step == 12


class Sharded(Net):
    policy = MixedPrecisionPolicy()

    def configure_model(self):
        for unit in (self.backbone[3], self.backbone, self.head):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)


def make_fsdp2_strategy(**options):
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, **options)


def check_fsdp2_resume_equals_single_device(references):
    assert_close(check_resumes(Sharded, make_fsdp2_strategy, "shards"), references[1])
    model = Sharded()
    assert_close(
        fit_on_two_ranks(
            model, make_staged_freeze(), strategy=make_fsdp2_strategy(), accumulate_grad_batches=2
        ),
        references[2],
    )
    assert (lc.count_params(model).total, lc.count_params(model).bytes) == (137, 548)
    assert lc.count_params(model, "class:Linear").total == 121


def check_fsdp2_meta_device_sharded_root_resumes(references):
    class Late(Net):
        def configure_model(self):
            with torch.device("meta"):
                self.backbone = Net(norm=nn.BatchNorm1d).backbone
                self.head = nn.Linear(8, 1)
            for unit in (self.backbone[3], self):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    weights = check_resumes(Late, make_fsdp2_strategy, "root", steps=[2, 8])
    assert weights["backbone.1.num_batches_tracked"] == 4


def check_fsdp2_single_file_resumes(references):
    check_resumes(
        Sharded, lambda: make_fsdp2_strategy(save_distributed_checkpoint=False), "files", steps=(2, 3, 6, 9)
    )


def check_fsdp2_mixed_precision_resumes(references):
    class Mixed(Sharded):
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)

    weights = check_resumes(Mixed, make_fsdp2_strategy, "mixed", steps=[6, 9])
    torch.testing.assert_close(weights, references[1], rtol=0, atol=0.05)


class FlatShards(FSDPStrategy):
    """Lightning's own class rejects the CPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def check_fsdp1_freezes_but_rejects_stages(references):
    model, audit = Net(), lc.ParamAudit()
    with pytest.raises(ParameterError, match="not supported with strategy=FlatShards"):
        fit_on_two_ranks(model, make_staged_freeze(), strategy=FlatShards())
    assert_equal_tensors(clone_state_dict(model), clone_state_dict(Net()))

    class FrozenWeightCheck(L.Callback):
        def on_train_end(self, trainer, model):
            with FullyShardedDataParallel.summon_full_params(trainer.model):
                assert_equal_tensors(model.backbone[3].weight, Net().backbone[3].weight)
                assert not torch.equal(model.head.weight, Net().head.weight)

    fit_model(
        Net(),
        audit,
        lc.Freeze("backbone"),
        FrozenWeightCheck(),
        data=Split(),
        devices=2,
        strategy=FlatShards(),
    )
    assert (audit.counts.total, audit.counts.trainable, audit.findings) == (137, 9, ((), (), ()))
    flattened = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
    assert lc.count_params(flattened).total == 137
    with pytest.raises(ParameterError, match="use_orig_params"):
        lc.freeze(flattened, "backbone")


SCENARIOS = [
    check_ddp_resume_equals_single_device,
    check_ddp_any_option_equals_single_device,
    check_ddp_rebuild_keeps_communication_hook,
    check_zero_optimizer_unfreezes_but_rejects_lr_scale,
    check_ddp_unfreeze_after_wrapping_raises,
    check_ddp_unsupported_setup_raises,
    check_audit_error_on_one_rank_raises_on_all,
    check_single_device_fit_inside_group_completes,
    check_fsdp2_resume_equals_single_device,
    check_fsdp2_meta_device_sharded_root_resumes,
    check_fsdp2_single_file_resumes,
    check_fsdp2_mixed_precision_resumes,
    check_fsdp1_freezes_but_rejects_stages,
]


def main(mode):
    warnings.simplefilter("error", lc.LightningCfgWarning)
    if mode == "spawn":
        checkpoint_callback = ModelCheckpoint("spawn", "{step}", every_n_train_steps=1, save_top_k=-1)
        expected = fit_on_two_ranks(
            Net(), make_staged_freeze(), lc.ParamAudit(), checkpoint_callback, strategy="ddp_spawn"
        )
        assert_close(expected, fit_on_two_ranks(Net(), make_staged_freeze(), devices=1))
        assert_equal_tensors(
            fit_on_two_ranks(
                Net(), make_staged_freeze(), strategy="ddp_spawn", ckpt_path="spawn/step=6.ckpt"
            ),
            expected,
        )
        return
    rank = os.environ.pop("LOCAL_RANK", None)  # The reference runs are each process's own.
    references = {
        n: fit_on_two_ranks(Net(), make_staged_freeze(), devices=1, accumulate_grad_batches=n) for n in (1, 2)
    }
    if rank is not None:
        os.environ["LOCAL_RANK"] = rank
    for scenario in SCENARIOS:
        if mode in ("all", scenario.__name__):
            try:
                scenario(references)
            except (Exception, pytest.fail.Exception):
                traceback.print_exc()
            else:
                os.write(1, f"passed {scenario.__name__}\n".encode())
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
