"""Divergence, corruption, stale scores and archiving never lose or mislabel a checkpoint."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_cfg as lc
from lightning_cfg.checkpoint.directory.listing import find_best_checkpoint
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError, LightningCfgWarning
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
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer


def diverge_at_step(step):
    def fill_with_nan(trainer):
        if trainer.global_step == step:
            trainer.lightning_module.head.bias.data.fill_(torch.nan)

    return HookCallback("on_train_batch_end", fill_with_nan)


class StepScored(Regressor):
    """Its validation score is lowest at step 6."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", abs(self.global_step - 6.0))


class RawOptimizerRegressor(ScriptedRegressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"monitor": None}, {"monitor": None, "every_n_train_steps": 2}])
def test_nonfinite_state_replaces_no_checkpoint(options):
    with pytest.warns(LightningCfgWarning, match="NaN or infinite values at step"):
        run_fit(callback := make_callback(**options), diverge_at_step(5), epochs=3)
    assert list_names("ck") == ["epoch=0-step=4.ckpt", "last.ckpt", "last.ckpt.nonfinite"]
    assert read_checkpoint(callback.last_model_path)["global_step"] == 4
    assert read_checkpoint("ck/last.ckpt.nonfinite")["global_step"] == 12

    finite_digest = hash_files("ck")["last.ckpt"]
    with pytest.warns(LightningCfgWarning, match="NaN or infinite"):
        run_fit(make_callback(**options), epochs=4, ckpt_path="ck/last.ckpt.nonfinite")
    assert hash_files("ck")["last.ckpt"] == finite_digest
    assert run_fit(make_callback(**options), epochs=2, ckpt_path="last").lightning_module.head.bias.isfinite()


def test_nonfinite_state_on_exception_keeps_last():
    fail = HookCallback("on_train_batch_end", lambda trainer: trainer.global_step == 6 and 1 / 0)
    with pytest.warns(LightningCfgWarning, match="NaN"), pytest.raises(ZeroDivisionError):
        run_fit(make_callback(save_on_exception=True), diverge_at_step(5), fail, epochs=2)
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 4


def test_infinite_by_design_or_overflowing_sum_is_saved_normally():
    model = ScriptedRegressor()
    model.transitions = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
    model.large = torch.nn.Parameter(torch.full((8,), 60_000.0, dtype=torch.float16))
    run_fit(make_callback(), model=model)
    assert list_names("ck") == ["epoch=0-step=4.ckpt", "last.ckpt"]


@pytest.mark.parametrize(
    ("options", "val_check_interval", "expected_scores"),
    [
        ({"every_n_train_steps": 2}, 2, {6: 0, 4: 2, 8: 2}),
        ({"every_n_train_steps": 3}, 1.0, {4: 2, 8: 2, 12: 6}),
        ({"every_n_train_steps": 3}, 1, {6: 0, 3: 3, 9: 3}),
        ({"train_time_interval": timedelta(0)}, 2, {6: 0, 4: 2, 8: 2}),
    ],
)
def test_step_trigger_ranks_by_score_of_same_weights(options, val_check_interval, expected_scores):
    callback = make_callback(save_top_k=3, **options)
    run_fit(callback, model=StepScored(), epochs=3, val_check_interval=val_check_interval)
    scores = {read_checkpoint(path)["global_step"]: score for path, score in callback.best_k_models.items()}
    assert scores == expected_scores


def test_step_trigger_keeping_all_saves_unscored_steps_unranked():
    callback = make_callback(save_top_k=-1, every_n_train_steps=2, filename="{step}-{val_loss:.0f}")
    run_fit(callback, model=StepScored(), epochs=2)
    ranked = ["step=4-val_loss=2.ckpt", "step=8-val_loss=2.ckpt"]
    assert list_names("ck") == sorted(
        ["last.ckpt", "step=2-val_loss=nan.ckpt", "step=6-val_loss=nan.ckpt", *ranked]
    )
    assert [Path(path).name for path in callback.best_k_models] == ranked


def test_step_trigger_with_training_metric_ranks_at_once():
    class Logging(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("loss", abs(self.global_step - 5.0))
            return super().training_step(batch, batch_idx)

    run_fit(callback := make_callback(monitor="loss", every_n_train_steps=2), model=Logging(), epochs=3)
    assert callback.best_model_path.endswith("step=6.ckpt")


def test_epoch_ended_by_max_steps_is_not_ranked_by_earlier_score():
    run_fit(callback := make_callback(save_top_k=2), epochs=2, max_steps=6)
    assert [Path(path).name for path in callback.best_k_models] == ["epoch=0-step=4.ckpt"]
    assert read_checkpoint("ck/last.ckpt")["global_step"] == 6


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 2}])
def test_misspelled_monitor_raises(options):
    with pytest.raises(MisconfigurationException, match="val_los'"):
        run_fit(make_callback(monitor="val_los", **options))


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({}, 2), ({"every_n_train_steps": 2}, 4), ({"train_time_interval": timedelta(0)}, 8)],
)
def test_manual_optimization_with_raw_optimizer_saves(options, expected_count):
    model = RawOptimizerRegressor()
    run_fit(callback := make_callback(monitor=None, save_top_k=-1, **options), model=model, epochs=2)
    assert len(list_names("ck")) == expected_count + 1
    assert_equal_tensors(read_checkpoint(callback.last_model_path)["state_dict"], model.state_dict())


