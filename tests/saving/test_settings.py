import copy
import inspect
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from lightning_cfg import PoolCheckpoint, read_snapshot
from lightning_cfg.errors import ConfigError
from lightning_cfg.saving.settings import resolve_checkpoint_settings
from tests.support import Regressor, make_loader, make_trainer

POOLED = {
    "language": "de",
    "pretrain_languages": ["no", "de"],
    "checkpoint": {"dir": "ck/${language}", "monitor": "val_loss", "filename": "${corpus}-{epoch}"},
}


class ScriptedLossModel(Regressor):
    def __init__(self):
        super().__init__()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (3.0, 1.0, 2.0, 4.0)[self.current_epoch])

    def train_dataloader(self):
        return make_loader()

    def val_dataloader(self):
        return make_loader(4)


def run_fit(callback, max_epochs=1, ckpt_path=None, **options):
    trainer = make_trainer(callback, max_epochs=max_epochs, **options)
    trainer.fit(ScriptedLossModel(), ckpt_path=ckpt_path)
    return trainer


def list_checkpoints(directory):
    return sorted(path.name for path in Path(directory).glob("*.ckpt"))


def test_pool_checkpoint_config_sets_directory_and_filename(capsys):
    run_fit(PoolCheckpoint(POOLED), max_epochs=3)
    assert list_checkpoints("ck/multi_de-no") == ["last.ckpt", "multi_de-no-epoch=1.ckpt"]
    recorded = read_snapshot("ck/multi_de-no/last.ckpt").section("folder")
    assert recorded.pop("run")
    assert recorded == {
        "path": str(Path("ck/multi_de-no").resolve()),
        "pool": "multi_de-no",
        "monitor": "val_loss",
        "mode": "min",
        "best": "multi_de-no-epoch=1.ckpt",
        "score": 1.0,
    }
    assert "ck/multi_de-no  (last, best by min val_loss)" in capsys.readouterr().out


def test_pool_checkpoint_signature_includes_model_checkpoint_parameters():
    assert set(inspect.signature(ModelCheckpoint).parameters) < set(
        inspect.signature(PoolCheckpoint).parameters
    )


def test_pool_checkpoint_argument_overrides_config():
    run_fit(PoolCheckpoint(POOLED, dirpath=Path("mine"), mode="max", filename="top"), max_epochs=4)
    assert list_checkpoints("mine") == ["last.ckpt", "top.ckpt"]
    assert read_snapshot("mine/top.ckpt").epoch == 3


@pytest.mark.parametrize("off", [False, "false"])
def test_pool_checkpoint_save_best_false_keeps_only_last(off):
    run_fit(
        PoolCheckpoint({"checkpoint": {"dir": "ck", "monitor": "val_loss", "save_best": off}}), max_epochs=2
    )
    assert list_checkpoints("ck") == ["last.ckpt"]
    assert read_snapshot("ck/last.ckpt").global_step == 8


def test_pool_checkpoint_without_directory_uses_lightning_default():
    run_fit(PoolCheckpoint())
    assert run_fit(PoolCheckpoint(), max_epochs=2, ckpt_path="last").ckpt_path.endswith(
        "checkpoints/last.ckpt"
    )
    for version in range(2):
        run_fit(PoolCheckpoint(), logger=CSVLogger("logs"), log_every_n_steps=1)
        assert "last.ckpt" in list_checkpoints(f"logs/lightning_logs/version_{version}/checkpoints")


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"dir": "ck/${langauge}"}, "langauge"),
        ({"filename": "${nothing}-{epoch}"}, "unresolved placeholder"),
        ({"moniter": "val_loss"}, "Did you mean `checkpoint.monitor`"),
        ({"dirpath": "ck"}, "Did you mean `checkpoint.dir`"),
        ({"if_exist": "archive"}, "Did you mean `checkpoint.if_exists`"),
        ({"if_exists": "archiv"}, "checkpoint.if_exists.*Did you mean 'archive'"),
        ({"mode": "minimum"}, "must be 'min' or 'max'"),
        ({"save_top_k": "two"}, "checkpoint.save_top_k.*int"),
        ({"save_top_k": 3}, "top_k"),
        ({"filename": "{epoch"}, "filename"),
        ({"filename": "../{epoch}"}, "outside"),
        ({"filename": "last", "monitor": "val_loss"}, "reserved for the latest state"),
        ("ck", "must be a mapping"),
    ],
)
def test_pool_checkpoint_invalid_setting_raises(checkpoint, message):
    with pytest.raises(ConfigError, match=message):
        PoolCheckpoint({"checkpoint": checkpoint})


