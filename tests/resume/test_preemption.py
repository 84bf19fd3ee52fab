import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_cfg import ResumeGuard, read_snapshot
from tests.resume.interruptions import LOADERS, WORKERS, Interrupter, assert_equal_runs, run_training
from tests.support import Regressor, make_loader, make_trainer


def test_sigterm_with_model_checkpoint_saves_last_and_exits_with_143(capsys):
    handler = signal.getsignal(signal.SIGTERM)
    trainer = make_trainer(ResumeGuard(), ModelCheckpoint("run", save_last=True), Interrupter("sigterm", 3))
    with pytest.raises(SIGTERMException) as raised:
        trainer.fit(Regressor(), make_loader(), make_loader(4))
    assert (raised.value.code, read_snapshot("run/last.ckpt").global_step) == (143, 3)
    assert "SIGTERM at step 3" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) is handler


def test_sigterm_during_validation_saves_after_it():
    class ValidationInterrupter(L.Callback):
        def on_validation_batch_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    trainer = run_training("run", make_callbacks=lambda: [ValidationInterrupter()], val_check_interval=3)
    assert (trainer.exit_status, trainer.global_step) == (143, 3)
    assert_equal_runs(
        run_training("run", val_check_interval=3), run_training("expected", val_check_interval=3)
    )


@pytest.mark.slow
def test_sigterm_to_loader_workers_does_not_end_them():
    class WorkerInterrupter(L.Callback):
        def on_train_epoch_start(self, *_):
            self.workers = set(multiprocessing.active_children()) - other_processes

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2:
                assert len(self.workers) == 2
                for worker in self.workers:
                    os.kill(worker.pid, signal.SIGTERM)

    other_processes = set(multiprocessing.active_children())
    make_loader = partial(LOADERS["shuffled"], **WORKERS["persistent"])
    trainer = run_training("run", ("sigterm", 12), make_loader, make_callbacks=lambda: [WorkerInterrupter()])
    assert (trainer.exit_status, read_snapshot("run").global_step) == (143, 12)


def test_requeue_signal_saves_at_batch_boundary_and_requeues(monkeypatch):
    class Requeuer(L.Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 9:
                signal.raise_signal(signal.SIGUSR1)

    expected = run_training("expected")
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    for name, value in {
        "NTASKS": 1,
        "JOB_NAME": "job",
        "JOB_ID": 7,
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    run_training("run", ("crash", 11), make_callbacks=lambda: [Requeuer()])
    assert Path("requeued").read_text() == "requeue 7\n"
    assert read_snapshot("run").global_step == read_snapshot("hpc_ckpt_1.ckpt").global_step == 10
    assert_equal_runs(run_training("run"), expected)