def test_last_after_save_last_is_disabled_is_furthest_checkpoint():
    run_fit(make_callback(monitor=None))
    run_fit(make_callback(monitor=None, save_last=False), epochs=3, ckpt_path="last")
    assert list_names("ck") == ["epoch=2-step=12.ckpt", "last.ckpt.resumed"]


def test_eviction_with_slash_in_filename_leaves_no_empty_directory():
    run_fit(make_callback(filename="{epoch}/model"), epochs=2)
    assert list_names("ck") == ["epoch=1", "last.ckpt"]


def test_save_on_exception_writes_before_any_collective():
    class Recording(SingleDeviceStrategy):
        def record_collective(self, value=None, *args, **kwargs):
            if trainer.interrupted:
                observed.append(Path("ck/last.ckpt").exists())
            return value

        broadcast = barrier = reduce_boolean_decision = record_collective

    observed = []
    fail = HookCallback("on_train_batch_end", lambda trainer: trainer.global_step == 2 and 1 / 0)
    trainer = make_trainer(make_callback(save_on_exception=True), fail, strategy=Recording())
    with pytest.raises(ZeroDivisionError):
        trainer.fit(ScriptedRegressor(), make_loader(), make_loader(4))
    assert observed[0]


@pytest.mark.parametrize("filename", [None, "best"])
def test_archive_never_reuses_returned_best_path(filename):
    folds = []
    for _ in range(3):
        trainer = run_fit(callback := make_callback(if_exists="archive", filename=filename))
        folds.append((callback.best_model_path, trainer.lightning_module.state_dict()))
    assert [os.path.exists(path) for path, _ in folds] == [filename is None, filename is None, True]
    for path, expected in folds:
        if os.path.exists(path):
            assert_equal_tensors(read_checkpoint(path)["state_dict"], expected)
    assert find_best_checkpoint("ck") == folds[-1][0]


def truncate_file(path):
    os.truncate(path, os.path.getsize(path) // 2)


def flip_weight_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[data.index(read_checkpoint(path)["state_dict"]["head.weight"].numpy().tobytes())] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    "corrupt", [truncate_file, flip_weight_bit, lambda path: Path(path).write_text("x" * 99)]
)
def test_corrupt_last_continues_run_from_newest_intact_checkpoint(corrupt):
    run_fit(make_callback(save_top_k=2), epochs=4)
    run_id = read_directory_section("ck/last.ckpt")["run"]
    corrupt("ck/last.ckpt")
    corrupt_digest = hash_files("ck")["last.ckpt"]
    assert make_callback().best_model_path.endswith("epoch=1-step=8.ckpt")
    with pytest.warns(LightningCfgWarning, match=r"uses .*epoch=2-step=12.ckpt"):
        run_fit(make_callback(save_top_k=2), epochs=4, ckpt_path="last")
    assert hash_files("ck")["last.ckpt.corrupt"] == corrupt_digest
    assert read_directory_section("ck/last.ckpt")["run"] == run_id


def test_corrupt_last_without_intact_checkpoint_raises_without_changes():
    run_fit(make_callback(save_top_k=0))
    truncate_file("ck/last.ckpt")
    before = hash_files("ck")
    with pytest.raises(CorruptCheckpointError, match="no intact checkpoint"):
        run_fit(make_callback(), epochs=2, ckpt_path="last")
    assert hash_files("ck") == before


@pytest.mark.parametrize("ckpt_path", ["last", "best"])
def test_io_error_on_last_raises_without_changes(monkeypatch, ckpt_path):
    run_fit(make_callback(), epochs=3)
    before, open_file = hash_files("ck"), open

    def fail_on_last(path, *args, **kwargs):
        if str(path).endswith("last.ckpt"):
            raise ConnectionResetError
        return open_file(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", fail_on_last)
        with pytest.raises(CheckpointError, match="ConnectionResetError"):
            run_fit(make_callback(), epochs=4, ckpt_path=ckpt_path)
    assert hash_files("ck") == before


def test_last_on_first_launch_gives_no_warning(recwarn):
    run_fit(make_callback(), ckpt_path="last")
    assert not [warning for warning in recwarn if "save_last" in str(warning.message)]


@pytest.mark.parametrize("save_last", [True, None])
def test_default_callbacks_beside_model_checkpoint_write_no_duplicate(save_last):
    own = ModelCheckpoint("own", monitor="val_loss", save_last=save_last)
    trainer = run_fit(*lc.default_callbacks(), own, epochs=3)
    expected = ["own/epoch=1-step=8.ckpt", "own/last.ckpt" if save_last else "checkpoints/last.ckpt"]
    assert sorted(map(str, Path().rglob("*.ckpt"))) == sorted(expected)
    assert trainer.checkpoint_callback.best_model_path == own.best_model_path
