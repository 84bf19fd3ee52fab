import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import lightning_cfg as lc
from lightning_cfg.config.nodes import Origin
from lightning_cfg.errors import ConfigError
from lightning_cfg.integration.command_line import get_cli_arguments
from tests.cli.models import Backbone, Data, Model
from tests.cli.support import (
    MODELS,
    build_cli,
    get_exit_message,
    run_cli,
    write_base_config,
    write_child_config,
)
from tests.config.support import write_files
from tests.support import assert_equal_tensors, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


@pytest.fixture(autouse=True)
def base_config():
    write_base_config()


def get_callback_names(cli):
    return [type(callback).__name__ for callback in cli.trainer.callbacks]


def test_config_cli_every_subcommand_uses_language():
    cli = run_cli("fit", "--language", "no")
    assert (cli.datamodule.language, cli.datamodule.root, cli.model.name) == ("no", "data/no", "no-0.01")
    assert cli.trainer.global_step == 4
    assert Path("ck/no/last.ckpt").is_file()
    assert cli.run_config.origins["data.init_args.root"] == Origin(
        "configs/base.yaml", 14, "data/${language}"
    )
    for subcommand in ["validate", "test", "predict"]:
        other = run_cli(subcommand, "--language=no", "--ckpt_path", "${checkpoint.dir}/last.ckpt")
        assert_equal_tensors(other.model.state_dict(), cli.model.state_dict())


@pytest.mark.parametrize("position", [0, 1, 3])
def test_config_cli_flag_in_any_position_precedes_resolution(position):
    arguments = ["validate", "-c", "configs/run.yaml"]
    arguments[position:position] = ["--language", "test", "--model.lr", "1e-3"]
    assert lc.ConfigCLI(args=arguments).model.name == "test-0.001"


def test_config_cli_declared_class_takes_direct_arguments():
    write_files(
        "configs/run.yaml",
        "language: de\nmodel: {name: '${language}-${model.lr}', lr: 1}\ntrainer.max_epochs: 7",
    )
    cli = build_cli("--model.lr", "0.5", "--trainer.max_epochs=8", model_class=Model, datamodule_class=Data)
    assert (cli.model.name, cli.trainer.max_epochs) == ("de-0.5", 8)
    arguments = get_cli_arguments(cli.trainer)
    assert arguments["model"]["class_path"] == f"{MODELS}.Model"
    assert arguments["model"]["init_args"]["lr"] == 0.5
    assert arguments["data"] == {
        "class_path": f"{MODELS}.Data",
        "init_args": {"language": "en", "root": "data"},
    }


def test_config_cli_short_forms_are_expanded():
    cli = build_cli(
        *["--model.backbone.dropout", "0.5", "--model.sizes+=2"],
        *["--optimizer.lr", "0.3", "--optimizer", "SGD"],
        *["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val_loss"],
        *["--trainer.callbacks+=Timer", "--trainer.callbacks.duration", "00:12:00:00"],
    )
    assert (cli.model.backbone[1].p, cli.model.sizes) == (0.5, [1, 2])
    assert (type(optimizer := cli.model.configure_optimizers()), optimizer.defaults["lr"]) == (
        torch.optim.SGD,
        0.3,
    )
    assert get_callback_names(cli)[:2] == ["EarlyStopping", "Timer"]


@pytest.mark.parametrize("text", ["1.10", "010", "no", "12:00:00", "a: b"])
def test_config_cli_string_parameter_keeps_spelling(text):
    assert build_cli("--model.name", text).model.name == text


def test_config_cli_untyped_parameter_is_parsed_once():
    write_child_config("model: {init_args: {note: {a: 'no', b: 12:00:00, c: '\\${x}', 1: 1e-3}}}")
    assert build_cli().model.note == {"a": "no", "b": "12:00:00", "c": "${x}", 1: 0.001}


def test_config_cli_environment_variable_gives_number():
    write_child_config("rate: ${oc.env:RATE,2e-3}")
    assert build_cli().model.lr == 0.002


def test_config_cli_several_files_merge_in_order():
    write_files("configs/parts/model.yaml", "init_args: {note: '${language}'}")
    write_files("second.yaml", "model: configs/parts/model.yaml")
    write_files("defaults.yaml", "language: fr\nseed_everything: 5")
    cli = build_cli(
        "-c", "second.yaml", "-c", '{"rate": 3}', parser_kwargs={"default_config_files": ["defaults.yaml"]}
    )
    assert (cli.model.note, cli.model.lr, cli.config.seed_everything) == ("en", 3, 5)


