"""Helpers for the tests of what `Snapshot` records."""

from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_cfg as lc
from tests.support import make_loader, make_trainer

X = torch.ones(2, 4)


def fit_with_snapshot(model, *callbacks, cfg=None, data=None, ckpt_path=None, **options):
    checkpoint = ModelCheckpoint("run", save_last=True, save_weights_only=options.pop("weights_only", False))
    trainer = make_trainer(lc.Snapshot(cfg), checkpoint, *callbacks, **options)
    trainer.fit(model, *((make_loader(), make_loader()) if data is None else (data,)), ckpt_path=ckpt_path)
    return trainer


def read_snapshot_bytes():
    return b"".join(path.read_bytes() for path in Path("run/snapshots").rglob("*.*"))
