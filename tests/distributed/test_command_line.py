"""A CLI's config in spawned workers."""

import contextlib

import pytest

import lightning_cfg as lc
from tests.cli.support import MODELS, STOCK_CONFIG, write_base_config
from tests.config.support import write_files
from tests.support import run_python

pytestmark = pytest.mark.slow

SCRIPT = f"""
    from lightning_cfg import ConfigCLI
    from {MODELS} import Data, Model, StockCLI
    from tests.cli.support import CALLBACK_FLAGS

    if __name__ == "__main__":
        flags = ["--trainer.strategy=ddp_spawn", "--trainer.devices=2"]
        ConfigCLI(args=["fit", "--config", "configs/run.yaml", "--language", "no", *flags])
        arguments = ["fit", "-c", "stock.yaml", *flags, *CALLBACK_FLAGS]
        StockCLI(Model, Data, args=arguments, save_config_callback=None)
"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spawned")
    with contextlib.chdir(directory):
        write_base_config()
        write_files("stock.yaml", STOCK_CONFIG)
        run_python(write_files("train.py", SCRIPT))
    return directory


@pytest.mark.parametrize("language", ["no", "en"], ids=["ConfigCLI", "LightningCLI"])
def test_snapshot_spawned_worker_records_cli_config(output_directory, language):
    assert lc.read_snapshot(output_directory / f"ck/{language}/last.ckpt").config["language"] == language
