"""Failed, rewound and concurrent fits, none of which may lose a checkpoint."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors import signal_connector

from lightning_cfg import PoolCheckpoint, ResumeGuard, Snapshot
from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint
from lightning_cfg.errors import FolderError, ResumeError
from tests.saving.support import (
    HookCallback,
    ScriptedRegressor,
    deny_writes,
    hash_files,
    list_names,
    make_callback,
    read_checkpoint,
    read_directory_section,
    run_fit,
)
from tests.support import make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(was called without a model|no last checkpoint)")


def fail_at_step(step):
    return HookCallback("on_train_batch_end", lambda trainer: trainer.global_step == step and 1 / 0)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_after_backward"])
@pytest.mark.parametrize("ckpt_path", [None, "ck/last.ckpt"])
def test_fit_fails_before_first_step_changes_no_file(hook, ckpt_path):
    run_fit(Snapshot(), make_callback())
    before = hash_files("ck"), list_names("ck")
    callbacks = (
        Snapshot(),
        HookCallback(hook, lambda _: 1 / 0),
        make_callback(if_exists="archive", save_on_exception=True),
    )
    with pytest.raises(ZeroDivisionError):
        run_fit(*callbacks, epochs=2, ckpt_path=ckpt_path)
    assert (hash_files("ck"), list_names("ck")) == before


def test_archive_rejected_resume_changes_no_file():
    run_fit(ResumeGuard(), make_callback("source"))
    run_fit(Snapshot(), make_callback())
    before, model = hash_files("ck"), ScriptedRegressor()
    model.lr = 1.0
    with pytest.raises(ResumeError):
        callbacks = Snapshot(), ResumeGuard(), make_callback(if_exists="archive")
        run_fit(*callbacks, model=model, epochs=2, ckpt_path="source/last.ckpt")
    assert hash_files("ck") == before


def test_archive_fit_without_steps_changes_no_file():
    run_fit(make_callback())
    before = hash_files("ck")
    idle = run_fit(Snapshot(), make_callback(if_exists="archive"), epochs=0)
    with pytest.raises(FolderError, match="another run"):
        idle.save_checkpoint("ck/last.ckpt")
    assert hash_files("ck") == before


def test_archive_save_before_first_step_archives_first():
    run_fit(make_callback())
    before = hash_files("ck")
    run_fit(
        HookCallback("on_train_start", lambda t: t.save_checkpoint("ck/initial.ckpt")),
        make_callback(if_exists="archive"),
    )
    assert hash_files(next(Path("ck/archive").iterdir())) == before
    assert list_names("ck") == [
        "archive",
        "epoch=0-step=4-v1.ckpt",
        "epoch=0-step=4.ckpt",
        "initial.ckpt",
        "last.ckpt",
    ]


def test_fork_into_archived_directory_ranks_only_own_files():
    run_fit(make_callback("source"), epochs=2)
    run_fit(make_callback(), epochs=2)
    run_fit(make_callback(if_exists="archive"), epochs=3, ckpt_path="source/last.ckpt")
    assert find_best_checkpoint("ck").endswith("epoch=2-step=12.ckpt")


@pytest.mark.parametrize("saver", ["ours", "lightning's"])
def test_resume_fails_during_restore_saves_nothing(saver):
    class RegroupedRegressor(ScriptedRegressor):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.head.parameters())

    run_fit(make_callback()).save_checkpoint("ck/on_exception.ckpt")
    before = hash_files("ck")
    savers = (
        [make_callback(save_on_exception=True)]
        if saver == "ours"
        else [OnExceptionCheckpoint("ck"), make_callback()]
    )
    broken = make_trainer(*savers, max_epochs=2)
    with pytest.raises(ValueError, match="parameter group"):
        broken.fit(RegroupedRegressor(), make_loader(), make_loader(4), ckpt_path="ck/last.ckpt")
    assert hash_files("ck") == before
    if saver == "ours":
        with pytest.raises(FolderError, match="another run"):
            broken.fit(ScriptedRegressor(), make_loader(), make_loader(4))


@pytest.mark.parametrize("counter", [True, False])
def test_save_on_exception_fixed_filename_keeps_best(counter):
    saving = make_callback(filename="best", save_on_exception=True, enable_version_counter=counter)
    with pytest.raises(ZeroDivisionError):
        run_fit(saving, fail_at_step(10), epochs=3)
    assert [read_checkpoint(f"ck/{name}.ckpt")["global_step"] for name in ("best", "best-v1", "last")] == [
        8,
        10,
        10,
    ]


def test_save_on_exception_linked_last_is_regular_file():
    with pytest.raises(ZeroDivisionError):
        run_fit(
            make_callback(monitor=None, filename="last", save_last="link", save_on_exception=True),
            fail_at_step(3),
        )
    assert (list_names("ck"), read_checkpoint("ck/last.ckpt")["global_step"]) == (["last.ckpt"], 3)


def test_rewind_backs_up_furthest_state():
    run_fit(make_callback(), epochs=4)
    furthest = hash_files("ck")["last.ckpt"]
    run_fit(make_callback(), epochs=3, ckpt_path="best")
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 12
    assert hash_files("ck")["last.ckpt.step-16"] == furthest
    assert run_fit(make_callback(), epochs=5, ckpt_path="ck/last.ckpt.step-16").global_step == 20


def test_rewind_fixed_filename_reads_newer_scores():
    def run(scores, **options):
        run_fit(
            make_callback(filename="best", save_top_k=2),
            epochs=len(scores),
            model=ScriptedRegressor(scores),
            **options,
        )

    run([1, 2])
    run([1, 2, 0.1], ckpt_path="last")
    best = hash_files("ck")["best-v1.ckpt"]
    run([1, 2, 1.5], ckpt_path="ck/last.ckpt.resumed")
    assert hash_files("ck")["best-v1.ckpt"] == best
    assert find_best_checkpoint("ck").endswith("best-v1.ckpt")


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_ranking_changed_interval_kept_changed_mode_reset():
    run_fit(make_callback(), epochs=2)
    run_fit(make_callback(every_n_epochs=2), epochs=4, ckpt_path="last")
    assert find_best_checkpoint("ck").endswith("epoch=1-step=8.ckpt")
    run_fit(make_callback(mode="max"), epochs=6, ckpt_path="last")
    assert find_best_checkpoint("ck").endswith("epoch=5-step=24.ckpt")
    assert "epoch=1-step=8.ckpt" in list_names("ck")


def test_directory_not_writable_raises_before_first_step():
    run_fit(make_callback(), epochs=2)
    Path("file").touch()
    fail_on_start = HookCallback("on_fit_start", lambda _: 1 / 0)
    with pytest.raises(FolderError, match="cannot be written"):
        run_fit(fail_on_start, make_callback("file"))
    os.chmod(".", 0o755)
    with deny_writes():
        for directory in ("ck", "ck/new"):
            with pytest.raises(FolderError, match="cannot be written"):
                run_fit(fail_on_start, make_callback(directory, if_exists="archive"))


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_end"])
def test_concurrent_resumes_without_lock_first_raises(monkeypatch, hook):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    run_fit(make_callback())
    with pytest.raises(FolderError, match="since this one started"):
        run_fit(
            make_callback(),
            HookCallback(hook, lambda _: run_fit(make_callback(), epochs=4, ckpt_path="last")),
            epochs=2,
            ckpt_path="last",
        )
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 16


@pytest.mark.parametrize("clean_up", [shutil.rmtree, lambda ck: [path.unlink() for path in ck.glob(".*")]])
def test_fit_directory_cleaned_during_training_continues(clean_up):
    run_fit(
        make_callback(),
        HookCallback(
            "on_train_epoch_start",
            lambda t: t.current_epoch == 2 and list_names("ck") and clean_up(Path("ck")),
        ),
        epochs=3,
    )
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 12


@pytest.mark.parametrize("invalid_arguments", [{"ckpt_path": "misspelt.ckpt"}, {"train_dataloaders": [None]}])
def test_from_pretrained_after_failed_fit_still_applies(invalid_arguments):
    run_fit(make_callback("base"))
    observed = []
    observer = HookCallback(
        "on_train_start", lambda t: observed.append(t.lightning_module.head.weight.clone())
    )
    retried = make_trainer(
        observer, PoolCheckpoint({"checkpoint": {"dir": "ck", "from_pretrained": "base/last.ckpt"}})
    )
    with pytest.raises((FileNotFoundError, TypeError)):
        retried.fit(
            ScriptedRegressor(),
            **{"train_dataloaders": make_loader(), "val_dataloaders": make_loader(4), **invalid_arguments},
        )
    retried.fit(ScriptedRegressor(), make_loader(), make_loader(4))
    assert observed[-1].equal(read_checkpoint("base/last.ckpt")["state_dict"]["head.weight"])
    assert read_directory_section("ck/last.ckpt")["run"]


class CountingRegressor(ScriptedRegressor):
    def __init__(self):
        super().__init__()
        self.observed = list(range(5000))

    def on_train_batch_start(self, *_):
        self.observed[0] += 1


def test_snapshot_on_resume_records_state_before_first_batch():
    run_fit(Snapshot(), make_callback(), model=CountingRegressor())
    run_fit(snapshot := Snapshot(), make_callback(), model=CountingRegressor(), epochs=2, ckpt_path="last")
    assert snapshot.folder == str(Path("ck/snapshots/1").resolve())
    assert list_names("ck/snapshots/1") == list_names("ck/snapshots/0")
    assert read_checkpoint("ck/snapshots/1/model.data.pt") == read_checkpoint("ck/snapshots/0/model.data.pt")


def test_slurm_requeue_continues_run(monkeypatch):
    def signal(trainer):
        if trainer.global_step == 6:
            trainer._signal_connector._slurm_sigusr_handler_fn(10, None)

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(signal_connector, "call", lambda _: 1 / 0)  # In place of `scontrol requeue`.
    with pytest.raises(ZeroDivisionError):
        run_fit(ResumeGuard(), make_callback(), HookCallback("on_train_batch_end", signal), epochs=3)
    run = read_directory_section("ck/last.ckpt")["run"]
    run_fit(ResumeGuard(strict=True), make_callback(if_exists="archive"), epochs=3, ckpt_path="hpc")
    assert list_names("ck") == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert (
        read_directory_section("ck/last.ckpt")["run"],
        read_checkpoint("ck/last.ckpt")["global_step"],
    ) == (run, 12)
