"""Situations from public bug reports that span several parts of the package."""

import enum
import shutil
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger
from omegaconf import OmegaConf
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import TrustError
from tests.graph import kinds
from tests.support import Regressor, make_loader, make_trainer, run_python

X = torch.ones(2, 4)


class Mode(enum.Enum):
    FAST = "fast"


class HostedLogger(Logger):
    """Like the loggers of hosted services: every run has the working directory as its `save_dir`."""

    name, save_dir, version = "project", ".", None

    def __init__(self, version):
        super().__init__()
        self.version = version

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        pass


def fit_with_snapshot(model, cfg=None, **options):
    make_trainer(lc.Snapshot(cfg), lc.PoolCheckpoint(dirpath="run"), **options).fit(model, make_loader())
    return model


def test_load_checkpoint_without_run_directory_is_exact():
    model = fit_with_snapshot(Regressor(), {"lr": 0.05})
    shutil.move("run/last.ckpt", "alone.ckpt")
    shutil.rmtree("run")
    assert lc.read_snapshot("alone.ckpt").config == {"lr": 0.05}
    assert torch.equal(lc.load("alone.ckpt")(X), model(X))


def test_snapshot_config_with_objects_stays_plain_data():
    objects = {
        "mean": np.array([0.5, 1.0]),
        "rate": np.float32(0.25),
        "root": Path("data"),
        "mode": Mode.FAST,
    }
    fit_with_snapshot(Regressor(), {**objects, "layer": nn.GELU, "inner": OmegaConf.create({"sizes": [1]})})
    stored = torch.load("run/last.ckpt", weights_only=True)["lightning_cfg"]["config"]
    assert (stored["root"], stored["inner"]) == ("data", {"sizes": [1]})
    assert stored["rate"] == {"_target_": "numpy.float32", "_args_": [0.25]}
    assert "torch.nn.GELU" in str(stored["layer"])
    assert "fast" in str(stored["mode"]).lower()
    assert "0.5" in str(stored["mean"])


def test_snapshot_config_with_huge_integer_stays_plain_data():
    fit_with_snapshot(Regressor(), {"modulus": 2**3000, "table": {2**3000: 1}})
    assert set(torch.load("run/last.ckpt", weights_only=True)["lightning_cfg"]["config"]) >= {
        "modulus",
        "table",
    }


def test_snapshot_hosted_logger_writes_beside_checkpoints():
    fit_with_snapshot(Regressor(), {"lr": 0.05}, logger=[HostedLogger("a1"), CSVLogger("logs")])
    assert list(map(str, Path().rglob("resolved.yaml"))) == ["run/snapshots/0/resolved.yaml"]


@pytest.mark.parametrize("checkpointing", [True, False])
def test_snapshot_shared_logger_directory_keeps_each_config(checkpointing):
    for name in ("a1", "b2"):
        options = {"logger": HostedLogger(name), "enable_checkpointing": checkpointing}
        make_trainer(lc.Snapshot({"name": name}), **options).fit(Regressor(), make_loader())
    assert sorted(lc.load_yaml(path)["name"] for path in Path().rglob("resolved.yaml")) == ["a1", "b2"]
    assert not list(Path().rglob("config.yaml"))


@pytest.mark.slow
def test_snapshot_two_ranks_finds_log_directory():
    Path("train.py").write_text(
        "import lightning_cfg as lc\n"
        "from lightning.pytorch.loggers import CSVLogger\n"
        "from tests.support import Regressor, make_loader, make_trainer\n"
        "options = dict(logger=CSVLogger('logs'), enable_checkpointing=False, strategy='ddp', devices=2)\n"
        "make_trainer(lc.Snapshot({'a': 1}), **options).fit(Regressor(), make_loader())\n"
    )
    run_python("train.py")
    found = list(map(str, Path().rglob("resolved.yaml")))
    assert found == ["logs/lightning_logs/version_0/snapshots/0/resolved.yaml"]


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_config_cli_appended_callback_is_recorded():
    Path("defaults.yaml").write_text("trainer: {callbacks: [Timer], max_epochs: 1, logger: false}")
    cli = lc.ConfigCLI(
        Regressor,
        args=["--trainer.callbacks+=GradientAccumulationScheduler", "--trainer.callbacks.scheduling={0: 1}"],
        parser_kwargs={"default_config_files": ["defaults.yaml"]},
        run=False,
    )
    cli.trainer.fit(cli.model, make_loader())
    recorded = str(lc.read_snapshot(cli.trainer.checkpoint_callback.last_model_path).recipe["trainer"])
    assert all(name in recorded for name in ("Timer", "GradientAccumulationScheduler", "PoolCheckpoint"))


@pytest.mark.parametrize("callbacks", [[lc.Snapshot], []], ids=["ours", "stock"])
def test_load_into_weights_of_compiled_layer_match(callbacks):
    model = Regressor()
    model.backbone[0] = torch.compile(model.backbone[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        run = make_trainer(*(make() for make in callbacks))
        run.fit(model, make_loader())
        expected = model(X)
    plain = lc.load(run.checkpoint_callback.best_model_path, into=Regressor())
    assert type(plain.backbone[0]) is nn.Linear
    assert torch.equal(plain(X), expected)


@pytest.mark.parametrize("read", [lc.load, lc.read_snapshot, lc.from_yaml, lc.load_yaml])
def test_readers_url_with_password_redact_it(read):
    with pytest.raises(lc.LightningCfgError, match=r"memory://host/absent\.yaml") as raised:
        read("memory://me:hunter2@host/absent.yaml")
    assert "hunter2" not in "".join(traceback.format_exception(raised.type, raised.value, None))


def test_load_trust_stored_in_file_is_ignored():
    model = Regressor()
    model.callback = kinds.record_call
    fit_with_snapshot(model, {"trusted": ["tests"]})
    assert lc.read_snapshot("run").section("reload")["trusted"]
    with pytest.raises(TrustError, match="record_call"):
        lc.load("run")
    assert lc.load("run", trusted=[kinds.record_call]).callback is kinds.record_call
