"""Background saves: training continues, and a program sees the same files as with synchronous saves."""

import errno
import pickle
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_cfg as lc
from lightning_cfg.checkpoint import staging
from lightning_cfg.checkpoint.staging import PickledCheckpoint
from lightning_cfg.errors import ConfigError
from lightning_cfg.integration.save_pipeline import get_save_pipeline
from tests.saving.support import (
    HookCallback,
    ScriptedRegressor,
    list_names,
    make_callback,
    read_checkpoint,
    run_fit,
)
from tests.support import assert_equal_tensors


class WriteGate:
    """Blocks each background write until `release` is set, and can make it fail."""

    def __init__(self):
        self.release, self.error, self.write_count = threading.Event(), None, 0

    def release_soon(self):
        threading.Timer(0.05, self.release.set).start()


@pytest.fixture
def gate(monkeypatch):
    gate, write_to = WriteGate(), PickledCheckpoint.write_to

    def write_when_released(staged, stream):
        assert gate.release.wait(30)
        gate.write_count += 1
        if gate.error:
            raise gate.error
        write_to(staged, stream)

    monkeypatch.setattr(PickledCheckpoint, "write_to", write_when_released)
    yield gate
    gate.release.set()


def at_step(step, action):
    return HookCallback("on_train_batch_end", lambda trainer: trainer.global_step == step and action(trainer))


def test_background_save_while_training_continues_stores_staged_state(gate):
    class Recording(ScriptedRegressor):
        history = None

        def on_save_checkpoint(self, checkpoint):
            checkpoint["history"] = self.history

        def on_train_batch_start(self, *_):
            self.history.append(self.global_step)

    model, expected = Recording(), {}
    model.history = []

    def check_unwritten(_):
        assert not Path("ck/last.ckpt").exists()
        gate.release.set()

    def copy_weight(_):
        expected["weight"] = model.head.weight.detach().clone()

    run_fit(
        make_callback(save_top_k=-1),
        at_step(4, copy_weight),
        at_step(7, check_unwritten),
        model=model,
        epochs=2,
    )
    checkpoint = read_checkpoint("ck/epoch=0-step=4.ckpt")
    assert_equal_tensors(checkpoint["state_dict"]["head.weight"], expected["weight"])
    assert checkpoint["history"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "read_step",
    [
        lambda trainer: torch.load(trainer.checkpoint_callback.best_model_path)["global_step"],
        lambda trainer: torch.load(trainer.checkpoint_callback.last_model_path)["global_step"],
        lambda trainer: torch.load(*trainer.checkpoint_callback.best_k_models)["global_step"],
        lambda _: lc.read_snapshot("ck").global_step,
        lambda _: lc.read_snapshot("ck/last.ckpt").global_step,
        lambda trainer: trainer.save_checkpoint("own.ckpt") or torch.load("ck/last.ckpt")["global_step"],
    ],
)
def test_reader_during_pending_write_waits(gate, read_step):
    steps = []
    run_fit(
        make_callback(),
        at_step(5, lambda trainer: steps.append(gate.release_soon() or read_step(trainer))),
        epochs=2,
    )
    assert steps == [4]


@pytest.mark.parametrize("exception", [ZeroDivisionError, SystemExit])
def test_exception_during_pending_write_waits_with_lock_held(gate, exception):
    observed = []

    def raise_exception(_):
        gate.release_soon()
        raise exception

    observer = HookCallback(
        "on_exception",
        lambda _: observed.extend(Path("ck", name).exists() for name in ("last.ckpt", ".lock")),
    )
    with pytest.raises(exception):
        run_fit(make_callback(), observer, at_step(5, raise_exception), epochs=2)
    assert observed == [True, True]
    assert list_names("ck") == ["epoch=0-step=4.ckpt", "last.ckpt"]


def test_failed_write_raises_at_next_batch_and_restores_ranking(gate):
    def fail_next_write(trainer):
        assert trainer.checkpoint_callback.best_model_path
        gate.error = OSError(errno.ENOSPC, "No space left on device")

    gate.release.set()
    steps = []
    wait = HookCallback("on_train_epoch_start", lambda trainer: trainer.checkpoint_callback.last_model_path)
    record = HookCallback("on_train_batch_end", lambda trainer: steps.append(trainer.global_step))
    with pytest.raises(OSError, match="No space"):
        run_fit(callback := make_callback(), at_step(5, fail_next_write), wait, record, epochs=4)
    assert steps[-1] == 8
    assert callback.best_model_path.endswith("epoch=0-step=4.ckpt")
    assert list_names("ck") == ["epoch=0-step=4.ckpt", "last.ckpt"]