def test_config_cli_config_before_subcommand_selects_section():
    write_child_config("fit: {rate: 1}\nvalidate: {rate: 2}")
    assert lc.ConfigCLI(args=["--config", "configs/run.yaml", "validate"]).model.lr == 2


def test_config_cli_mapping_arguments_are_accepted():
    cli = lc.ConfigCLI(args={"validate": lc.load_yaml("configs/run.yaml")})
    assert (cli.subcommand, cli.model.name) == ("validate", "en-0.01")


def test_config_cli_subclass_arguments_are_recorded():
    class CustomCLI(lc.ConfigCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--loud", action="store_true")
            parser.add_argument("--tags", nargs="+")
            parser.add_argument("-o", "--owner", type=str)
            parser.link_arguments("owner", "model.init_args.note")

    cli = build_cli("--tags", "a", "b", "--loud", "-o", "me", cli=CustomCLI)
    assert cli.model.note == "me"
    assert [cli.run_config.values[key] for key in ("loud", "tags", "owner")] == [True, ["a", "b"], "me"]


def test_config_cli_section_file_appends_and_null_clears():
    write_files("configs/trainer.yaml", "callbacks+: [Timer]")
    write_child_config("trainer: {callbacks: [DeviceStatsMonitor]}")
    assert get_callback_names(build_cli("--trainer", "configs/trainer.yaml"))[:2] == [
        "DeviceStatsMonitor",
        "Timer",
    ]
    write_child_config("trainer: null\nmodel: {init_args: null}")
    cli = build_cli()
    assert (cli.trainer.max_epochs, cli.model.lr) == (None, 0.05)


@pytest.mark.parametrize(("flag", "kept"), [("--trainer.callbacks+", True), ("--trainer.callbacks", False)])
def test_config_cli_default_file_callbacks_are_kept_only_by_appending(flag, kept):
    write_files("defaults.yaml", "trainer: {callbacks: [Timer]}")
    defaults = {"default_config_files": ["defaults.yaml"]}
    cli = run_cli("fit", f"{flag}=[LambdaCallback]", parser_kwargs={"fit": defaults})
    recorded = [callback["_target_"] for callback in lc.read_snapshot("ck/en").recipe["trainer"]["callbacks"]]
    for names in (get_callback_names(cli), [name.rpartition(".")[2] for name in recorded]):
        assert ("Timer" in names, "LambdaCallback" in names) == (kept, True)


def test_config_cli_missing_subcommand_exits(capsys):
    assert "Name a subcommand" in get_exit_message(
        capsys, action=lambda: lc.ConfigCLI(args=["--language", "de"])
    )


def test_config_cli_listed_callback_replaces_default():
    write_child_config(
        "freeze: {match: backbone}\ntrainer: {callbacks: [{class_path: lightning_cfg.ParamAudit}]}"
    )
    cli = run_cli("fit", trainer_defaults={"callbacks": [EarlyStopping("val_loss")]})
    assert sorted(get_callback_names(cli)) == sorted(
        ["ParamAudit", "Freeze", "Hardware", "Snapshot", "ResumeGuard", "PoolCheckpoint", "EarlyStopping"]
    )
    assert [parameter.requires_grad for parameter in cli.model.parameters()] == [False, False, True, True]


@pytest.mark.parametrize(
    ("section", "callback"),
    [("freeze: {match: backbone}", lc.Freeze("head")), ("hardware: {expect: cpu}", lc.Hardware())],
)
def test_config_cli_section_beside_listed_callback_raises(section, callback):
    write_child_config(section)
    with pytest.raises(ConfigError, match=f"lists a {type(callback).__name__} callback. Keep one"):
        build_cli(trainer_defaults={"callbacks": callback})


def test_config_cli_hardware_flag_configures_callback():
    callbacks = build_cli("--hardware.expect", "cpu").trainer.callbacks
    (hardware,) = [callback for callback in callbacks if isinstance(callback, lc.Hardware)]
    assert hardware.get_constructor_arguments()["expect"] == "cpu"


def test_config_cli_frozendict_arguments_are_accepted():
    cli = lc.ConfigCLI(args=frozendict(validate=frozendict(lc.load_yaml("configs/run.yaml"))))
    assert cli.model.name == "en-0.01"


def test_config_cli_dotted_pool_names_accepts_flags():
    write_child_config("pool_names: {pool: pretrain.sets}")
    cli = build_cli("--pretrain.sets", "[b, a]")
    assert cli.run_config.values["checkpoint"]["dir"] == "ck/multi_a-b"


def test_config_cli_own_or_disabled_checkpointing_omits_pool_checkpoint():
    assert not build_cli(trainer_defaults={"enable_checkpointing": False}).trainer.checkpoint_callbacks
    cli = build_cli("--checkpoint", "null", "--trainer.callbacks", "[ModelCheckpoint]")
    assert list(map(type, cli.trainer.checkpoint_callbacks)) == [ModelCheckpoint]


def test_config_cli_cleared_pool_uses_language_directory():
    write_files("configs/pooled.yaml", "extends: base.yaml\npretrain_languages: [no, de]")
    for text, directory in [("", "multi_de-no"), ("pretrain_languages: null", "en")]:
        write_files("configs/run.yaml", f"extends: pooled.yaml\n{text}")
        assert Path(build_cli().trainer.checkpoint_callback.dirpath) == Path("ck", directory).absolute()


def test_config_cli_automatic_devices_selects_hardware(monkeypatch):
    launch = {
        "TORCHELASTIC_RUN_ID": "1",
        "WORLD_SIZE": "4",
        "LOCAL_WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
    }
    assert build_cli("--trainer.devices", "2").trainer.num_devices == 2
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    trainer = build_cli("--trainer.accelerator", "auto").trainer
    assert (trainer.num_devices, trainer.num_nodes) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "validate"),
        (["fit", "-h"], "--trainer.max_epochs"),
        (["fit", "--model.help", f"{MODELS}.Model"], "lr"),
    ],
)
def test_config_cli_help_flag_prints_help(capsys, arguments, expected):
    with pytest.raises(SystemExit) as exit_info:
        lc.ConfigCLI(args=arguments)
    assert not exit_info.value.code
    assert expected in capsys.readouterr().out


