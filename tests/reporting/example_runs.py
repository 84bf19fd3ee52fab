"""Example models and runs for the reporting and command tests."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_cfg as lc
from tests.checkpoint.support import flip_tensor_bit
from tests.support import Regressor, make_loader, make_trainer

PASSWORD = "hunter2-correct-horse"
MARKUP = (
    "[bold red]x[/] :smile: \x1b[2J\x9b31m\u202e </style><script>document.title='ran'</script><img src=x>"
)

BASE_CONFIG = """\
name: base
depth: 48
model:
  width: 6
  lr: 1e-2  # Found by a sweep.
language: sv
checkpoint:
  dir: runs/${name}
  monitor: val_loss
"""


class TiedModel(Regressor):
    def __init__(self, depth, width, lr):
        blocks = (nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8)) for _ in range(depth))
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), lr)
        self.blocks = nn.ModuleList(blocks)
        self.echo = nn.Linear(8, 1, bias=False)
        self.echo.weight = self.head.weight

    def forward(self, x):
        x = self.backbone(x)
        for block in self.blocks:
            x = x + 0.01 * block(x)
        return self.head(x)


class HyperparameterModel(Regressor):
    def __init__(self, hidden=8, api_key=None, note=None):
        super().__init__(nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 8)))
        self.save_hyperparameters()


class Data(L.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return make_loader(batch_size=self.hparams.batch_size)

    val_dataloader = train_dataloader


def train_example_runs():
    """Train `runs/base`, `runs/wide` and two ModelCheckpoint runs under `stock/`."""
    Path("base.yaml").write_text(BASE_CONFIG)
    Path("wide.yaml").write_text(
        f"extends: base.yaml\nname: wide\nmodel: {{width: 7, lr: 0.02}}\nstore: {{password: {PASSWORD}}}\n"
    )
    for name, extra in (("base", []), ("wide", [lc.Freeze("backbone")])):
        torch.manual_seed(0)
        cfg = lc.load_yaml(f"{name}.yaml")
        trainer = make_trainer(lc.Snapshot(f"{name}.yaml"), lc.PoolCheckpoint(cfg), *extra)
        trainer.fit(TiedModel(cfg["depth"], **cfg["model"]), Data())
    for version, (hidden, batch_size) in enumerate([(8, 4), (5, 8)]):
        checkpoint_callback = ModelCheckpoint(
            f"stock/version_{version}/checkpoints", monitor="val_loss", mode="max"
        )
        make_trainer(checkpoint_callback).fit(HyperparameterModel(hidden, PASSWORD, MARKUP), Data(batch_size))


def save_run(path, model=None, config=None):
    """Save a checkpoint with a snapshot, without training."""
    model = model or Regressor()
    trainer = make_trainer(lc.Snapshot(config), max_epochs=0, enable_checkpointing=False)
    trainer.fit(model, Data())
    trainer.save_checkpoint(path)
    return path


def save_config(path, config, **sections):
    """Save a checkpoint whose record holds `config` and `sections` verbatim."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {}, "lightning_cfg": {"format": 1, "config": config, **sections}}, path)
    return path


def corrupt_weight(path, key):
    flip_tensor_bit(path, torch.load(path)["state_dict"][key])