def test_pool_checkpoint_placeholder_in_dirpath_raises():
    with pytest.raises(ConfigError, match="unresolved placeholder"):
        PoolCheckpoint(dirpath="ck/${language}")


def test_pool_checkpoint_user_keys_are_accepted():
    own = {"model": "small", "name": "a", "save_dir": "x", "note": "", "resume": True, "seg_dir": "s"}
    assert PoolCheckpoint({"checkpoint": {"dir": "ck", **own}}).dirpath.endswith("ck")


def test_pool_checkpoint_interactive_session_archives_by_default(monkeypatch):
    assert PoolCheckpoint().if_exists == "error"
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert PoolCheckpoint().if_exists == "archive"
    assert PoolCheckpoint({"checkpoint": {"if_exists": "error"}}).if_exists == "error"


def test_pool_checkpoint_after_fit_can_be_pickled():
    callback = PoolCheckpoint(POOLED)
    model = run_fit(callback).lightning_module
    assert pickle.loads(pickle.dumps(callback)).best_model_path == callback.best_model_path
    assert pickle.loads(pickle.dumps(model)).head.weight.equal(copy.deepcopy(model).head.weight)


class WithCheckpointSection(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--checkpoint", type=dict, default={})


def test_pool_checkpoint_stock_cli_provides_config(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("run.yaml").write_text(
        """
        checkpoint: {dir: ck, monitor: val_loss}
        trainer:
          logger: false
          callbacks:
            - {class_path: lightning_cfg.PoolCheckpoint, init_args: {save_top_k: 2}}
        """
    )

    def run_cli(*arguments):
        options = {"save_config_kwargs": {"overwrite": True}, "args": [*arguments, "--config", "run.yaml"]}
        return WithCheckpointSection(ScriptedLossModel, **options).trainer

    run_cli("fit", "--trainer.max_epochs=2")
    assert run_cli("fit", "--trainer.max_epochs=3", "--ckpt_path=last").ckpt_path.endswith("ck/last.ckpt")
    assert run_cli("validate", "--ckpt_path=best").ckpt_path.endswith("ck/epoch=1-step=8.ckpt")


@pytest.mark.parametrize(
    "key",
    [
        *["eval_every_epochs", "every_n_evals", "save_optimizer", "save_final", "save_top_p", "resume_path"],
        *["cache_dir", "model", "monitor_lr", "filename_prefix", "keep_last", "load_best", "_dri", "x-mode"],
    ],
)
def test_resolve_checkpoint_settings_user_key_is_accepted(key):
    assert key not in resolve_checkpoint_settings({"checkpoint": {key: 1}}, {})


@pytest.mark.parametrize(
    ("key", "setting"),
    [
        *[
            (key, "dir")
            for key in ["path", "save_dir", "output_dir", "checkpoint_dir", "ckpt-dir", "dri", "Dir"]
        ],
        *[("save_topk", "save_top_k"), ("every_n_epoch", "every_n_epochs"), ("saveLast", "save_last")],
        *[("every_n_steps", "every_n_train_steps"), ("from_pretraind", "from_pretrained"), ("mdoe", "mode")],
    ],
)
def test_resolve_checkpoint_settings_misspelled_key_raises_unless_declared(key, setting):
    with pytest.raises(
        ConfigError, match=rf"`checkpoint.{key}`.*`checkpoint.{setting}`.*user_keys: \[{key}]"
    ):
        resolve_checkpoint_settings({"checkpoint": {key: "x"}}, {})
    assert resolve_checkpoint_settings({"checkpoint": {key: "x", "user_keys": [key]}}, {})["dirpath"] is None


def test_resolve_checkpoint_settings_directory_synonym_beside_dirpath_is_accepted():
    assert resolve_checkpoint_settings({"checkpoint": {"path": "x"}}, {"dirpath": "y"})["dirpath"] == "y"


@pytest.mark.parametrize(
    "value", [5400, "5400", "01:30:00", "0:01:30:00", {"minutes": 90}, timedelta(hours=1.5)]
)
def test_resolve_checkpoint_settings_time_interval_returns_timedelta(value):
    settings = resolve_checkpoint_settings({"checkpoint": {"train_time_interval": value}}, {})
    assert settings["train_time_interval"] == timedelta(minutes=90)


@pytest.mark.parametrize("value", [-1, True, "1:30", "soon", {"minute": 1}, float("nan"), 1e300])
def test_resolve_checkpoint_settings_invalid_time_interval_raises(value):
    with pytest.raises(ConfigError, match=r"`checkpoint.train_time_interval` must be a number of seconds"):
        resolve_checkpoint_settings({"checkpoint": {"train_time_interval": value}}, {})
