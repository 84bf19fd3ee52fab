import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from lightning_cfg import PoolCheckpoint, Snapshot, read_snapshot
from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint, find_last_checkpoint
from lightning_cfg.errors import CheckpointError, FolderError
from tests.saving.support import (
    HookCallback,
    ScriptedRegressor,
    hash_files,
    list_names,
    make_callback,
    read_checkpoint,
    read_directory_section,
    run_fit,
)
from tests.support import make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def make_model_checkpoint(directory="ck"):
    return ModelCheckpoint(directory, monitor="val_loss", save_last=True)


def write_text_file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(str(path))


@pytest.mark.parametrize("first", [make_callback, make_model_checkpoint])
def test_fresh_fit_occupied_directory_raises_without_changes(first):
    run_fit(first())
    before = hash_files("ck")
    with pytest.raises(FolderError) as raised:
        run_fit(
            HookCallback("on_fit_start", lambda _: write_text_file("ck/snapshots/1/config.yaml")),
            make_callback(save_on_exception=True),
        )
    assert hash_files("ck") == before
    for remedy in ("ckpt_path=", "checkpoint.dir", 'if_exists="archive"', "step 4"):
        assert remedy in str(raised.value)


@pytest.mark.parametrize(
    "callbacks",
    [
        lambda cfg: [PoolCheckpoint(cfg)],
        lambda cfg: [PoolCheckpoint(cfg), Snapshot(cfg)],
        lambda cfg: [PoolCheckpoint(cfg), Snapshot()],
        lambda cfg: [make_callback(), Snapshot(cfg)],
    ],
)
def test_ownership_error_with_configs_lists_changes_without_secrets(callbacks):
    def config(lr, password):
        return {"checkpoint": {"dir": "ck"}, "lr": lr, "data": Path("d"), "db": f"x://me:{password}@db/a"}

    run_fit(*callbacks(config(0.1, "hunter2")))
    before = hash_files("ck")
    with pytest.raises(FolderError) as raised:
        run_fit(*callbacks(config(0.2, "hunter3")))
    assert "to this one:\n  lr: 0.1 -> 0.2\nNothing" in str(raised.value)
    assert b"hunter" not in Path("ck/last.ckpt").read_bytes()
    assert read_snapshot("ck").config["lr"] == 0.1
    assert hash_files("ck") == before


class WithHyperparameters(ScriptedRegressor):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()


def test_ownership_error_without_configs_lists_hyperparameters():
    run_fit(make_model_checkpoint(), model=WithHyperparameters(1))
    with pytest.raises(FolderError, match="width: 1 -> 2"):
        run_fit(make_callback(), model=WithHyperparameters(2))


def test_archive_moves_only_run_files(capsys):
    run_fit(make_callback("ck/de"))
    write_text_file("ck/notes.txt")
    others = hash_files("ck")
    write_text_file("ck/snapshots/0/config.yaml")
    run_fit(make_callback(), epochs=2)  # Neither snapshots nor a nested run take the directory.
    run_fit(make_callback(), epochs=3, ckpt_path="last")
    run = read_directory_section("ck/last.ckpt")["run"]
    own = {name: digest for name, digest in hash_files("ck").items() if name not in others}

    observed = []
    run_fit(
        HookCallback("on_validation_start", lambda _: observed.extend(list_names("ck"))),
        make_callback(if_exists="archive"),
    )
    assert [name for name in observed if not name.startswith(".")] == [
        "archive",
        "de",
        "epoch=1-step=8.ckpt",
        "notes.txt",
    ]
    assert Path("ck/epoch=1-step=8.ckpt").resolve().parent.name == run
    assert hash_files(f"ck/archive/{run}") == own
    assert others.items() <= hash_files("ck").items()
    assert read_directory_section("ck/last.ckpt")["run"] != run
    assert f"archive/{run}" in capsys.readouterr().out
    assert run_fit(make_callback(f"ck/archive/{run}"), epochs=4, ckpt_path="last").global_step == 16


def test_archive_same_run_twice_overwrites_nothing():
    run_fit(make_callback())
    shutil.copytree("ck", "backup")
    run_fit(make_callback(if_exists="archive", enable_version_counter=False))
    shutil.copytree("backup", "ck", dirs_exist_ok=True)
    run_fit(make_callback(if_exists="archive", enable_version_counter=False))
    assert [hash_files(path) for path in Path("ck/archive").iterdir()] == [hash_files("backup")] * 2