def test_failed_write_during_other_exception_is_added_as_note(gate):
    def fail_both(_):
        gate.error = OSError("No space left on device")
        gate.release.set()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as raised:
        run_fit(make_callback(), at_step(5, fail_both), epochs=2)
    assert "No space" in raised.value.__notes__[0]


def test_logger_is_notified_after_files_exist():
    observed = []

    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            paths = callback.best_model_path, callback.last_model_path
            observed.append([torch.load(path)["global_step"] for path in paths])

    run_fit(make_callback(), logger=Uploading("logs"), log_every_n_steps=1, epochs=3)
    assert observed == [[4, 4], [8, 8], [8, 12]]


def test_background_save_equals_synchronous_save():
    def run(directory, async_save):
        torch.manual_seed(0)
        run_fit(make_callback(directory, async_save=async_save), epochs=3)
        checkpoint = read_checkpoint(f"{directory}/last.ckpt")
        return list_names(directory), [checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]]

    (expected_names, expected), (names, tensors) = run("sync", False), run("background", True)
    assert names == expected_names
    assert_equal_tensors(tensors, expected)
    assert Path("background/last.ckpt").stat().st_nlink == 1


@pytest.mark.parametrize(("async_save", "expected_count"), [("auto", 0), (True, 1), (False, 0)])
def test_async_save_without_memory_only_auto_falls_back(
    gate, monkeypatch, capsys, async_save, expected_count
):
    monkeypatch.setattr(staging, "get_available_memory", lambda: 100)
    gate.release.set()
    run_fit(make_callback(async_save=async_save))
    assert gate.write_count == expected_count
    assert ("saves are synchronous" in capsys.readouterr().out) == (async_save == "auto")
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 4


def test_async_save_strategy_with_own_save_runs_it_or_raises():
    paths = []

    class Recording(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            paths.append(Path(filepath).exists())

    run_fit(make_callback(), strategy=Recording())
    assert paths == [True]
    with pytest.raises(ConfigError, match=r"async_save.*Recording"):
        run_fit(make_callback("other", async_save=True), strategy=Recording())


def test_async_checkpoint_io_parameter_view_stays_view():
    model = ScriptedRegressor()
    model.register_buffer("row", model.head.weight.detach()[0])
    run_fit(make_callback(), model=model, plugins=AsyncCheckpointIO())
    state = read_checkpoint("ck/last.ckpt")["state_dict"]
    assert state["row"].data_ptr() == state["head.weight"].data_ptr()


def test_subclass_extending_save_checkpoint_sees_file():
    observed = []

    class Extended(lc.PoolCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            observed.append(Path(filepath).exists())

    run_fit(Extended(dirpath="ck"), epochs=2)
    assert observed == [True, True]


def test_finished_fit_leaves_no_thread_and_pickles():
    threads = set(threading.enumerate())
    trainer = run_fit(make_callback())
    assert set(threading.enumerate()) <= threads
    assert pickle.loads(pickle.dumps(trainer)).checkpoint_callback.best_model_path.endswith("step=4.ckpt")


def test_disabled_pipeline_saves_nothing():
    disable = HookCallback(
        "on_train_start", lambda trainer: setattr(get_save_pipeline(trainer), "is_enabled", False)
    )
    trainer = run_fit(callback := make_callback(), disable)
    trainer.save_checkpoint("ck/own.ckpt")
    assert (list_names("ck"), callback.best_model_path) == ([], "")


@pytest.mark.parametrize("save_last", [True, False])
def test_save_last_checkpoint_returns_durable_path(save_last):
    steps = []

    def save_last_now(trainer):
        steps.append(torch.load(get_save_pipeline(trainer).save_last_checkpoint())["global_step"])

    run_fit(make_callback(save_last=save_last), at_step(3, save_last_now))
    assert steps == [3]
