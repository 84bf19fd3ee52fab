import pytest

import lightning_cfg as lc
from lightning_cfg.config.dialect import dump_yaml
from tests.cli.support import build_cli, get_exit_message, write_base_config, write_child_config
from tests.config.support import write_files

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


@pytest.fixture(autouse=True)
def base_config():
    write_base_config()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("langauge: de", [], "run.yaml:2: nothing uses the key 'langauge'. Did you mean 'language'?"),
        ("trianer: {max_epochs: 2}", [], "Did you mean 'trainer'?"),
        ("rates: 1", [], "Did you mean 'rate'?"),
        ("seed: 1", [], "Did you mean 'seed_everything'?"),
        ("", ["--langauge", "de"], "Nothing uses --langauge"),
        ("_paths: {root: a}", ["--_paths.rot", "b"], "Nothing uses --_paths.rot"),
        ("", ["--checkpoint.dri", "new"], "Nothing uses --checkpoint.dri. Did you mean 'dir'"),
        ("", ["--language"], "--language needs a value"),
        ("", ["stray"], "stray"),
        ("", ["--config", "absent.yaml"], "absent.yaml does not exist"),
        ("rate: ${raet}", [], "run.yaml:2: rate: ${raet} names no key"),
        ("trainer: {max_epochs: many}", [], "run.yaml:2: "),
        ("model:\n  init_args:\n    rl: 1", [], "run.yaml:4: "),
        ("", ["--trainer.max_epocs", "1"], "--trainer.max_epocs: "),
    ],
)
def test_config_cli_invalid_input_exits_with_message(capsys, text, flags, message):
    write_child_config(text)
    assert message in get_exit_message(capsys, *flags)


def test_config_cli_flag_for_resolved_placeholder_exits(capsys):
    write_files("resolved.yaml", dump_yaml(lc.load_yaml("configs/run.yaml")))
    write_files("configs/run.yaml", "extends: ../resolved.yaml")
    assert build_cli("--model.lr", "1").model.lr == 1
    assert "already resolved" in get_exit_message(capsys, "--language", "de")


def test_config_cli_redacted_argument_requires_flag(capsys):
    write_files("resolved.yaml", "model: {init_args: {name: <redacted>}}")
    assert "resolved.yaml:1: the snapshot omits this secret" in get_exit_message(
        capsys, "-c", "resolved.yaml"
    )
    assert build_cli("-c", "resolved.yaml", "--model.name", "given").model.name == "given"


def test_config_cli_type_error_omits_other_values(capsys):
    message = get_exit_message(capsys, "--model.note", "hunter2", "--model.sizes", "wide")
    assert "--model.sizes: " in message
    assert "hunter2" not in message


def test_config_cli_unused_key_warns():
    write_child_config("comment: hello")
    with pytest.warns(lc.LightningCfgWarning, match=r"Nothing uses 'comment' \(configs/run.yaml:2\)"):
        build_cli()
    write_child_config("_comment: hello\nshared: &shared {note: 1}\nmodel: {init_args: {<<: *shared, lr: 1}}")
    assert build_cli().model.note == 1