@pytest.mark.parametrize("save_last", [True, False])
def test_archive_filename_with_subdirectory_moves_nested_files(save_last):
    options = {"filename": "{epoch}/model", "save_last": save_last}
    run_fit(make_callback("ck/de"))
    run_fit(make_callback(**options))
    with pytest.raises(FolderError):
        run_fit(make_callback(**options))
    nested = hash_files("ck/de")
    run_fit(make_callback(**options, if_exists="archive"))
    assert len(list(Path("ck/archive").glob("*/epoch=0/model.ckpt"))) == 1
    assert hash_files("ck/de") == nested


def test_second_fit_same_trainer_continues_new_trainer_raises():
    trainer = run_fit(callback := make_callback(), epochs=2)
    run = read_directory_section("ck/last.ckpt")["run"]
    trainer.fit_loop.max_epochs = 5
    trainer.fit(trainer.lightning_module, make_loader(), make_loader(4))
    assert list_names("ck") == ["epoch=4-step=20.ckpt", "last.ckpt"]
    assert read_directory_section("ck/last.ckpt")["run"] == run
    with pytest.raises(FolderError):
        run_fit(callback)
    callback.if_exists = "archive"
    run_fit(callback)
    assert callback.best_model_path == find_best_checkpoint("ck")


def test_fresh_fit_after_failed_resume_raises():
    run_fit(make_callback())
    before = hash_files("ck")
    failing = make_trainer(make_callback(), HookCallback("on_fit_start", lambda _: 1 / 0), max_epochs=2)
    with pytest.raises(ZeroDivisionError):
        failing.fit(ScriptedRegressor(), make_loader(), make_loader(4), ckpt_path="last")
    with pytest.raises(FolderError, match="another run"):
        failing.fit(ScriptedRegressor(), make_loader(), make_loader(4))
    assert hash_files("ck") == before


def test_several_callbacks_share_run_id():
    def callbacks():
        return [
            make_callback(monitor=None, save_top_k=0),
            make_callback(filename="best", save_weights_only=True),
            make_callback("elsewhere", mode="max"),
            ModelCheckpoint("ck", filename="every-{epoch}", save_top_k=-1),
        ]

    run_fit(*callbacks(), epochs=2)
    run_fit(*callbacks(), epochs=3, ckpt_path="last")
    files = [*Path("ck").glob("*.ckpt"), *Path("elsewhere").glob("*.ckpt")]
    assert len({read_directory_section(path)["run"] for path in files}) == 1
    assert all(read_directory_section(path)["path"] == str(path.parent.resolve()) for path in files)
    assert "optimizer_states" in read_checkpoint("ck/last.ckpt")
    assert read_checkpoint(find_best_checkpoint("ck"))["epoch"] == 1


def test_several_callbacks_one_rejected_archives_nothing():
    run_fit(make_callback(), make_callback("other", mode="max"))
    before = hash_files(".")
    with pytest.raises(FolderError, match="other"):
        run_fit(make_callback(if_exists="archive"), make_callback("other", mode="max"))
    assert hash_files(".") == before


@pytest.mark.filterwarnings("ignore:.*(Failed to compute suggestion|log_every_n_steps)")
def test_trial_run_changes_no_file():
    run_fit(make_callback())
    before = hash_files("ck")
    run_fit(make_callback(if_exists="archive"), fast_dev_run=True)
    run_fit(make_callback("new"), fast_dev_run=True)
    tuned, model = make_trainer(make_callback(if_exists="archive")), ScriptedRegressor()
    Tuner(tuned).lr_find(model, make_loader(), make_loader(4), num_training=3)
    assert hash_files("ck") == before
    assert list_names(".") == ["ck"]

    tuned.fit(model, make_loader(), make_loader(4))
    assert hash_files(next(Path("ck/archive").iterdir())) == before
    run_fit(make_callback("found"), LearningRateFinder(num_training_steps=3, update_attr=False), epochs=2)
    assert list_names("found") == ["epoch=1-step=8.ckpt", "last.ckpt"]


