"""The program that each `torchrun` node of test_nodes.py runs. Each argument names a scenario."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch import nn

import lightning_cfg as lc
from lightning_cfg.checkpoint.pending_writes import wait_for_pending_writes
from lightning_cfg.errors import CheckpointError
from tests.support import Regressor, make_loader, make_trainer

NODE_RANK = int(os.environ["GROUP_RANK"])
INTERRUPTED_STEP = 7


class InterruptNode(L.Callback):
    """Calls `interrupt` on the second node, in the middle of the second epoch."""

    def __init__(self, interrupt):
        self.interrupt = interrupt

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == INTERRUPTED_STEP and NODE_RANK == 1:
            self.interrupt()


def terminate_agent():
    os.kill(os.getppid(), signal.SIGTERM)  # The node's torchrun forwards it, as under a scheduler.
    time.sleep(3)


def kill_worker():
    wait_for_pending_writes()
    os.kill(os.getpid(), signal.SIGKILL)


def fit_run(name, directory, *callbacks):
    """Start or resume the run in `directory`, and save this node's outcome under `name`."""
    L.seed_everything(0, verbose=False)
    model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2)))
    model.register_buffer("table", torch.arange(2048.0))
    settings = {"dir": directory, "async_save": True, "incremental": True, "every_n_train_steps": 3}
    callbacks = [*lc.default_callbacks({"checkpoint": settings}), *callbacks]
    trainer = make_trainer(*callbacks, max_epochs=3, strategy="ddp", devices=1, num_nodes=2)
    try:
        trainer.fit(model, make_loader(40, shuffle=True), ckpt_path="last")
        outcome = {"weights": model.state_dict(), "is_resumed": trainer.ckpt_path is not None}
    except CheckpointError as error:
        outcome = {"error": str(error)}
    torch.save(outcome, f"{name}.{NODE_RANK}.pt")


def fit_local_copy(name, source_by_node):
    """Give each node its own directory, with a copy of the run in its source, if it has one."""
    directory = Path(f"node_{NODE_RANK}", name)
    if source := source_by_node[NODE_RANK]:
        shutil.copytree(source, directory)
    fit_run(name, str(directory))


SCENARIOS = {
    "reference": lambda: fit_run("reference", "reference"),
    "terminate": lambda: fit_run("terminate", "terminated", InterruptNode(terminate_agent)),
    "kill": lambda: fit_run("kill", "killed", InterruptNode(kill_worker)),
    "local_fresh": lambda: fit_local_copy("local_fresh", [None, None]),
    "local_copies": lambda: fit_local_copy("local_copies", ["terminated", "terminated"]),
    "local_missing": lambda: fit_local_copy("local_missing", ["terminated", None]),
    "local_stale": lambda: fit_local_copy("local_stale", ["terminated", "killed"]),
    "after_terminate": lambda: fit_run("after_terminate", "terminated"),
    "after_kill": lambda: fit_run("after_kill", "killed"),
}

if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        SCENARIOS[scenario]()
