"""The recipe that Snapshot records, with a real Trainer."""

from pathlib import Path

import fiddle as fdl
import lightning as L
import pytest
import torch
import yaml
from fiddle.experimental import serialization
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import GraphError
from tests.reload.models import Task
from tests.snapshot.support import X, fit_with_snapshot, read_snapshot_bytes
from tests.support import Regressor, make_loader, make_trainer


class Rows(L.LightningDataModule):
    def __init__(self, batch_size: int = 4, root: Path = Path("rows")):
        super().__init__()
        self.size, self.root = batch_size, root

    def train_dataloader(self):
        return make_loader(batch_size=self.size)

    val_dataloader = train_dataloader


class Configurable(Regressor):
    def __init__(self, backbone: nn.Module, lr: float = 0.1, optimizer: OptimizerCallable = torch.optim.Adam):
        super().__init__(backbone, lr)
        self.save_hyperparameters(ignore="backbone")
        self.optimizer = optimizer

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def build_recipe():
    return fdl.build(serialization.load_json(next(Path().rglob("recipe.fiddle.json")).read_text()))


def test_recipe_built_run_trains_same_weights():
    torch.manual_seed(0)
    model = Configurable(nn.Sequential(nn.Linear(4, 8, bias=False), nn.LeakyReLU(0.3)), lr=0.2)
    stopping = EarlyStopping("val_loss", min_delta=0.01)
    fit_with_snapshot(
        model, stopping, data=Rows(2), max_epochs=2, accumulate_grad_batches=2, logger=CSVLogger("logs")
    )
    torch.manual_seed(0)
    fresh = build_recipe()
    assert fresh["model"].hparams == model.hparams
    assert fresh["trainer"].early_stopping_callback.min_delta == stopping.min_delta
    fresh["trainer"].fit(fresh["model"], fresh["data"])
    assert torch.equal(fresh["model"](X), model(X))


class InMemory(Rows):
    def __init__(self, texts, features, columns):
        super().__init__()
        self.texts, self.features, self.columns = texts, features, columns


class Showing(L.Callback):
    def __init__(self, samples):
        self.samples = samples


def test_recipe_data_argument_is_omitted():
    rows = torch.full((3, 4), 4242.5)
    fit_with_snapshot(
        Regressor(), Showing((rows,)), data=InMemory(["a patient's record"], rows.numpy(), ["age", "sex"])
    )
    written = Path("run/last.ckpt").read_bytes() + read_snapshot_bytes()
    assert b"patient" not in written and b"4242.5" not in written
    data = lc.read_snapshot("run").recipe["data"]
    assert data["columns"] == ["age", "sex"] and "looks like data" in data["features"]["reason"]


class Cutting(Regressor):
    def __init__(self, backbone):
        super().__init__()
        self.save_hyperparameters({"cut": 1})
        self.backbone = backbone[:-1]


def test_recipe_derived_child_is_unknown_argument():
    fit_with_snapshot(Cutting(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))))
    assert "not known" in lc.read_snapshot("run").recipe["model"]["backbone"]["reason"]


def test_recipe_global_settings_are_recorded():
    try:
        fit_with_snapshot(Regressor(), deterministic="warn", inference_mode=False)
    finally:
        torch.use_deterministic_algorithms(False)
    recorded = lc.read_snapshot("run").recipe["trainer"]
    assert (recorded["deterministic"], recorded["inference_mode"]) == ("warn", False)


def test_recipe_unknown_argument_raises_on_build():
    fit_with_snapshot(Regressor())
    assert lc.read_snapshot("run").recipe["model"]["lr"] == 0.05
    with pytest.raises(GraphError, match=r"model\.backbone: its value is not known"):
        build_recipe()


@pytest.mark.hub
def test_recipe_pretrained_model_is_from_pretrained_call():
    from transformers import AutoModel

    model = Task(AutoModel.from_pretrained("distilbert/distilgpt2", n_layer=1))
    make_trainer(lc.Snapshot(), max_epochs=0, enable_checkpointing=False).fit(model, make_loader())
    assert "from_pretrained" not in Path("snapshots/0/model.yaml").read_text()
    call = yaml.safe_load(Path("snapshots/0/recipe.yaml").read_text())["model"]["net"]
    assert call["_target_"].endswith("GPT2Model.from_pretrained")
    assert (call["_args_"], len(call["revision"])) == (["distilbert/distilgpt2"], 40)
    assert torch.equal(build_recipe()["model"].net.wpe.weight, model.net.wpe.weight)


@pytest.mark.filterwarnings("ignore:.*LightningCLI's args parameter.*")
def test_recipe_lightning_cli_builds_model_and_data():
    arguments = {
        "model": {
            "backbone": {"class_path": "torch.nn.Linear", "init_args": {"in_features": 4, "out_features": 8}},
            "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.25}},
        },
        "data": {"root": "elsewhere"},
        "trainer": {
            "max_epochs": 1,
            "logger": False,
            "callbacks": [{"class_path": "lightning_cfg.Snapshot"}],
        },
    }
    cli = LightningCLI(Configurable, Rows, args=arguments, run=False, auto_configure_optimizers=False)
    cli.trainer.fit(cli.model, cli.datamodule)
    path = cli.trainer.checkpoint_callback.best_model_path
    assert lc.read_snapshot(path).config["data"]["root"] == "elsewhere"
    for model in (lc.load(path), build_recipe()["model"]):
        assert model.configure_optimizers().defaults["lr"] == 0.25
    assert build_recipe()["data"].root == Path("elsewhere")
