"""Configs and helpers that run a CLI in the test's process."""

import pytest

import lightning_cfg as lc
from tests.config.support import write_files

MODELS = "tests.cli.models"
TRAINER_SETTINGS = (
    "{accelerator: cpu, max_epochs: 1, logger: false, enable_progress_bar: false, "
    "enable_model_summary: false, num_sanity_val_steps: 0}"
)
STOCK_CONFIG = f"""
    language: en
    checkpoint: {{dir: "ck/${{language}}"}}
    trainer: {TRAINER_SETTINGS}
"""
CALLBACK_FLAGS = ["--trainer.callbacks", "[lightning_cfg.Snapshot, lightning_cfg.PoolCheckpoint]"]


def write_base_config():
    write_files(
        "configs/base.yaml",
        f"""
        language: en
        rate: 1e-2
        trainer: {TRAINER_SETTINGS}
        model:
          class_path: {MODELS}.Model
          init_args:
            lr: ${{rate}}
            name: ${{corpus}}-${{model.init_args.lr}}
            backbone: {{class_path: {MODELS}.Backbone, init_args: {{dropout: 0.1}}}}
        data:
          class_path: {MODELS}.Data
          init_args:
            language: ${{language}}
            root: data/${{language}}
        checkpoint:
          dir: ck/${{language}}
        """,
    )
    write_child_config("")


def write_child_config(text):
    write_files("configs/run.yaml", f"extends: base.yaml\n{text}")


def run_cli(subcommand, *flags, **options):
    return lc.ConfigCLI(args=[subcommand, "--config", "configs/run.yaml", *flags], **options)


def build_cli(*flags, cli=lc.ConfigCLI, **options):
    return cli(args=["--config", "configs/run.yaml", *flags], run=False, **options)


def get_exit_message(capsys, *flags, action=build_cli):
    with pytest.raises(SystemExit) as exit_info:
        action(*flags)
    assert exit_info.value.code == 2
    return capsys.readouterr().err
