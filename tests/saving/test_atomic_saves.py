import errno
import os
import resource
import threading
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_cfg.checkpoint.writer import write_checkpoint
from lightning_cfg.errors import FolderError
from lightning_cfg.utils.filesystem import open_atomic
from tests.saving.support import (
    HookCallback,
    ScriptedRegressor,
    deny_writes,
    hash_files,
    list_names,
    make_callback,
    read_checkpoint,
    run_fit,
)
from tests.support import make_loader, make_trainer


@contextmanager
def limit_file_size():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fail_fsync():
    return mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))


class LargeRegressor(ScriptedRegressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("padding", torch.zeros(500_000))


@pytest.mark.parametrize(
    ("fault", "code"),
    [(limit_file_size, errno.EFBIG), (fail_fsync, errno.ENOSPC), (deny_writes, errno.EACCES)],
)
def test_save_disk_failure_raises_without_losing_files(fault, code):
    before, faults = {}, ExitStack()

    def inject_fault(trainer):
        if trainer.current_epoch == 1:
            before.update(item for item in hash_files("ck").items() if not item[0].endswith(".writer"))
            faults.enter_context(fault())

    callback = make_callback()
    hooks = (
        HookCallback("on_train_epoch_start", inject_fault),
        HookCallback("on_exception", lambda _: faults.close()),
    )
    with faults, pytest.raises(OSError) as raised:
        run_fit(callback, *hooks, epochs=3, model=LargeRegressor())
    assert raised.value.errno == code
    assert hash_files("ck") == before
    assert callback.best_model_path.endswith("epoch=0-step=4.ckpt")
    assert run_fit(make_callback(), epochs=3, model=LargeRegressor(), ckpt_path="last").global_step == 12


def test_write_checkpoint_syncs_before_rename(monkeypatch):
    order, sync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: (order.append("sync"), sync(descriptor)))
    monkeypatch.setattr(
        os, "replace", lambda *paths: (order.append(Path(paths[0]).parent.name), replace(*paths))
    )
    write_checkpoint({}, "ck/a.ckpt")
    assert order == ["sync", "ck", "sync"]


def test_write_checkpoint_large_tensor_allocates_no_copy():
    weights = {"weight": torch.rand(10_000_000)}
    write_checkpoint({}, "warm.ckpt")
    tracemalloc.start()
    write_checkpoint(weights, "large.ckpt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * os.path.getsize("large.ckpt")
    assert read_checkpoint("large.ckpt")["weight"].equal(weights["weight"])


def test_write_checkpoint_unpicklable_value_keeps_previous_file():
    write_checkpoint({"step": 1}, "ck/a.ckpt")
    with pytest.raises(TypeError, match="pickle"):
        write_checkpoint({"step": (step for step in [])}, "ck/a.ckpt")
    assert list_names("ck") == ["a.ckpt"]
    assert read_checkpoint("ck/a.ckpt") == {"step": 1}


def test_open_atomic_symlink_keeps_link_and_permissions():
    Path("real").write_text("old")
    os.chmod("real", 0o600)
    os.symlink("real", "link")
    with open_atomic("link") as stream:
        stream.write(b"new")
    assert Path("link").is_symlink()
    assert (Path("real").read_text(), os.stat("real").st_mode & 0o777) == ("new", 0o600)


class InPlaceIO(CheckpointIO):
    """Rewrites files where they are, in a format of its own if given a header."""

    def __init__(self, header=b""):
        self.header, self.saved, self.removed = header, [], []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.saved.append(Path(path).name)
        torch.save(checkpoint, path)
        Path(path).write_bytes(self.header + Path(path).read_bytes())

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        Path("plain").write_bytes(Path(path).read_bytes().removeprefix(self.header))
        return read_checkpoint("plain")

    def remove_checkpoint(self, path):
        self.removed.append(Path(path).name)
        os.remove(path)


def test_custom_checkpoint_io_writes_every_file():
    own = InPlaceIO(b"mine" * 10)
    run_fit(make_callback(filename="{epoch}"), plugins=own)
    with pytest.raises(FolderError):
        run_fit(make_callback(), plugins=own)
    run_fit(make_callback(filename="{epoch}"), plugins=own, epochs=3, ckpt_path="last")
    assert own.saved == ["epoch=0.ckpt", "last.ckpt", "epoch=1.ckpt", "last.ckpt", "last.ckpt"]
    assert own.removed == ["epoch=0.ckpt"]


def test_custom_checkpoint_io_linked_last_keeps_best():
    run_fit(make_callback(filename="best", save_last="link"), epochs=2)
    best = hash_files("ck")["best.ckpt"]
    run_fit(make_callback(filename="best"), plugins=InPlaceIO(), epochs=3, ckpt_path="last")
    assert hash_files("ck")["best.ckpt"] == hash_files("ck")["last.ckpt.resumed"] == best


class SlowIO(TorchCheckpointIO):
    """Delays each write, and fails in the epochs `failing_epochs`."""

    def __init__(self, failing_epochs=()):
        self.failing_epochs = failing_epochs

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        time.sleep(0.05)
        assert threading.current_thread() is not threading.main_thread()
        assert Path(path).with_name(".lock").exists()
        if checkpoint["epoch"] in self.failing_epochs:
            raise OSError("No space left")
        super().save_checkpoint(checkpoint, path)


def test_async_checkpoint_io_failed_write_keeps_previous_best():
    disk = SlowIO(failing_epochs=[1, 2])
    trainer = make_trainer(make_callback(), plugins=AsyncCheckpointIO(disk), max_epochs=3)
    with pytest.raises(OSError, match="No space"):
        trainer.fit(ScriptedRegressor(), make_loader(), make_loader(4))
    assert list_names("ck") == ["epoch=0-step=4.ckpt", "last.ckpt"]


def test_async_checkpoint_io_slow_write_evicts_in_order():
    disk = SlowIO()
    trainer = make_trainer(make_callback(), plugins=AsyncCheckpointIO(disk), max_epochs=3)
    trainer.fit(ScriptedRegressor(), make_loader(), make_loader(4))
    assert list_names("ck") == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert read_checkpoint("ck/last.ckpt")["epoch"] == 2
