"""Model flags under a stock LightningCLI, which lets a checkpoint override them, and under ConfigCLI."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_cfg import ConfigCLI, PoolCheckpoint, ResumeGuard, read_snapshot
from lightning_cfg.errors import ResumeError
from tests.resume.support import (
    LAST_CHECKPOINT,
    StochasticModel,
    get_recorded_changes,
    parse_suggested_accept,
)
from tests.support import make_loader


@dataclass
class Limits:
    longest: int = 1


class Flagged(StochasticModel):
    def __init__(
        self,
        lr: float = 0.01,
        dropout: float = 0.3,
        sizes: list[int] | None = None,
        activation: nn.Module | None = None,
        cache_dir: Path = Path("cache"),
        limits: Limits | None = None,
    ):
        super().__init__(dropout=dropout)
        self.save_hyperparameters()
        self.backbone[1] = activation or nn.Tanh()
        self.cache_dir, self.limits = cache_dir, limits

    def train_dataloader(self):
        return make_loader()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class Sized(L.LightningDataModule):
    sizes = property(lambda self: [7])

    def train_dataloader(self):
        return make_loader()


@pytest.fixture(autouse=True)
def clear_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def run_stock_cli(*flags, epochs=2, guard=None, subclass=False, checkpoint=LAST_CHECKPOINT):
    callbacks = [
        {"class_path": "lightning_cfg.PoolCheckpoint", "init_args": {"dirpath": "run"}},
        {"class_path": "lightning_cfg.Snapshot"},
        *([] if guard is False else [{"class_path": "lightning_cfg.ResumeGuard", "init_args": guard or {}}]),
    ]
    trainer = {**QUIET, "max_epochs": epochs, "callbacks": callbacks}
    arguments = ["fit", "--config", json.dumps({"trainer": trainer})]
    arguments += ["--model", f"{__name__}.Flagged"] if subclass else []
    arguments += [*flags, *(["--ckpt_path", checkpoint] if epochs > 1 else [])]
    return LightningCLI(None if subclass else Flagged, args=arguments, save_config_callback=None)


def get_lr(cli):
    return cli.trainer.optimizers[0].param_groups[0]["lr"]


@pytest.mark.parametrize("subclass", [False, True])
def test_stock_cli_overridden_flags_apply_once_accepted(subclass):
    run_stock_cli("--model.lr=0.1", "--model.dropout=0.5", epochs=1, subclass=subclass)
    flags = ["--model.lr=0.2", "--model.dropout=0.3"]  # The second is the default, asked for by name.
    with pytest.raises(ResumeError) as raised:
        run_stock_cli(*flags, subclass=subclass)
    assert "model.lr: 0.1 -> 0.2" in str(raised.value)
    assert "model.dropout: 0.5 -> 0.3" in str(raised.value)

    cli = run_stock_cli(
        *flags, guard={"accept": parse_suggested_accept(str(raised.value))}, subclass=subclass
    )
    assert (get_lr(cli), cli.model.backbone[2].p, cli.trainer.global_step) == (0.2, 0.3, 8)
    assert get_recorded_changes()["model.dropout"] == {"old": 0.5, "new": 0.3, "accepted": True}
    record = read_snapshot(LAST_CHECKPOINT)
    assert record.hyper_parameters["lr"] == 0.2
    assert '"lr": 0.2' in json.dumps(record.config["model"])
    assert get_lr(run_stock_cli(*flags, epochs=3, subclass=subclass)) == 0.2
    assert Flagged.load_from_checkpoint(LAST_CHECKPOINT).backbone[2].p == 0.3


@pytest.mark.parametrize("subclass", [False, True])
def test_stock_cli_omitted_or_repeated_flags_are_no_change(subclass):
    flags = [
        "--model.lr=0.1",
        "--model.sizes+=3",
        "--model.activation=torch.nn.ELU",
        "--model.limits={longest: 2}",
    ]
    run_stock_cli(*flags, epochs=1, subclass=subclass)
    run_stock_cli(*flags, guard={"strict": True}, subclass=subclass)
    assert get_lr(run_stock_cli(epochs=3, guard={"strict": True}, subclass=subclass)) == 0.1


def test_stock_cli_path_flag_applies_without_accept():
    run_stock_cli("--model.cache_dir=job1", "--model.activation=torch.nn.ELU", epochs=1)
    cli = run_stock_cli("--model.cache_dir=job2", guard={"strict": True})
    assert (cli.model.cache_dir, type(cli.model.backbone[1])) == (Path("job2"), nn.ELU)


@pytest.mark.filterwarnings("ignore:.*will be overridden")
def test_stock_cli_optimizer_trains_reinitialized_model():
    optimizer = ["--optimizer=SGD", "--optimizer.lr=0.1"]
    before = run_stock_cli(*optimizer, epochs=1).model.head.weight
    cli = run_stock_cli(*optimizer, "--model.dropout=0", guard={"accept": ["dropout"]})
    assert cli.model.backbone[2].p == 0
    assert not cli.model.head.weight.equal(before)


def test_stock_cli_mapping_arguments_are_checked():
    run_stock_cli("--model.dropout=0.5", epochs=1)
    trainer = {**QUIET, "max_epochs": 2, "callbacks": [{"class_path": "lightning_cfg.ResumeGuard"}]}
    arguments = {
        "subcommand": "fit",
        "fit": {"model": {"lr": 0.5}, "trainer": trainer, "ckpt_path": LAST_CHECKPOINT},
    }
    with pytest.raises(ResumeError) as raised:
        LightningCLI(Flagged, args=arguments, save_config_callback=None)
    assert parse_suggested_accept(str(raised.value)) == ["model.lr", "optimizer.lr"]


def test_stock_cli_linked_argument_is_kept():
    class Linking(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.sizes", "model.sizes", apply_on="instantiate")

    def run_linking_cli(*flags):
        trainer = {**QUIET, "callbacks": [ResumeGuard(accept="dropout"), PoolCheckpoint(dirpath="run")]}
        options = {"trainer_defaults": trainer, "save_config_callback": None}
        return Linking(Flagged, Sized, args=["fit", *flags], **options).model

    run_linking_cli("--trainer.max_epochs=1")
    run_linking_cli("--trainer.max_epochs=2", f"--ckpt_path={LAST_CHECKPOINT}")
    model = run_linking_cli("--trainer.max_epochs=3", f"--ckpt_path={LAST_CHECKPOINT}", "--model.dropout=0")
    assert (model.hparams.sizes, model.backbone[2].p) == ([7], 0)


@pytest.mark.parametrize("accept", ["model.lr", "optimizer.lr"])
def test_stock_cli_rate_is_accepted_by_either_path(accept):
    run_stock_cli(epochs=1)
    cli = run_stock_cli("--model.lr=0.5", guard={"accept": [accept]})
    assert (get_lr(cli), get_recorded_changes()["optimizer.lr"]["accepted"]) == (0.5, True)


def test_stock_cli_last_overrides_no_flag():
    run_stock_cli(epochs=1)
    assert run_stock_cli("--model.dropout=0", checkpoint="last").model.backbone[2].p == 0
    assert not get_recorded_changes()["model.dropout"]["accepted"]


def test_stock_cli_unguarded_checkpoint_overrides_flags():
    run_stock_cli(epochs=1, guard=False)
    assert run_stock_cli("--model.dropout=0").model.backbone[2].p == 0.3


def test_config_cli_resume_section_is_read():
    def run_config_cli(*flags, **config):
        Path("run.yaml").write_text(json.dumps({"checkpoint": {"dir": "run"}, "trainer": QUIET, **config}))
        return ConfigCLI(Flagged, args=["fit", "--config", "run.yaml", *flags])

    run_config_cli("--trainer.max_epochs=1")
    again = ["--trainer.max_epochs=2", "--ckpt_path", LAST_CHECKPOINT, "--model.lr=0.5", "--model.dropout=0"]
    with pytest.raises(ResumeError, match=r"optimizer\.lr: 0\.01 -> 0\.5"):
        run_config_cli(*again)
    resumed = run_config_cli(*again, resume={"accept": ["model.lr"]})
    assert (get_lr(resumed), resumed.model.backbone[2].p) == (0.5, 0)