def test_fork_starts_new_run_without_changing_source():
    run_fit(make_callback(), epochs=2)
    before = hash_files("ck")
    run_fit(callback := make_callback("fork"), epochs=3, ckpt_path="ck/last.ckpt")
    assert callback.best_model_path.endswith("fork/epoch=2-step=12.ckpt")
    assert read_directory_section("fork/last.ckpt")["run"] != read_directory_section("ck/last.ckpt")["run"]
    with pytest.raises(FolderError, match="not part of that run"):
        run_fit(make_callback(), epochs=4, ckpt_path="fork/last.ckpt")
    assert hash_files("ck") == before

    shutil.copy("fork/last.ckpt", "ck/stray.ckpt")
    with pytest.raises(FolderError, match="not part of that run"):
        run_fit(make_callback(if_exists="archive"), epochs=4, ckpt_path="ck/stray.ckpt")
    with pytest.raises(FileNotFoundError):
        run_fit(make_callback(if_exists="archive"), epochs=4, ckpt_path="misspelt.ckpt")
    assert "archive" not in list_names("ck")


def test_resume_from_elsewhere_own_file_continues_copy_raises():
    run_fit(make_callback()).save_checkpoint("hpc_ckpt_1.ckpt")
    assert run_fit(make_callback(), epochs=2, ckpt_path="hpc").global_step == 8

    shutil.copytree("ck", "copy")
    before = hash_files("ck")
    run_fit(make_callback("copy"), epochs=5, ckpt_path="last")
    assert "epoch=1-step=8.ckpt" not in list_names("copy")
    with pytest.raises(FolderError):
        run_fit(make_callback(), epochs=6, ckpt_path="copy/last.ckpt")
    assert hash_files("ck") == before


@pytest.mark.parametrize("options", [{}, {"monitor": None}, {"enable_version_counter": False}])
def test_resumed_file_is_not_deleted_or_overwritten(options):
    run_fit(make_callback(filename="best", **options))
    before = hash_files("ck")["best.ckpt"]
    run_fit(make_callback(filename="best", **options), epochs=5, ckpt_path="ck/best.ckpt")
    assert hash_files("ck")["best.ckpt"] == before
    assert list_names("ck") == ["best-v1.ckpt", "best.ckpt", "last.ckpt"]
    assert read_checkpoint("ck/best-v1.ckpt")["epoch"] == 4


def test_resumed_last_is_backed_up():
    run_fit(make_callback())
    before = hash_files("ck")["last.ckpt"]
    run_fit(make_callback(), epochs=3, ckpt_path="last")
    run_fit(make_callback(), epochs=2, ckpt_path="ck/last.ckpt.resumed")
    assert hash_files("ck")["last.ckpt.resumed"] == before
    assert read_checkpoint("ck/last.ckpt")["epoch"] == 1


def test_model_checkpoint_run_resumed_keeps_ranking():
    run_fit(ModelCheckpoint("ck", monitor="val_loss", save_last="link"), epochs=2)
    best = hash_files("ck")["epoch=1-step=8.ckpt"]
    run_fit(callback := make_callback(), epochs=4, ckpt_path="last")
    assert callback.best_model_path == find_best_checkpoint("ck")
    assert hash_files("ck")["epoch=1-step=8.ckpt"] == best
    assert read_checkpoint("ck/last.ckpt")["epoch"] == 3


def test_two_model_checkpoint_runs_last_raises_without_loss():
    run_fit(make_model_checkpoint())
    run_fit(make_model_checkpoint(), epochs=2)
    before = set(hash_files("ck").values())
    for attempt in (
        lambda: find_last_checkpoint("ck"),
        lambda: run_fit(make_callback(), epochs=3, ckpt_path="last"),
    ):
        with pytest.raises(CheckpointError, match="several runs"):
            attempt()
    run_fit(make_callback(), epochs=3, ckpt_path="ck/last-v1.ckpt")
    assert before <= set(hash_files("ck").values())
    assert read_checkpoint(find_last_checkpoint("ck"))["epoch"] == 2


def test_corrupt_last_still_owns_directory():
    run_fit(make_callback(), epochs=2)
    Path("ck/last.ckpt").write_bytes(b"PK")
    with pytest.raises(FolderError):
        run_fit(make_callback())
    run_fit(make_callback(), epochs=3, ckpt_path="ck/epoch=1-step=8.ckpt")
    assert read_checkpoint("ck/last.ckpt")["epoch"] == 2


