from pathlib import Path

import pytest

import lightning_cfg as lc
from tests.cli.support import MODELS
from tests.config.support import write_files
from tests.reporting.example_runs import PASSWORD

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args", "ignore:Lightning will store a secret")


@pytest.fixture(autouse=True)
def config():
    write_files(
        "run.yaml",
        f"""
        language: en
        rate: &rate 0.01
        trainer: {{accelerator: cpu, max_epochs: 1, logger: false, enable_progress_bar: false}}
        model:
          class_path: {MODELS}.Model
          init_args: {{lr: *rate, note: {{password: {PASSWORD}}}}}
        data:
          class_path: {MODELS}.Data
          init_args:
            language: ${{language}}
        checkpoint:
          dir: runs/${{language}}
        """,
    )


@pytest.fixture
def get_error_message(program, capsys):
    def run_command(command):
        try:
            status, _, message = program(*command.split())
        except SystemExit as exit_request:
            status, message = exit_request.code, capsys.readouterr().err
        assert status == 2 and "Traceback" not in message
        return message

    return run_command


@pytest.mark.parametrize(
    ("child", "flags", "message"),
    [
        ("", "--rate 0.5", "--rate would not change the aliases of run.yaml:2"),
        ("language: &l en\n_name: *l", "--language de", "--language would not change the aliases"),
        ("", "--trainer 3", "--trainer: trainer must be a mapping, got a number"),
        ("", "--ckpt_path gone.ckpt", "gone.ckpt does not exist"),
        ("", "--checkpoint.monitor val_los", "could not find the monitored key"),
        (
            "model: {lr: 0.5}",
            "",
            "child.yaml:2: model has a class_path, so 'lr' belongs under model.init_args",
        ),
        ("extend: other.yaml", "", "Did you mean 'extends'?"),
    ],
)
def test_fit_invalid_input_exits_with_message(get_error_message, child, flags, message):
    write_files("child.yaml", f"extends: run.yaml\n{child}")
    assert message in get_error_message(f"fit -c child.yaml {flags}")


def test_fit_child_overriding_anchor_warns(program):
    write_files("child.yaml", "extends: run.yaml\nrate: 0.5")
    with pytest.warns(lc.LightningCfgWarning, match=r"Nothing uses 'rate' \(child.yaml:2\)"):
        program("fit", "-c", "child.yaml", "--model.note", "null")


def test_fit_dotted_checkpoint_key_sets_directory(program):
    write_files("child.yaml", "extends: run.yaml\ncheckpoint.dir: elsewhere\ntrainer.max_epochs: 2")
    assert program("fit", "-c", "child.yaml").status == 0
    assert lc.read_snapshot("elsewhere").global_step == 8
    assert not Path("runs").exists()


@pytest.mark.filterwarnings("ignore::lightning_cfg.LightningCfgWarning")
def test_fit_exported_config_requires_secret_and_keeps_language(program, get_error_message):
    program("fit", "-c", "run.yaml")
    assert "Pass runs/en/last.ckpt" in get_error_message("test -c run.yaml --ckpt_path runs/en")
    program("export", "runs/en", "-o", "again.yaml")
    again = "fit -c again.yaml --checkpoint.dir runs/again"
    assert "omits this secret" in get_error_message(again)
    again += " --model.note.password given"
    assert "again.yaml are already resolved" in get_error_message(f"{again} --language de")
    assert program(*again.split()).status == 0
