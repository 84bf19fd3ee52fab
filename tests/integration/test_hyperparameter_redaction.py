import inspect
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import lightning_cfg as lc
from tests.support import Regressor, make_loader, make_trainer

SECRET = "example-value-8f3a91c07d2e"
pytestmark = pytest.mark.filterwarnings("ignore:.*a secret:lightning_cfg.LightningCfgWarning")


class Client(torch.nn.Module):
    def __init__(self, password: str = "", retries: int = 0):
        super().__init__()
        self.password, self.retries = password, retries


class ModelWithSecret(Regressor):
    def __init__(self, api_key: str, mode: str = "test", client: Client | None = None, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.api_key, self.client = api_key, client


class DataWithSecret(L.LightningDataModule):
    def __init__(self, url: str = f"postgresql://me:{SECRET}@db/app"):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return make_loader()


def find_leaks(secret=SECRET):
    return [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("logger_class", [CSVLogger, TensorBoardLogger])
def test_fit_secret_hyperparameters_are_in_no_file(logger_class):
    model = ModelWithSecret(SECRET)
    trainer = make_trainer(*lc.default_callbacks({"checkpoint": {"dir": "run"}}), logger=logger_class("logs"))
    trainer.fit(model, DataWithSecret())
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert find_leaks() == []
    assert "mode: test" in next(Path("logs").rglob("hparams.yaml")).read_text()
    assert model.hparams.api_key == model.hparams_initial.api_key == SECRET
    checkpoint = torch.load("run/last.ckpt")
    assert checkpoint["hyper_parameters"]["api_key"] == "<redacted>"
    assert checkpoint["datamodule_hyper_parameters"] == {"url": "postgresql://me:<redacted>@db/app"}
    assert ModelWithSecret.load_from_checkpoint("run/last.ckpt", api_key=SECRET).hparams == model.hparams


@pytest.mark.parametrize("callback_class", [lc.Snapshot, lc.PoolCheckpoint])
def test_fit_config_secret_under_other_name_is_in_no_file(callback_class):
    callback = callback_class({"api_key": SECRET, "checkpoint": {"dir": "run"}})
    make_trainer(callback, logger=CSVLogger("logs")).fit(ModelWithSecret("", mode=SECRET), make_loader())
    assert list(Path().rglob("*.ckpt"))
    assert find_leaks() == []


@pytest.mark.filterwarnings("ignore::lightning_cfg.LightningCfgWarning")
@pytest.mark.parametrize("secret", [SECRET, "sunshine"])
def test_fit_callbacks_among_hyperparameters_store_no_secret(secret):
    callbacks = lc.default_callbacks({"api_key": secret, "checkpoint": {"dir": "run"}})
    make_trainer(*callbacks, logger=CSVLogger("logs")).fit(
        ModelWithSecret("", extra=callbacks), make_loader()
    )
    stored = torch.load("run/last.ckpt", weights_only=False)["hyper_parameters"]["extra"]
    assert list(map(type, stored)) == list(map(type, callbacks))
    assert find_leaks(secret) == []


def test_fit_ordinary_password_leaves_model_unchanged():
    config = {"db": {"password": "test"}, "path": "data/test.csv", "checkpoint": {"dir": "run"}}
    make_trainer(*lc.default_callbacks(config)).fit(ModelWithSecret(""), make_loader())
    record = lc.read_snapshot("run")
    assert record.config == {**config, "db": {"password": "<redacted>"}}
    assert lc.load("run").hparams.mode == record.hyper_parameters["mode"] == "test"


def test_strict_resume_other_redaction_rules_is_no_change():
    def fit_model(max_epochs, config):
        config |= {"checkpoint": {"dir": "run"}, "resume": {"strict": True}}
        model = Regressor()
        vars(model).update({name: config[name] for name in ("mode", "code")})
        make_trainer(*lc.default_callbacks(config), max_epochs=max_epochs).fit(
            model, make_loader(), ckpt_path="last"
        )

    # `api_key` decides which other value is recognized as a secret.
    values = {"mode": "first-secret-1", "code": "see second-secret-2"}
    fit_model(1, {**values, "api_key": "first-secret-1"})
    fit_model(2, {**values, "api_key": "second-secret-2"})
    changes = lc.read_snapshot("run").section("resume")["history"][0]["changes"]
    assert [change["path"] for change in changes] == ["trainer.max_epochs"]


def test_lightning_cli_resume_takes_secrets_from_config(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = [
        "fit",
        f"--model.api_key={SECRET}",
        f"--model.client={__name__}.Client",
        "--model.client.password=sunshine",
        "--model.client.retries=3",
    ]

    def run_cli(max_epochs, *more_arguments):
        callbacks = [lc.Snapshot(), lc.PoolCheckpoint(dirpath="run"), lc.ResumeGuard(strict=True)]
        defaults = {"callbacks": callbacks, "max_epochs": max_epochs, "logger": False, "accelerator": "cpu"}
        options = {"trainer_defaults": defaults, "save_config_callback": None, "seed_everything_default": 0}
        return LightningCLI(ModelWithSecret, DataWithSecret, args=[*arguments, *more_arguments], **options)

    run_cli(1)
    model = run_cli(2, "--ckpt_path=run/last.ckpt").model
    assert (model.api_key, model.client.password, model.client.retries) == (SECRET, "sunshine", 3)
    assert find_leaks() == find_leaks("sunshine") == []


def test_lightning_cli_marks_hyperparameters_with_instantiator():
    assert '"_instantiator"' in inspect.getsource(LightningCLI._parse_ckpt_path)
