"""A run that is interrupted at any batch, any number of times, equals the uninterrupted run."""

import os
import random
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Subset

from lightning_cfg.errors import ResumeError
from lightning_cfg.resume import stop_state
from tests.resume.interruptions import (
    LOADERS,
    SAMPLE_COUNT,
    SCHEDULERS,
    WORKERS,
    AugmentedDataset,
    SampleRecorder,
    SimulatedCrash,
    StatefulModel,
    assert_equal_runs,
    check_interrupted_run,
    get_inexact_reasons,
    make_map_loader,
    run_training,
)
from tests.resume.support import seed_generators
from tests.support import assert_equal_tensors, make_trainer

PROPERTY_SEEDS = range(int(os.environ.get("LIGHTNING_CFG_RESUME_SEEDS", "26")))


@pytest.mark.slow
@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_resume_random_configuration_equals_uninterrupted_run(seed):
    generator = random.Random(seed)
    loader_name = list(LOADERS)[seed % len(LOADERS)]
    worker_options = WORKERS[generator.choice(["none", "none", "forked", "persistent"])]
    options = {
        "accumulate_grad_batches": generator.choice([1, 1, 2, 3]),
        "val_check_interval": generator.choice([1.0, 1.0, 2, 3]),
        "num_sanity_val_steps": generator.choice([0, 1]),
        "reload_dataloaders_every_n_epochs": generator.choice([0, 0, 1, 2]),
        "limit_train_batches": generator.choice([1.0, 1.0, 5]),
    }
    checkpoint = generator.choice(
        [
            {},
            {"every_n_train_steps": 1},
            {"every_n_train_steps": 2},
            {"monitor": "val_error", "save_top_k": 2},
        ]
    )
    kinds = ["sigterm", "sigterm", "crash", "exception", "should_stop"]
    interruptions = [(generator.choice(kinds), count) for count in sorted(generator.sample(range(1, 15), 3))]
    scheduler_name = generator.choice(list(SCHEDULERS))
    print(loader_name, worker_options, options, checkpoint, interruptions, scheduler_name)
    check_interrupted_run(
        interruptions,
        make_loader=partial(LOADERS[loader_name], **worker_options),
        make_model=partial(StatefulModel, scheduler_name),
        checkpoint=checkpoint,
        **options,
    )


def test_uninterrupted_run_with_default_callbacks_equals_run_without():
    for index, make_loader in enumerate(
        [LOADERS["cycled_stream"], partial(LOADERS["custom"], **WORKERS["persistent"])]
    ):
        seed_generators(0)
        model, trainer = StatefulModel("plateau"), make_trainer(max_epochs=3, enable_checkpointing=False)
        trainer.fit(model, make_loader(), make_map_loader(4))
        guarded = run_training(f"run{index}", (), make_loader, partial(StatefulModel, "plateau"))
        assert_equal_tensors(guarded.lightning_module.state_dict(), model.state_dict())
        assert guarded.lightning_module.events == model.events


@pytest.mark.parametrize("batch_count", [3, 7])
@pytest.mark.parametrize("kind", ["max_steps", "should_stop"])
def test_resume_after_stop_undoes_premature_epoch_end(kind, batch_count):
    class DecayingModel(StatefulModel):
        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            self.net[0].weight.data.mul_(0.5)

    check_interrupted_run(
        [(kind, batch_count)], make_model=partial(DecayingModel, "plateau"), val_check_interval=2
    )


def test_resume_after_stop_too_large_to_undo_is_reported(monkeypatch):
    class DecayingModel(StatefulModel):
        def on_train_epoch_end(self):
            self.net[0].weight.data.mul_(0.5)

    monkeypatch.setattr(stop_state, "MAX_COPIED_BYTES", 0)
    run_training("run", make_model=DecayingModel, max_steps=3)
    with pytest.raises(ResumeError, match=r"net\.0\.weight"):
        run_training("run", make_model=DecayingModel)


