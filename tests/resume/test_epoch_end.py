"""A resume at the end of an epoch equals the run that was not interrupted."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim import lr_scheduler as schedulers

from lightning_cfg import Freeze, PoolCheckpoint, default_callbacks
from tests.resume.epoch_ends import SAVE_POINTS, check_epoch_end_resumes, summarize_fit
from tests.resume.support import LAST_CHECKPOINT, StochasticModel, get_weights, run_fit, seed_generators
from tests.support import make_loader, make_trainer

PLATEAU = partial(schedulers.ReduceLROnPlateau, patience=0, factor=0.5)


@pytest.mark.parametrize("saver", [ModelCheckpoint, PoolCheckpoint])
@pytest.mark.parametrize("saves", SAVE_POINTS)
@pytest.mark.parametrize("sanity", [0, 2])
def test_resume_with_validation_is_exact(saver, saves, sanity):
    check_epoch_end_resumes(saver=saver, saves=saves, num_sanity_val_steps=sanity)


@pytest.mark.parametrize("saver", [ModelCheckpoint, PoolCheckpoint])
@pytest.mark.parametrize("saves", ["epoch end", "last batch"])
@pytest.mark.parametrize("limit", [{}, {"epochs": -1, "max_steps": 12}])
def test_resume_without_validation_is_exact(saver, saves, limit):
    check_epoch_end_resumes(saver=saver, saves=saves, val=False, **limit)


@pytest.mark.parametrize("saves", SAVE_POINTS)
@pytest.mark.parametrize(
    "options",
    [
        {"epochs": -1, "max_steps": 12},
        {"reload_dataloaders_every_n_epochs": 1},
        {"reload_dataloaders_every_n_epochs": 2},
        {"model": partial(StochasticModel, scheduler=PLATEAU, interval="epoch")},
        {
            "model": partial(
                StochasticModel, scheduler=partial(schedulers.ExponentialLR, gamma=0.5), interval="epoch"
            )
        },
        {"extra": lambda: [Freeze("backbone", unfreeze=[{"epoch": 2, "lr_scale": 0.5}])]},
        {"extra": lambda: [EarlyStopping("val_loss", patience=9)]},
        {"accumulate_grad_batches": 2, "data": lambda: {"train": make_loader(32, shuffle=True)}},
        {"data": lambda: {"train": make_loader(shuffle=True, generator=torch.Generator().manual_seed(3))}},
    ],
    ids=["steps", "reload", "reload2", "plateau", "decay", "freeze", "stopping", "accumulate", "generator"],
)
def test_resume_training_option_is_exact(saves, options):
    check_epoch_end_resumes(saves=saves, **options)


def test_resume_validation_every_other_epoch_is_exact():
    check_epoch_end_resumes(check_val_every_n_epoch=2, epochs=4)


@pytest.mark.parametrize("saves", ["epoch end", "validation end"])
@pytest.mark.parametrize("persistent", [False, True])
def test_resume_loader_workers_is_exact(saves, persistent):
    workers = {"num_workers": 1, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    check_epoch_end_resumes(
        saves=saves,
        data=lambda: {"train": make_loader(shuffle=True, **workers), "val": make_loader(4, **workers)},
    )


def test_resume_finished_run_with_more_epochs_is_exact():
    def run_attempt(directory, epochs, seed):
        seed_generators(seed)
        trainer = make_trainer(*default_callbacks({"checkpoint": {"dir": directory}}), max_epochs=epochs)
        trainer.fit(
            StochasticModel(), make_loader(shuffle=True), make_loader(4), ckpt_path="last" if seed else None
        )
        return get_weights(trainer)

    run_attempt("run", 1, 0)
    assert run_attempt("run", 3, 1) == run_attempt("uninterrupted", 3, 0)


def test_resume_manual_save_after_validate_is_exact():
    seed_generators(0)
    uninterrupted = get_weights(run_fit(StochasticModel(), epochs=2, directory="uninterrupted"))
    seed_generators(0)
    trainer = run_fit(StochasticModel())
    trainer.validate(trainer.lightning_module, make_loader(4), verbose=False)
    trainer.save_checkpoint("manual.ckpt")
    assert get_weights(run_fit(StochasticModel(), epochs=2, resume="manual.ckpt")) == uninterrupted


def test_resume_no_checkpoint_equals_unguarded_fit():
    runs = []
    for guard in (False, None):
        seed_generators(0)
        runs.append(summarize_fit(run_fit(StochasticModel(), epochs=2, guard=guard)))
    assert runs[0] == runs[1]


def test_resume_mid_epoch_ignores_new_seed():
    saving = ModelCheckpoint("run", filename="{step}", every_n_train_steps=2, save_top_k=-1)
    run_fit(StochasticModel(), saving)
    runs = []
    for seed in (1, 2):
        seed_generators(seed)
        runs.append(run_fit(StochasticModel(), epochs=2, resume="run/step=2.ckpt", directory=f"from{seed}"))
    assert get_weights(runs[0]) == get_weights(runs[1])
    assert runs[0].global_step == 8


def test_resume_last_batch_restores_step_outputs_of_callback():
    class Collector(L.Callback):
        def on_train_start(self, *_):
            self.losses = []

        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.losses.append(outputs["loss"])

        def on_train_epoch_end(self, *_):
            torch.stack(self.losses)

    run_fit(StochasticModel(), Collector(), ModelCheckpoint("run", every_n_train_steps=4, save_last=True))
    assert run_fit(StochasticModel(), Collector(), epochs=2, resume=LAST_CHECKPOINT).global_step == 8


@pytest.mark.gpu
def test_resume_cuda_device_is_exact():
    check_epoch_end_resumes(accelerator="cuda", devices=1)
