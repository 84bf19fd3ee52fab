import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint, find_last_checkpoint
from lightning_cfg.errors import CheckpointError
from tests.saving.support import (
    STEPS_PER_EPOCH,
    HookCallback,
    ScriptedRegressor,
    hash_files,
    list_names,
    make_callback,
    read_checkpoint,
    run_fit,
)
from tests.support import make_loader, make_trainer, run_python


@pytest.mark.parametrize(
    "options",
    [{}, {"save_last": "link"}, {"save_top_k": 0}, {"monitor": None}, {"monitor": None, "filename": "last"}],
)
def test_last_each_epoch_advances(options):
    observed = []
    observer = HookCallback(
        "on_train_epoch_start",
        lambda t: t.current_epoch and observed.append(read_checkpoint("ck/last.ckpt")["epoch"]),
    )
    run_fit(make_callback(**options), observer, epochs=4)
    assert [*observed, read_checkpoint("ck/last.ckpt")["epoch"]] == [0, 1, 2, 3]
    if "save_last" in options:
        assert read_checkpoint("ck/epoch=1-step=8.ckpt")["epoch"] == 1


def test_last_deferred_ranking_advances():
    observed = []
    observer = HookCallback(
        "on_train_batch_start",
        lambda t: t.global_step > 2 and observed.append(read_checkpoint("ck/last.ckpt")),
    )
    run_fit(make_callback(every_n_train_steps=3), observer, epochs=2)
    assert [found["global_step"] for found in observed] == [3, 4, 4, 6, 6]  # Step 4 is ranked.
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 8
    assert find_best_checkpoint("ck")

    observed.clear()
    observer = HookCallback(
        "on_train_epoch_start",
        lambda t: t.current_epoch and observed.append(read_checkpoint("rare/last.ckpt")),
    )
    run_fit(make_callback("rare"), observer, epochs=3, check_val_every_n_epoch=3)
    assert [found["epoch"] for found in observed] == [0, 1]


def test_last_fit_ends_between_triggers_is_saved():
    run_fit(make_callback(monitor=None, every_n_train_steps=4), epochs=5, max_steps=6)
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 6
    assert (
        run_fit(make_callback(monitor=None, every_n_train_steps=4), epochs=2, ckpt_path="last").global_step
        == 8
    )


def test_save_on_exception_mid_epoch_advances_last():
    stop = HookCallback("on_train_batch_end", lambda t: t.global_step == 6 and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_fit(make_callback(save_on_exception=True), stop, epochs=2)
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 6


def test_best_and_last_same_state_serialized_once_into_separate_files(monkeypatch):
    saves, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *arguments: saves.append(save(*arguments)))
    run_fit(make_callback(filename="best"), epochs=2)
    assert len(saves) == 2
    before = hash_files("ck")
    assert before["best.ckpt"] == before["last.ckpt"]
    save({}, "ck/last.ckpt")
    assert hash_files("ck")["best.ckpt"] == before["best.ckpt"]


