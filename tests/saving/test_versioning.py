"""`if_exists: version`, and the status that each run leaves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lightning_cfg import PoolCheckpoint, Snapshot
from lightning_cfg.checkpoint.directory.status import RunStatus, read_status
from lightning_cfg.checkpoint.directory.versions import allocate_version
from lightning_cfg.errors import CheckpointError, FolderError
from tests.saving.support import HookCallback, ScriptedRegressor, list_names, make_callback, run_fit
from tests.support import make_loader, make_trainer

pytest_plugins = ["tests.s3"]


def make_versioned(**config):
    return PoolCheckpoint(
        {"checkpoint": {"dir": "ck", "monitor": "val_loss", "if_exists": "version"}, **config}
    )


def get_version(trainer):
    return Path(trainer.checkpoint_callback.dirpath).name


def test_version_each_fresh_fit_gets_own_directory():
    callback = make_versioned()
    assert [get_version(run_fit(Snapshot(), callback)) for _ in range(2)] == ["version_0", "version_1"]
    assert {"last.ckpt", "snapshots"} <= set(list_names("ck/version_1"))
    run_fit(make_versioned(), fast_dev_run=True)
    assert list_names("ck") == ["version_0", "version_1"]


def test_version_last_continues_same_config():
    for lr in (0.1, 0.2):
        run_fit(make_versioned(lr=lr, trainer={"max_epochs": 1}), ckpt_path="last")
    trainer = run_fit(make_versioned(trainer={"max_epochs": 2}, lr=0.1), epochs=2, ckpt_path="last")
    assert trainer.ckpt_path.endswith("version_0/last.ckpt")
    assert list_names("ck") == ["version_0", "version_1"]
    assert make_versioned(lr=0.2).best_model_path.endswith("version_1/epoch=0-step=4.ckpt")
    with pytest.raises(CheckpointError, match="no best checkpoint"):
        make_trainer(make_versioned(lr=0.3)).validate(ScriptedRegressor(), make_loader(), ckpt_path="best")


def test_version_last_distinguishes_hyperparameters():
    class Parametrized(ScriptedRegressor):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()

    trainers = [run_fit(make_versioned(), model=Parametrized(width), ckpt_path="last") for width in (1, 2, 1)]
    assert list(map(get_version, trainers)) == ["version_0", "version_1", "version_0"]


def test_version_explicit_path_or_same_trainer_continues():
    trainer = run_fit(make_versioned())
    trainer.save_checkpoint("elsewhere.ckpt")
    run_fit(make_versioned())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module, make_loader(), make_loader(4))
    assert get_version(trainer) == "version_0"
    for path in ("ck/version_0/last.ckpt", "elsewhere.ckpt"):
        assert get_version(run_fit(make_versioned(), epochs=3, ckpt_path=path)) == "version_0"


@pytest.mark.parametrize("store", ["local", pytest.param("s3", marks=pytest.mark.slow)])
def test_allocate_version_concurrent_jobs_get_distinct_directories(request, store):
    root = str(Path("ck").resolve()) if store == "local" else request.getfixturevalue("bucket") + "/ck"
    barrier = threading.Barrier(4)

    def allocate(_):
        barrier.wait()
        return allocate_version(root, {})

    with ThreadPoolExecutor(4) as executor:
        assert sorted(executor.map(allocate, range(4))) == [f"{root}/version_{number}" for number in range(4)]


def test_status_follows_outcome_of_fit():
    with pytest.raises(ZeroDivisionError):
        run_fit(make_callback(), HookCallback("on_train_start", lambda _: 1 / 0))
    assert read_status("ck").status == RunStatus.FAILED
    observed = []
    run_fit(
        make_callback(), HookCallback("on_train_start", lambda _: observed.append(read_status("ck").status))
    )
    with pytest.raises(FolderError):
        run_fit(make_callback())
    assert [*observed, read_status("ck").status] == [RunStatus.RUNNING, RunStatus.FINISHED]
