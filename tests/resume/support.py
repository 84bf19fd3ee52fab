"""A model that draws from every global generator, and helpers that fit and resume it."""

import json
import random
import re
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_cfg import ResumeGuard, read_snapshot
from lightning_cfg.errors import ResumeError
from tests.support import make_loader, make_trainer

LAST_CHECKPOINT = "run/last.ckpt"
ADAMW = partial(torch.optim.AdamW, lr=0.01)


class StochasticModel(L.LightningModule):
    def __init__(self, optimizer=ADAMW, scheduler=None, interval="step", dropout=0.3, outputs=1, edit=None):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(8, outputs)
        self.make_optimizer, self.make_scheduler, self.interval = optimizer, scheduler, interval
        if edit:
            edit(self)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        noise = (random.random() + np.random.normal()) / 10
        return (self(batch[0] + noise) - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        torch.rand(1)
        self.log("val_loss", (self(batch[0]) - batch[1]).square().mean(), sync_dist=True)
        self.log("flat", 1.0, sync_dist=True)

    def on_train_start(self):
        torch.rand(1)

    def on_train_epoch_start(self):
        torch.rand(1)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        scheduler = {
            "scheduler": self.make_scheduler(optimizer),
            "interval": self.interval,
            "monitor": "flat",
        }
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class GroupRecorder(L.Callback):
    """Records the settings of the first parameter group at each step."""

    def __init__(self):
        self.groups = {}

    def on_train_batch_start(self, trainer, *_):
        group = trainer.optimizers[0].param_groups[0]
        self.groups[trainer.global_step] = {key: value for key, value in group.items() if key != "params"}

    def get_values(self, key="lr", start=0):
        return [group[key] for step, group in self.groups.items() if step >= start]


def seed_generators(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def run_fit(
    model, *callbacks, epochs=1, resume=None, train=None, val=True, directory="run", guard=None, **options
):
    """Fit with four steps per epoch, and save to ``directory`` unless a callback saves."""
    if not any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
        callbacks += (ModelCheckpoint(directory, save_last=True, enable_version_counter=False),)
    guards = [] if guard is False else [ResumeGuard(**guard or {})]
    trainer = make_trainer(*guards, *callbacks, max_epochs=epochs, **options)
    val = make_loader(4) if val is True else val or None
    trainer.fit(model, train or make_loader(shuffle=True), val, ckpt_path=resume)
    return trainer


def resume_fit(model, *callbacks, accept=None, strict=False, epochs=2, **options):
    guard = {"accept": accept, "strict": strict}
    return run_fit(model, *callbacks, epochs=epochs, resume=LAST_CHECKPOINT, guard=guard, **options)


def get_recorded_changes(path=LAST_CHECKPOINT):
    """Return the changes of the latest resume that had any, by path."""
    history = read_snapshot(path).section("resume")["history"]
    return {change.pop("path"): change for change in history[-1]["changes"]} if history else {}


def get_refusal_message(model, *callbacks, **options):
    with pytest.raises(ResumeError) as raised:
        resume_fit(model, *callbacks, **options)
    return str(raised.value)


def parse_suggested_accept(message):
    return json.loads(re.search(r"accept=(\[.*\])", message)[1])


def read_files(directory="run"):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def get_weights(trainer):
    state = trainer.lightning_module.state_dict()
    return {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).tolist() for k, v in state.items()}
