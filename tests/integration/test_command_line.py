import json
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI

import lightning_cfg as lc
from lightning_cfg.config.run_config import RunConfig, to_run_config
from lightning_cfg.integration.command_line import find_run_config, get_cli_arguments
from tests.cli.models import Data, Model, StockCLI
from tests.cli.support import (
    CALLBACK_FLAGS,
    MODELS,
    STOCK_CONFIG,
    build_cli,
    write_base_config,
)
from tests.config.support import write_files
from tests.support import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


@pytest.fixture(autouse=True)
def base_config():
    write_base_config()


@pytest.mark.parametrize(
    "options", [{"save_config_kwargs": {"overwrite": True}}, {"save_config_callback": None}]
)
def test_find_run_config_stock_cli_returns_parsed_config(options):
    arguments = [
        "fit",
        "-c",
        str(write_files("stock.yaml", STOCK_CONFIG)),
        "--language",
        "de",
        *CALLBACK_FLAGS,
    ]
    first = StockCLI(Model, Data, args=arguments, **options)
    assert lc.load_yaml(next(Path("ck/de/snapshots").glob("*/resolved.yaml")))["checkpoint"]["dir"] == "ck/de"
    assert get_cli_arguments(first.trainer)["model"]["class_path"] == f"{MODELS}.Model"
    second = StockCLI(Model, Data, args=[*arguments, "--trainer.max_epochs=2", "--ckpt_path=last"], **options)
    assert Path(second.trainer.ckpt_path).parent.name == "de"
    # Only for a path does Lightning parse the stored hyperparameters, and fail on a key that is no argument.
    by_path = [*arguments, "--trainer.max_epochs=3", "--ckpt_path=ck/de/last.ckpt"]
    assert StockCLI(Model, Data, args=by_path, **options).trainer.global_step == 12


@pytest.mark.parametrize(
    "cfg", ["configs/run.yaml", {"language": "en", "checkpoint": {"dir": "ck/${language}"}}]
)
def test_stock_cli_cfg_path_or_mapping_configures_callback(cfg):
    listed = [{"class_path": "lightning_cfg.PoolCheckpoint", "init_args": {"cfg": cfg}}]
    cli = LightningCLI(Model, args=["--trainer.callbacks", json.dumps(listed)], run=False)
    assert Path(cli.trainer.checkpoint_callback.dirpath) == Path("ck/en").absolute()


def test_find_run_config_fast_dev_run_finds_cli():
    cli = StockCLI(
        Model,
        Data,
        args=["fit", "-c", str(write_files("stock.yaml", STOCK_CONFIG)), "--trainer.fast_dev_run=1"],
    )
    assert find_run_config(RunConfig(), cli.trainer).values["checkpoint"] == {"dir": "ck/en"}


def test_find_run_config_given_config_takes_precedence():
    given, plain = to_run_config({"a": 1}), make_trainer()
    cli = build_cli()
    assert find_run_config(given, cli.trainer) == given
    assert find_run_config(RunConfig(), cli.trainer) == cli.run_config
    assert (find_run_config(RunConfig(), plain), get_cli_arguments(plain)) == (RunConfig(), None)
