"""Small real models, loaders and Trainers shared by the tests."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parent.parent


class Regressor(L.LightningModule):
    """Takes its backbone as an argument and saves no hyperparameters."""

    def __init__(self, backbone=None, lr=0.05):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh()) if backbone is None else backbone
        self.head = nn.Linear(8, 1)
        self.lr = lr

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def make_loader(rows=16, batch_size=4, **options):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=batch_size, **options)


def make_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def gather_objects(value):
    """Return every process's value. This is also a barrier."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def run_python(*arguments, check=True, timeout=600, env=None):
    """Run Python in a fresh process that can import `tests`, with a loopback port of its own for DDP."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {
        "PYTHONPATH": search_path,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **(env or {}),
    }
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **settings},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def assert_equal_tensors(actual, expected):
    """Assert that two tensors, or nested containers of tensors, are equal bit for bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
