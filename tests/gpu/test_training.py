"""Freezing, resuming and recording, with the precisions, kernels and strategies that need a GPU."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_cfg as lc
from tests.params.models import Manual, Net, clone_state_dict, fit_model, make_staged_freeze
from tests.resume import support as parts
from tests.resume.epoch_ends import check_epoch_end_resumes
from tests.support import assert_equal_tensors, make_loader, make_trainer, run_python

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}
KERNELS = [{}, {"fused": True}, {"capturable": True}, {"foreach": False}]


def make_adamw(model, lr=0.05, **kernel):
    return torch.optim.AdamW(model.parameters(), lr=lr, **kernel)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_resume_through_unfreezing_is_exact(precision, kernel):
    check_epoch_end_resumes(
        partial(parts.StochasticModel, partial(torch.optim.AdamW, lr=0.01, **kernel)),
        lc.PoolCheckpoint,
        extra=lambda: [lc.Freeze("backbone", [{"step": 6, "lr_scale": 0.5}]), lc.Snapshot(), lc.ParamAudit()],
        precision=precision,
        **CUDA,
    )


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_lr_scale_equals_group_with_scaled_rate(kernel):
    def make_grouped_optimizer(model):
        groups = [{"params": model.backbone.parameters(), "lr": 0.0125}, {"params": model.head.parameters()}]
        return torch.optim.AdamW(groups, lr=0.05, **kernel)

    ours, reference = Net(partial(make_adamw, **kernel)), Net(make_grouped_optimizer)
    fit_model(ours, lc.Freeze("backbone", [{"step": 0, "lr_scale": 0.25}]), **CUDA)
    fit_model(reference, **CUDA)
    assert_equal_tensors(clone_state_dict(ours), clone_state_dict(reference))


def test_freeze_fully_frozen_optimizer_steps_with_scaler():
    model = Manual()
    fit_model(model, lc.Freeze("backbone"), precision="16-mixed", **CUDA)
    assert_equal_tensors(clone_state_dict(model.backbone), clone_state_dict(Net().backbone))
    assert not torch.equal(model.head.weight, Net().head.weight)


def test_freeze_compiled_model_trains_unfrozen_layers():
    compiled, eager = Net(norm=nn.BatchNorm1d), Net(norm=nn.BatchNorm1d)
    for model in (compiled, eager):
        model.optimize = lambda model: torch.optim.SGD(model.parameters(), lr=0.05)
    fit_model(torch.compile(compiled), make_staged_freeze(), lc.ParamAudit(), **CUDA)
    fit_model(eager, make_staged_freeze(), **CUDA)
    torch.testing.assert_close(clone_state_dict(compiled), clone_state_dict(eager), rtol=0, atol=1e-4)


def test_callbacks_observing_change_no_weights_or_memory():
    def measure_fit(*callbacks):
        parts.seed_generators(0)
        model = parts.StochasticModel()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer = make_trainer(*callbacks, max_epochs=2, **CUDA)
        trainer.fit(model, make_loader(shuffle=True), make_loader())
        peak = torch.cuda.max_memory_allocated() - before
        return parts.get_weights(trainer), torch.cuda.get_rng_state().tolist(), peak

    measure_fit()  # cuBLAS takes its workspace.
    assert measure_fit(lc.Snapshot(), lc.ParamAudit(), lc.ResumeGuard()) == measure_fit()


def test_callbacks_training_step_never_synchronizes():
    class SyncDetector(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if 0 < trainer.global_step < 7 else "default")

    section = {"match": "backbone", "unfreeze": [{"step": 3, "lr_scale": 0.5}]}
    callbacks = lc.default_callbacks({"checkpoint": {"dir": "run"}, "freeze": section})
    batches = [[part.cuda() for part in batch] for batch in make_loader(32)]
    trainer = make_trainer(SyncDetector(), *callbacks, limit_val_batches=0, **CUDA)
    try:
        trainer.fit(Net(partial(make_adamw, fused=True)), batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 8


def test_hardware_tf32_applies_only_during_fit():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
    matrix = torch.randn(512, 512, device="cuda")

    def measure_error():
        return ((matrix @ matrix).double() - matrix.double() @ matrix.double()).abs().max().item()

    class ErrorProbe(L.Callback):
        def on_train_start(self, *_):
            self.error = measure_error()

    torch.set_float32_matmul_precision("highest")
    exact, during = measure_error(), ErrorProbe()
    fit_model(Net(), lc.Hardware(), during, **CUDA)
    assert during.error > 50 * exact
    assert measure_error() == exact


@pytest.mark.filterwarnings("ignore::lightning_cfg.LightningCfgWarning")
@pytest.mark.parametrize("order", [("cuda", "cpu"), ("cpu", "cuda")], ids=str)
def test_resume_on_other_device_continues(order):
    def fit_on_device(directory, epochs, accelerator, resume=None):
        model, saver = Net(), ModelCheckpoint(directory, save_last=True)
        callbacks = saver, make_staged_freeze(), lc.Snapshot(), lc.ResumeGuard()
        fit_model(model, *callbacks, max_epochs=epochs, accelerator=accelerator, devices=1, ckpt_path=resume)
        return clone_state_dict(model)

    fit_on_device("first", 1, order[0])
    moved = fit_on_device("second", 3, order[1], "first/last.ckpt")
    torch.testing.assert_close(moved, fit_on_device("whole", 3, "cpu"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("strategy", ["nccl", "fsdp", "fsdp2", "two_ranks", "spawn"])
def test_callbacks_gpu_strategy_resumes_exactly(strategy):
    assert "passed" in run_python("-m", "tests.gpu.strategies", strategy).stdout
