"""The callbacks alone and together, through every way of using a Trainer, in both of Lightning's packages."""

import importlib
import json
import random
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch import nn

import lightning_cfg as lc
from tests.support import assert_equal_tensors, make_loader, run_python

X = torch.ones(2, 4)
CFG = {"language": "no", "checkpoint": {"dir": "runs/${language}", "monitor": "val_loss"}}
CALLBACK_FACTORIES = {
    "Snapshot": lambda: lc.Snapshot(CFG),
    "ParamAudit": lc.ParamAudit,
    "Freeze": lambda: lc.Freeze("backbone", [{"epoch": 1, "match": "backbone", "lr_scale": 0.5}]),
    "Hardware": lc.Hardware,
    "PoolCheckpoint": lambda: lc.PoolCheckpoint(CFG),
    "ResumeGuard": lc.ResumeGuard,
}


class TrainingSteps(nn.Module):
    def build(self, lr, manual):
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, 1)
        self.lr, self.automatic_optimization, self.seen = lr, not manual, []

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        self.seen.append("a patient's record")
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Model(TrainingSteps, lightning.pytorch.LightningModule):
    def __init__(self, lr: float = 0.05, manual: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.build(lr, manual)


class PytorchLightningModel(TrainingSteps, pytorch_lightning.LightningModule):
    def __init__(self, lr: float = 0.05, manual: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.build(lr, manual)

    def train_dataloader(self):
        return make_loader()

    val_dataloader = train_dataloader


pytestmark = pytest.mark.filterwarnings("ignore:Loaded .* It was saved without seen")
both_packages = pytest.mark.parametrize(
    "pl", [lightning.pytorch, pytorch_lightning], ids=lambda pl: pl.__name__
)


def make_model_and_trainer(pl, callbacks, model_options=None, **options):
    torch.manual_seed(0)
    model = (Model if pl is lightning.pytorch else PytorchLightningModel)(**(model_options or {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return model, pl.Trainer(accelerator="cpu", callbacks=callbacks, **{"max_epochs": 2, **quiet, **options})


def run_fit(model, trainer, **options):
    trainer.fit(model, make_loader(shuffle=True), make_loader(), **options)
    return model.state_dict()


def make_all_callbacks(seed=0, without=()):
    names = [name for name in CALLBACK_FACTORIES if name not in without]
    return [CALLBACK_FACTORIES[name]() for name in random.Random(seed).sample(names, len(names))]


def assert_reloads(model, trainer):
    trainer.save_checkpoint("now.ckpt")
    assert torch.equal(lc.load("now.ckpt").eval()(X), model.eval()(X))


@both_packages
@pytest.mark.parametrize("name", [*CALLBACK_FACTORIES, "all"])
def test_callbacks_every_stage_then_second_fit_succeeds(pl, name):
    model, trainer = make_model_and_trainer(
        pl, make_all_callbacks() if name == "all" else CALLBACK_FACTORIES[name]()
    )
    first = {key: value.clone() for key, value in run_fit(model, trainer).items()}
    scores = [stage(model, make_loader(), verbose=False) for stage in (trainer.validate, trainer.test)]
    assert scores[0] == scores[1]
    assert len(trainer.predict(model, make_loader())) == 4
    trainer.fit_loop.max_epochs = 3
    assert not torch.equal(run_fit(model, trainer)["head.weight"], first["head.weight"])
    assert (trainer.global_step, len(trainer.checkpoint_callbacks)) == (12, 1)
    assert not any(b"patient" in path.read_bytes() for path in Path().rglob("*.*") if path.is_file())


@both_packages
def test_callbacks_any_order_give_same_weights(pl, tmp_path, monkeypatch):
    expected = run_fit(*make_model_and_trainer(pl, [CALLBACK_FACTORIES["Freeze"]()]))
    for seed in range(5):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        assert_equal_tensors(run_fit(*make_model_and_trainer(pl, make_all_callbacks(seed))), expected)
        assert_equal_tensors(lc.load("runs/no").state_dict(), expected)
        assert "frozen" in Path("runs/no/snapshots/0/model.yaml").read_text()
        assert "_opaque_" not in Path("runs/no/snapshots/0/recipe.yaml").read_text()


@both_packages
def test_callbacks_resume_matches_uninterrupted_run(pl):
    expected = run_fit(*make_model_and_trainer(pl, [CALLBACK_FACTORIES["Freeze"]()], max_epochs=3))
    run_fit(*make_model_and_trainer(pl, make_all_callbacks(1), max_epochs=1))
    with pytest.raises(lc.LightningCfgError, match=r"0\.05 -> 0\.1"):
        run_fit(
            *make_model_and_trainer(pl, make_all_callbacks(2), {"lr": 0.1}, max_epochs=3), ckpt_path="last"
        )
    with pytest.raises(lc.LightningCfgError, match="archive"):
        run_fit(*make_model_and_trainer(pl, make_all_callbacks(2)))
    assert_equal_tensors(
        run_fit(*make_model_and_trainer(pl, make_all_callbacks(3), max_epochs=3), ckpt_path="last"), expected
    )
    model, trainer = make_model_and_trainer(pl, make_all_callbacks(4))
    best = trainer.validate(model, make_loader(), ckpt_path="best", verbose=False)[0]["val_loss"]
    assert best == lc.read_snapshot("runs/no").section("folder")["score"]


@both_packages
def test_callbacks_trial_run_writes_no_file(pl):
    run_fit(*make_model_and_trainer(pl, make_all_callbacks(), fast_dev_run=True))
    model, trainer = make_model_and_trainer(pl, make_all_callbacks())
    tuner = importlib.import_module(f"{pl.__name__}.tuner").Tuner(trainer)
    assert len(tuner.lr_find(model, make_loader(), num_training=5, update_attr=False).results["lr"]) == 5
    assert [path for path in Path().rglob("*") if path.is_file()] == []
    run_fit(model, trainer)
    assert lc.read_snapshot("runs/no").global_step == 8


@both_packages
def test_callbacks_checkpointing_disabled_manual_save_reloads(pl):
    model, trainer = make_model_and_trainer(
        pl, make_all_callbacks(without=["PoolCheckpoint"]), enable_checkpointing=False
    )
    run_fit(model, trainer)
    assert not list(Path().rglob("*.ckpt"))
    assert_reloads(model, trainer)


@both_packages
@pytest.mark.parametrize(
    "companion",
    [
        lambda callbacks: callbacks.EarlyStopping("val_loss", min_delta=100, patience=1),
        lambda callbacks: callbacks.WeightAveraging(),
        lambda callbacks: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2),
        lambda callbacks: callbacks.ModelPruning(
            "l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False
        ),
        None,
    ],
    ids=["early stopping", "weight averaging", "SWA", "pruning", "manual optimization"],
)
def test_callbacks_beside_lightning_features_give_same_weights(pl, companion):
    def run_with(callbacks):
        others = [companion(pl.callbacks)] if companion else []
        model, trainer = make_model_and_trainer(
            pl, [*callbacks, *others], {"manual": not companion}, max_epochs=3
        )
        run_fit(model, trainer)
        return model, trainer

    plain, _ = run_with([CALLBACK_FACTORIES["Freeze"]()])
    model, trainer = run_with(make_all_callbacks())
    assert_equal_tensors(model.state_dict(), plain.state_dict())
    assert_reloads(model, trainer)
    saved = torch.load("runs/no/last.ckpt")["state_dict"]
    loaded = lc.load("runs/no").eval()
    loaded(X)  # Pruning computes its weights in the forward pass.
    assert torch.equal(loaded.head.weight, saved["head.weight"])


@pytest.mark.filterwarnings("ignore:.*LightningCLI's args parameter.*")
def test_callbacks_pytorch_lightning_cli_guards_resume():
    from pytorch_lightning.cli import LightningCLI

    def run_cli(*flags, accept=None):
        callbacks = [
            {"class_path": f"lightning_cfg.{name}"} for name in ("Snapshot", "ParamAudit", "Hardware")
        ]
        callbacks += [{"class_path": "lightning_cfg.PoolCheckpoint", "init_args": {"dirpath": "run"}}]
        callbacks += [{"class_path": "lightning_cfg.ResumeGuard", "init_args": {"accept": accept}}]
        Path("cli.json").write_text(json.dumps({"trainer": {"callbacks": callbacks, "logger": False}}))
        return LightningCLI(
            PytorchLightningModel, args=["fit", "--config=cli.json", *flags], save_config_callback=None
        )

    run_cli("--trainer.max_epochs=1", "--model.lr=0.02")
    assert lc.read_snapshot("run").config["model"]["lr"] == 0.02
    resume = ["--trainer.max_epochs=2", "--model.lr=0.03", "--ckpt_path=run/last.ckpt"]
    with pytest.raises(lc.LightningCfgError, match=r"0\.02 -> 0\.03"):
        run_cli(*resume)
    assert run_cli(*resume, accept=["lr"]).trainer.optimizers[0].param_groups[0]["lr"] == 0.03


@both_packages
@pytest.mark.slow
def test_import_either_namespace_keeps_its_logger(pl):
    code = (
        f"import logging, {pl.__name__} as pl, lightning_cfg as lc\n"
        f"logging.getLogger('{pl.__name__}').setLevel(logging.WARNING)\n"
        "pl.Trainer(callbacks=lc.default_callbacks())"
    )
    assert "GPU available" not in run_python("-c", code).stderr


@pytest.mark.slow
def test_freeze_pytorch_lightning_ddp_keeps_ranks_equal():
    run_python("-m", "tests.end_to_end.test_callback_combinations")
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert_equal_tensors(first, second)
    assert_equal_tensors(dict(lc.load("runs/no", trusted=["tests"]).named_parameters()), first)


if __name__ == "__main__":
    model, trainer = make_model_and_trainer(
        pytorch_lightning, make_all_callbacks(), strategy="ddp", devices=2
    )
    run_fit(model, trainer)
    torch.save(dict(model.named_parameters()), f"rank{trainer.global_rank}.pt")