def test_lock_held_by_running_fit_rejects_archive():
    def start_second_run(_):
        with pytest.raises(FolderError, match="right now"):
            run_fit(make_callback("alias", if_exists="archive"))

    os.mkdir("ck")
    os.symlink("ck", "alias")
    assert (
        run_fit(make_callback(), HookCallback("on_train_epoch_start", start_second_run), epochs=2).global_step
        == 8
    )


@pytest.mark.filterwarnings("ignore:.*(was called without a model|no last checkpoint)")
def test_rejected_fit_on_exception_saves_nothing():
    run_fit(ModelCheckpoint("ck"))
    before = hash_files("ck")
    with pytest.raises(FolderError):
        run_fit(OnExceptionCheckpoint("ck"), make_callback())
    assert hash_files("ck") == before


def test_lock_of_abandoned_fit_is_released():
    broken = make_trainer(
        HookCallback("on_train_start", lambda _: 1 / 0),
        HookCallback("on_exception", lambda _: [][0]),
        make_callback(),
    )
    with pytest.raises(IndexError):
        broken.fit(ScriptedRegressor(), make_loader(), make_loader(4))
    assert run_fit(make_callback()).global_step == 4


def test_foreign_checkpoint_in_directory_raises():
    run_fit(make_callback(), epochs=2)
    run_fit(make_model_checkpoint("other"))
    shutil.copy("other/last.ckpt", "ck/stray.ckpt")
    for path in ("other/last.ckpt", "ck/stray.ckpt"):
        with pytest.raises(FolderError, match="not part of that run"):
            run_fit(make_callback(), epochs=2, ckpt_path=path)


def test_concurrent_fits_without_lock_slower_raises(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with pytest.raises(FolderError, match="since this one started"):
        run_fit(make_callback(), HookCallback("on_train_start", lambda _: run_fit(make_callback(), epochs=2)))
    assert read_checkpoint("ck/last.ckpt")["epoch"] == 1


def test_acquisition_leaves_rng_state_unchanged():
    def weights(*callbacks, **options):
        torch.manual_seed(0)
        return run_fit(*callbacks, **options).lightning_module.head.weight, torch.rand(1)

    assert all(map(torch.equal, weights(make_callback()), weights(enable_checkpointing=False)))


def make_warm_callback(source, directory="ck", **options):
    return PoolCheckpoint({"checkpoint": {"dir": directory, "from_pretrained": source, **options}})


def get_initial_weights(callback, **options):
    observed = []
    observer = HookCallback(
        "on_train_start", lambda trainer: observed.append(trainer.lightning_module.head.weight.clone())
    )
    run_fit(callback, observer, **options)
    return observed[0]


def test_from_pretrained_applies_to_fresh_fit_only(capsys):
    run_fit(make_callback("base"))
    assert get_initial_weights(make_warm_callback("base/last.ckpt")).equal(
        read_checkpoint("base/last.ckpt")["state_dict"]["head.weight"]
    )
    assert "4 of 4 tensors" in capsys.readouterr().out
    own = read_checkpoint("ck/last.ckpt")["state_dict"]["head.weight"]
    assert get_initial_weights(make_warm_callback("base/last.ckpt"), epochs=2, ckpt_path="last").equal(own)
    assert "warm_start" in read_checkpoint("ck/last.ckpt")["lightning_cfg"]


@pytest.mark.parametrize("source", ["ck/last.ckpt", "ck", "link.ckpt", "misspelt.ckpt"])
def test_archive_containing_from_pretrained_raises(source):
    run_fit(make_callback())
    os.symlink("ck/last.ckpt", "link.ckpt")
    before = hash_files("ck")
    with pytest.raises(CheckpointError, match="from_pretrained"):
        run_fit(make_warm_callback(source, if_exists="archive"))
    assert hash_files("ck") == before


def test_archive_moves_snapshots_with_run():
    def run(lr, **checkpoint):
        cfg = {"lr": lr, "checkpoint": {"dir": "ck", **checkpoint}}
        run_fit(Snapshot(cfg), PoolCheckpoint(cfg))

    run(0.1)
    first = hash_files("ck/snapshots")
    with pytest.raises(FolderError):
        run(0.2)
    run(0.3, if_exists="archive")
    assert hash_files(next(Path("ck/archive").glob("*/snapshots"))) == first
    assert hash_files("ck/snapshots").keys() == first.keys()
    assert hash_files("ck/snapshots") != first