def test_last_without_hard_links_is_copy(monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", raise_permission_error)
    run_fit(make_callback(filename="best"))
    assert len(set(hash_files("ck").values())) == 1


@pytest.mark.filterwarnings("ignore:.*no last checkpoint available")
def test_last_empty_directory_or_similar_names_ignored():
    assert run_fit(make_callback(), ckpt_path="last").ckpt_path is None
    shutil.copy("ck/last.ckpt", "old.ckpt")
    run_fit(make_callback(), epochs=2, ckpt_path="last")
    shutil.copy("old.ckpt", "ck/last_good.ckpt")
    assert run_fit(make_callback(), epochs=3, ckpt_path="last").ckpt_path == str(
        Path("ck/last.ckpt").resolve()
    )


def test_last_without_last_file_resumes_furthest():
    run_fit(make_callback(save_last=False, save_top_k=2), epochs=3)
    assert run_fit(make_callback(), epochs=4, ckpt_path="last").ckpt_path.endswith("epoch=2-step=12.ckpt")


def test_best_new_trainer_is_found():
    run_fit(make_callback(), epochs=4)
    best = str(Path("ck/epoch=1-step=8.ckpt").resolve())
    assert make_callback().best_model_path == best
    for callback in (make_callback(), make_callback(monitor=None)):
        evaluator = make_trainer(callback)
        evaluator.validate(ScriptedRegressor(), make_loader(), ckpt_path="best", verbose=False)
        assert evaluator.ckpt_path == best
    for callback in (make_callback("empty"), make_callback(monitor="accuracy")):
        with pytest.raises(CheckpointError, match="finds no best checkpoint"):
            make_trainer(callback).validate(ScriptedRegressor(), make_loader(), ckpt_path="best")


@pytest.mark.slow
def test_find_checkpoint_without_torch_reads_lightning_directories():
    run_fit(make_callback(), epochs=3)
    run_fit(ModelCheckpoint("stock", monitor="val_loss", save_last=True), epochs=3)
    Path("stock").rename("moved")
    script = """
import os, sys
from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint as find_best
from lightning_cfg.checkpoint.directory.listing import find_last_checkpoint as find_last
print(*(os.path.relpath(find(directory)) for directory in ("ck", "moved") for find in (find_last, find_best)))
print(find_last("absent"), find_best("absent"), "torch" in sys.modules)
"""
    expected = "ck/last.ckpt ck/epoch=1-step=8.ckpt moved/last.ckpt moved/epoch=1-step=8.ckpt None None False"
    assert run_python("-c", script).stdout.split() == expected.split()


def test_find_best_outside_directory_is_ignored():
    Path("ck").mkdir()
    torch.save({}, "other.ckpt")
    torch.save({"lightning_cfg": {"folder": {"best": "../other.ckpt", "score": "high"}}}, "ck/last.ckpt")
    assert find_best_checkpoint("ck") is None
    assert find_last_checkpoint("ck").endswith("ck/last.ckpt")


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_model_checkpoint_resumed_from_pool_checkpoint_keeps_ranking(recwarn):
    run_fit(make_callback(), epochs=3)
    stock = ModelCheckpoint("ck", monitor="val_loss")
    run_fit(stock, epochs=4, ckpt_path="ck/last.ckpt")
    assert stock.best_model_path.endswith("epoch=1-step=8.ckpt")
    assert not [warning for warning in recwarn if "add the following callbacks" in str(warning.message)]


def test_best_after_rewind_is_not_replaced_by_worse():
    run_fit(make_callback(filename="best"))
    run_fit(make_callback(filename="best"), epochs=2, ckpt_path="last")
    best = hash_files("ck")["best.ckpt"]
    run_fit(
        make_callback(filename="best"),
        epochs=2,
        ckpt_path="ck/last.ckpt.resumed",
        model=ScriptedRegressor([3, 2]),
    )
    assert hash_files("ck")["best.ckpt"] == best


def test_best_after_validating_other_checkpoint_is_unchanged():
    run_fit(make_callback("other"))
    trainer = run_fit(callback := make_callback(), epochs=3)
    trainer.validate(ScriptedRegressor(), make_loader(), ckpt_path="other/last.ckpt", verbose=False)
    assert callback.best_model_path.endswith("ck/epoch=1-step=8.ckpt")


@settings(max_examples=12)
@given(
    scores=st.lists(st.integers(0, 50), min_size=2, max_size=6, unique=True),
    k=st.integers(1, 3),
    mode=st.sampled_from(["min", "max"]),
    data=st.data(),
)
def test_top_k_after_move_and_resume_is_exact(tmp_path_factory, scores, k, mode, data):
    first, second = (tmp_path_factory.mktemp("run") / "ck" for _ in range(2))
    options = {"save_top_k": k, "mode": mode, "filename": "{epoch}"}
    run_fit(
        make_callback(first, **options),
        epochs=data.draw(st.integers(1, len(scores) - 1)),
        model=ScriptedRegressor(scores),
    )
    first.rename(second)
    run_fit(
        make_callback(second, **options),
        epochs=len(scores),
        model=ScriptedRegressor(scores),
        ckpt_path="last",
    )

    top = sorted(range(len(scores)), key=scores.__getitem__, reverse=mode == "max")[:k]
    assert list_names(second) == sorted(
        [*(f"epoch={epoch}.ckpt" for epoch in top), "last.ckpt", "last.ckpt.resumed"]
    )
    assert find_best_checkpoint(second) == str(second / f"epoch={top[0]}.ckpt")
    assert read_checkpoint(find_last_checkpoint(second))["global_step"] == STEPS_PER_EPOCH * len(scores)
