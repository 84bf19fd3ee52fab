import json
import os
import signal
import time
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

import lightning_cfg as lc
from lightning_cfg.checkpoint.directory import status as status_file
from lightning_cfg.checkpoint.directory.status import STATUS_FILE_NAME, read_status
from lightning_cfg.errors import FolderError
from lightning_cfg.reporting.run_listing import list_runs
from tests.support import Regressor, make_loader, make_trainer, run_python

STATUS_PATH = Path("run", STATUS_FILE_NAME)


def train(*callbacks, config=None, if_exists="error", ckpt_path=None, **options):
    checkpoint = lc.PoolCheckpoint(config, dirpath="run", if_exists=if_exists)
    trainer = make_trainer(checkpoint, *callbacks, **options)
    trainer.fit(Regressor(), make_loader(), make_loader(), ckpt_path=ckpt_path)


def call_after_step(step, function):
    return LambdaCallback(
        on_train_batch_end=lambda trainer, *_: trainer.global_step == step and function(trainer)
    )


def raise_after_step(step, exception):
    def raise_exception(_):
        raise exception

    return call_after_step(step, raise_exception)


def request_stop(trainer):
    trainer.should_stop = True


def get_statuses():
    return {run.name: run.status for run in list_runs(".").runs}


@pytest.mark.parametrize(
    ("make_callback", "options", "expected"),
    [
        (L.Callback, {}, "finished"),
        (L.Callback, {"max_steps": 2}, "finished"),
        (lambda: call_after_step(4, request_stop), {}, "finished"),
        (lambda: call_after_step(2, request_stop), {}, "stopped early"),
        (lambda: EarlyStopping("val_loss", stopping_threshold=1e9), {"max_epochs": 3}, "stopped early"),
    ],
)
def test_status_completed_fit_records_outcome(make_callback, options, expected):
    train(make_callback(), **options)
    assert get_statuses() == {"run": expected}


def test_status_failure_before_first_save_lists_run_with_redacted_config():
    with pytest.raises(ZeroDivisionError, match="in a callback"):
        train(
            raise_after_step(2, ZeroDivisionError("in a callback")),
            config={"lr": 0.5, "password": "hunter2-x"},
        )
    (run,) = list_runs(".").runs
    assert (run.status, run.checkpoint, run.step, run.settings["lr",]) == ("failed", None, 2, 0.5)
    assert "hunter2" not in STATUS_PATH.read_text()
    train()  # A status file alone does not make the directory another run's.
    assert get_statuses() == {"run": "finished"}


def test_status_keyboard_interrupt_is_interrupted():
    handler = signal.getsignal(signal.SIGINT)  # Lightning ignores SIGINT after a KeyboardInterrupt.
    with pytest.raises(SystemExit):
        train(raise_after_step(2, KeyboardInterrupt()))
    signal.signal(signal.SIGINT, handler)
    assert get_statuses() == {"run": "interrupted"}


def test_status_during_fit_is_running_with_heartbeat(monkeypatch):
    monkeypatch.setattr(status_file, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    statuses = []

    def wait_for_heartbeat(_):
        while read_status("run").step != 2:
            time.sleep(0.01)
        statuses.append(get_statuses())

    train(call_after_step(2, wait_for_heartbeat))
    assert statuses == [{"run": "running"}]


@pytest.mark.slow
def test_status_killed_process_is_interrupted():
    script = (
        "import os\nfrom tests.saving.test_run_status import call_after_step, train\n"
        "train(call_after_step(2, lambda _: os.kill(os.getpid(), 9)))"
    )
    assert run_python("-c", script, check=False).returncode == -signal.SIGKILL
    assert get_statuses() == {"run": "interrupted"}


@pytest.mark.parametrize(("age_seconds", "expected"), [(10, "running"), (1000, "interrupted")])
def test_status_other_machine_follows_heartbeat_age(age_seconds, expected):
    train()
    fields = {
        "status": "running",
        "machine": "other",
        "pid": 2**22 + os.getpid(),
        "updated": time.time() - age_seconds,
    }
    STATUS_PATH.write_text(json.dumps(json.loads(STATUS_PATH.read_text()) | fields))
    assert get_statuses() == {"run": expected}


def test_status_rejected_fit_leaves_previous_status():
    train()
    content = STATUS_PATH.read_bytes()
    with pytest.raises(FolderError, match="another run"):
        train()
    assert STATUS_PATH.read_bytes() == content


def test_status_archived_run_keeps_its_status():
    train(call_after_step(6, request_stop), max_epochs=3)
    train(if_exists="archive")
    assert list(get_statuses().values()) == ["finished", "stopped early"]


def test_status_resumed_run_replaces_failure():
    with pytest.raises(ZeroDivisionError, match="in a callback"):
        train(raise_after_step(6, ZeroDivisionError("in a callback")), max_epochs=2)
    assert get_statuses() == {"run": "failed"}
    train(max_epochs=2, ckpt_path="last")
    assert get_statuses() == {"run": "finished"}


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"status": "running"}', b'{"status": 1}'])
def test_status_malformed_file_is_reported_and_run_is_listed(content):
    train()
    STATUS_PATH.write_bytes(content)
    (run,), (error,) = list_runs(".")
    assert (run.step, run.status) == (4, None) and f"{STATUS_FILE_NAME} is not a valid status file" in error