def test_config_cli_print_config_output_runs(capsys):
    with pytest.raises(SystemExit):
        run_cli("fit", "--print_config", "--language", "no", "--model.note", "\\${x}")
    printed = lc.load_yaml(write_files("configs/run.yaml", capsys.readouterr().out))
    assert (printed["checkpoint"], printed["trainer"]["min_epochs"]) == ({"dir": "ck/no"}, None)
    cli = run_cli("validate")
    assert (cli.datamodule.language, cli.model.note) == ("no", "${x}")


def test_config_cli_snapshot_config_trains_same_weights(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "123")
    write_child_config("freeze: {match: head}")
    first = run_cli("fit", "--language", "no", "--model.lr", "0.2", "--model.note", "\\${x}")
    monkeypatch.delenv("PL_GLOBAL_SEED")
    shutil.rmtree("configs")
    (snapshot,) = Path("ck/no/snapshots").glob("*/resolved.yaml")
    rerun = lc.ConfigCLI(args=["fit", "--config", snapshot, "--checkpoint.dir", "ck/again"])
    assert_equal_tensors(rerun.model.state_dict(), first.model.state_dict())
    assert rerun.model.note == "${x}"
    assert Path("ck/again/last.ckpt").is_file()


@pytest.mark.parametrize("checkpoint", ["last", "ck/en/last.ckpt"])
def test_config_cli_resume_uses_current_arguments(checkpoint):
    options = {"save_config_callback": L.pytorch.cli.SaveConfigCallback}
    run_cli("fit", "--model.name", "old", **options)
    cli = run_cli(
        "fit", "--model.name", "new", "--trainer.max_epochs", "2", "--ckpt_path", checkpoint, **options
    )
    assert (cli.trainer.global_step, cli.model.name) == (8, "new")
    assert Path(cli.trainer.ckpt_path).name == "last.ckpt"
    assert get_cli_arguments(cli.trainer)["model"]["init_args"]["name"] == "new"


def test_config_cli_resume_with_object_hyperparameters_succeeds():
    trainer = make_trainer(enable_checkpointing=False)
    trainer.fit(Model(Backbone(), note=Path("a")), make_loader())
    trainer.save_checkpoint("old.ckpt")
    flags = [
        "--ckpt_path",
        "old.ckpt",
        "--trainer.max_epochs",
        "2",
        "--trainer.enable_checkpointing",
        "false",
    ]
    assert run_cli("fit", *flags).trainer.global_step == 8
