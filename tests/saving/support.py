"""A model with scripted validation scores, and helpers that inspect checkpoint directories."""

import hashlib
import os
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch

from lightning_cfg import PoolCheckpoint
from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from tests.support import Regressor, make_loader, make_trainer

STEPS_PER_EPOCH = 4


class ScriptedRegressor(Regressor):
    """``val_loss`` is ``scores[epoch]``."""

    def __init__(self, scores=(3.0, 1.0, 2.0, 4.0, 0.5, 5.0)):
        super().__init__()
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.scores[self.current_epoch % len(self.scores)]), sync_dist=True)


class ShardedRegressor(ScriptedRegressor):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for layer in (self.backbone, self.head):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class HookCallback(L.Callback):
    """Calls ``action(trainer)`` in the named hook."""

    def __init__(self, hook, action):
        setattr(self, hook, lambda trainer, *_, **__: action(trainer))


def run_fit(*callbacks, epochs=1, ckpt_path=None, model=None, **options):
    trainer = make_trainer(*callbacks, max_epochs=epochs, **options)
    trainer.fit(model or ScriptedRegressor(), make_loader(), make_loader(4), ckpt_path=ckpt_path)
    return trainer


def make_callback(directory="ck", **options):
    return PoolCheckpoint(dirpath=directory, **{"monitor": "val_loss", **options})


def read_checkpoint(path):
    wait_for_pending_writes()
    return torch.load(path, weights_only=True)


def read_directory_section(path):
    return read_checkpoint(path)["lightning_cfg"]["folder"]


def list_names(directory):
    """Return the sorted entries, except the status file."""
    wait_for_pending_writes()
    return sorted(path.name for path in Path(directory).iterdir() if path.name != ".status.json")


def hash_files(directory):
    """Return the digest of every file below `directory` by name, except lock and status files."""
    wait_for_pending_writes()
    paths = Path(directory).rglob("*")
    files = (path for path in paths if path.is_file() and path.name not in (".lock", ".status.json"))
    return {str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@contextmanager
def deny_writes():
    user = os.geteuid()
    os.chmod("ck", 0o555)
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        yield
    finally:
        os.seteuid(user)
        os.chmod("ck", 0o755)