def test_resume_after_exception_in_validation_repeats_validation():
    class FailingValidation(L.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if (trainer.global_step, batch_idx) == (10, 0):
                raise SimulatedCrash

    settings = {"checkpoint": {"save_on_exception": True}, "val_check_interval": 3}
    run_training("run", make_callbacks=lambda: [FailingValidation()], **settings)
    assert_equal_runs(run_training("run", **settings), run_training("uninterrupted", **settings))


def test_resume_after_exception_in_training_step_is_reported():
    class FailingBackward(L.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 3:
                raise SimulatedCrash

    recorder, settings = SampleRecorder(), {"checkpoint": {"save_on_exception": True}, "max_epochs": 1}
    run_training("run", make_callbacks=lambda: [FailingBackward(), recorder], **settings)
    with pytest.raises(ResumeError, match=r"inexact\.save_point"):
        run_training("run", **settings)
    run_training("run", resume={"accept": "inexact"}, make_callbacks=lambda: [recorder], **settings)
    assert sorted(recorder.samples) == list(range(SAMPLE_COUNT))
    assert get_inexact_reasons("run").keys() == {"save_point"}


def test_resume_manual_optimization_restores_accumulated_gradients():
    class ManualModel(StatefulModel):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
            return loss.detach()

    check_interrupted_run([("sigterm", 4), ("sigterm", 7), ("sigterm", 10)], make_model=ManualModel)


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_resume_true_precision_loses_no_bits(precision):
    check_interrupted_run([("sigterm", 4)], precision=precision, max_epochs=1)


def test_resume_mid_epoch_keeps_effects_of_epoch_start_hooks():
    class StagedModel(StatefulModel):
        def on_train_epoch_start(self):
            self.net[1].train(self.current_epoch == 0)
            self.net[0].requires_grad_(self.current_epoch == 0)

    check_interrupted_run(
        [("sigterm", 10)],
        make_model=StagedModel,
        make_callbacks=lambda: [GradientAccumulationScheduler({1: 2})],
    )


def test_resume_reloaded_loader_is_requested_in_saved_epoch_and_state():
    class CurriculumModel(StatefulModel):
        def train_dataloader(self):
            indices = torch.randperm(SAMPLE_COUNT)[: 8 + self.current_epoch].tolist()
            return DataLoader(Subset(AugmentedDataset(), indices), batch_size=2, shuffle=True)

    check_interrupted_run(
        [("sigterm", 6), ("sigterm", 10), ("crash", 13)],
        make_model=CurriculumModel,
        make_loader=lambda: None,
        reload_dataloaders_every_n_epochs=2,
        max_epochs=4,
    )


def test_resume_progress_bars_and_logger_continue():
    for index, bar_class in enumerate((TQDMProgressBar, RichProgressBar)):
        options = {"enable_progress_bar": True, "logger": CSVLogger("logs"), "log_every_n_steps": 1}
        for interruption in (("sigterm", 3), ("sigterm", 7), ()):
            trainer = run_training(
                f"run{index}", interruption, make_callbacks=lambda c=bar_class: [c()], **options
            )
        assert trainer.global_step == 21


def test_resume_changed_attribute_keeps_new_value():
    def make_model():
        model = StatefulModel()
        model.temperature = 2.0
        return model

    run_training("run", ("sigterm", 3), max_epochs=1)
    trainer = run_training("run", make_model=make_model, resume={"strict": False}, max_epochs=1)
    assert trainer.lightning_module.temperature == 2.0


def test_rerun_of_finished_run_trains_nothing_and_says_why(capsys):
    def run_job(directory, patience=9, **options):
        stopping = EarlyStopping("train_loss", patience=patience, min_delta=99)
        return run_training(directory, make_callbacks=lambda: [stopping], **options).global_step

    for directory, options, reason, step in (
        ("epochs", {"max_epochs": 1}, "max_epochs=1", 7),
        ("steps", {"max_steps": 3}, "max_steps=3", 3),
        ("stopped", {"patience": 1}, "EarlyStopping", 14),
    ):
        assert run_job(directory, **options) == run_job(directory, **options) == step
        assert reason in capsys.readouterr().out.partition("Nothing to train")[2]
    assert run_job("stopped", resume={"strict": False}) == 21
