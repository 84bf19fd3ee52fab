import json
import sys
from pathlib import Path

import pytest
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import ConfigError
from tests.cli.models import Data, DerivedScaleModel, LossSettings, Model, Pooling, UnsavedModel
from tests.cli.support import MODELS, TRAINER_SETTINGS, run_cli, write_base_config, write_child_config
from tests.config.support import write_files
from tests.support import assert_equal_tensors, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")

LAST = "--ckpt_path=run/last.ckpt"


def run_subcommand(subcommand, *flags, model_class=UnsavedModel, cli=lc.ConfigCLI, directory="run"):
    settings = ["--trainer", TRAINER_SETTINGS, *(["--checkpoint.dir", directory] if directory else [])]
    parser_kwargs = {"exit_on_error": False}
    return cli(model_class, Data, args=[subcommand, *settings, *flags], parser_kwargs=parser_kwargs).model


def fit_without_cli(model, *, has_record):
    trainer = make_trainer(*([lc.Snapshot()] if has_record else []), enable_checkpointing=False)
    trainer.fit(model, make_loader())
    trainer.save_checkpoint("run/last.ckpt")


def get_arguments(model):
    names = ["scale", "weights", "options", "pooling", "vocabulary", "loss"]
    return [tuple(model.kernel), *(getattr(model, name) for name in names)]


def test_evaluation_model_without_hyperparameters_uses_recorded_arguments():
    flags = ["--model.scale=5", "--model.weights={a: 0.5}", "--model.options={k: [1, no-op], 2: null}"]
    flags += [
        "--model.kernel=[1, 5]",
        "--model.pooling=MAX",
        "--model.vocabulary=v.txt",
        "--model.loss.margin=2",
    ]
    trained = run_subcommand("fit", *flags)
    model = run_subcommand("validate", LAST)
    assert get_arguments(model) == get_arguments(trained)
    assert (model.scale, model.pooling, model.loss) == (5, Pooling.MAX, LossSettings(1, 2))
    model = run_subcommand("validate", LAST, "--model.scale=2", "--model.loss.weight=3")
    assert (model.scale, model.weights, model.loss) == (2, {"a": 0.5}, LossSettings(3, 2))


def test_evaluation_run_without_cli_uses_recipe():
    trained = UnsavedModel(
        2.0, {"a": 0.5}, {"k": [1]}, (1, 5), Pooling.MAX, Path("v.txt"), LossSettings(2, 3)
    )
    fit_without_cli(trained, has_record=True)
    assert get_arguments(run_subcommand("validate", LAST)) == get_arguments(trained)


@pytest.mark.parametrize("name", [f"{MODELS}.UnsavedModel", "UnsavedModel"])
def test_evaluation_nested_class_uses_recorded_arguments(name):
    inner = {"class_path": f"{MODELS}.Block", "init_args": {"gain": 3}}
    layers = [{"class_path": "Block", "init_args": {"gain": 2, "inner": inner}}]
    run_subcommand(
        "fit", "--model", name, "--model.scale=4", f"--model.layers={json.dumps(layers)}", model_class=None
    )
    given = "--model.layers=[{class_path: Block, init_args: {inner: Block}}]"
    model = run_subcommand("validate", LAST, "--model", name, given, model_class=None)
    assert (model.scale, model.layers[0].gain, model.layers[0].inner.gain) == (4, 2, 3)


@pytest.mark.parametrize(
    "flag",
    [
        "--model.activation=torch.nn.Tanh",
        f"--model.layers=[{MODELS}.Block]",
        "--model.password=hunter2hunter2",
    ],
)
def test_evaluation_code_or_secret_argument_requires_flag(flag):
    run_subcommand("fit", flag)
    name = flag[2:].partition("=")[0]
    with pytest.raises(ConfigError, match=f"Cannot determine {name} from run/last.ckpt.*Pass --{name}, or"):
        run_subcommand("validate", LAST)
    assert isinstance(run_subcommand("validate", LAST, flag), UnsavedModel)


@pytest.mark.parametrize("has_record", [True, False])
def test_evaluation_unrecorded_argument_requires_flag(has_record):
    fit_without_cli(DerivedScaleModel(5), has_record=has_record)
    with pytest.raises(ConfigError, match=r"Cannot determine model.scale from"):
        run_subcommand("validate", LAST, model_class=DerivedScaleModel)
    assert run_subcommand("validate", LAST, "--model.scale=5", model_class=DerivedScaleModel).lr == 0.05


@pytest.mark.parametrize(
    "note",
    [
        {"class_path": "marker.Class"},
        [{"a": {"class_path": "marker.Class"}}],
        '{"class_\\u0070ath": "marker.Class"}',
        nn.ReLU,
    ],
)
def test_evaluation_hyperparameter_naming_code_imports_nothing(note, monkeypatch):
    monkeypatch.syspath_prepend(write_files("marker.py", "class Class: pass").parent.absolute())
    fit_without_cli(Model(lr=0.25, name="old", sizes=[3], note=note), has_record=False)
    flags = [LAST, "--model.name=new", "--model.backbone=null"]
    with pytest.raises(ConfigError, match=r"Cannot determine model.note from"):
        run_subcommand("test", *flags, model_class=Model)
    model = run_subcommand("test", *flags, "--model.note=null", model_class=Model)
    assert (model.lr, model.name, model.sizes, model.note) == (0.25, "new", [3], None)
    assert "marker" not in sys.modules


def test_evaluation_any_checkpoint_name_uses_recorded_arguments():
    write_base_config()
    write_child_config("checkpoint: {monitor: val_loss}")
    run_cli("fit", "--model.sizes", "[3]", "--model.norm", "no", "--model.note", "{a: [1]}")
    for checkpoint in ["last", "best", Path("ck/en/last.ckpt").absolute().as_uri()]:
        model = run_cli("test", "--ckpt_path", checkpoint).model
        assert (model.sizes, model.hparams.norm, model.note) == ([3], "no", {"a": [1]})


def test_evaluation_last_in_default_directory_requires_path_if_arguments_differ():
    run_subcommand("fit", "--model.scale=5", directory=None)
    with pytest.raises(
        ConfigError, match=r"model.scale would be 1.0.*with 5.0. Pass --ckpt_path .*last.ckpt"
    ):
        run_subcommand("validate", "--ckpt_path=last", directory=None)
    assert run_subcommand("validate", "--ckpt_path=last", "--model.scale=5", directory=None).scale == 5


def test_evaluation_linked_argument_requires_its_source():
    class LinkingCLI(lc.ConfigCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.root", "model.options")

    run_subcommand("fit", "--data.root=other", cli=LinkingCLI)
    with pytest.raises(ConfigError, match=r"model.options would be 'data'.*with 'other'. Pass --data.root"):
        run_subcommand("validate", LAST, cli=LinkingCLI)
    assert run_subcommand("validate", LAST, "--data.root=third", cli=LinkingCLI).options == "third"


def test_evaluation_file_value_differs_from_checkpoint_warns():
    write_files("run.yaml", "model: {scale: 2}")
    run_subcommand("fit", "-c", "run.yaml", "--model.scale=5")
    with pytest.warns(lc.LightningCfgWarning, match=r"model.scale is 2 \(run.yaml:1\), but was 5"):
        assert run_subcommand("validate", LAST, "-c", "run.yaml").scale == 2


def test_evaluation_versioned_directory_loads_version_of_same_config():
    flags = {scale: ["--checkpoint.if_exists=version", f"--model.scale={scale}"] for scale in (2, 3)}
    trained = {scale: run_subcommand("fit", *flags[scale]) for scale in flags}
    for scale in flags:
        model = run_subcommand("validate", "--ckpt_path=last", *flags[scale])
        assert_equal_tensors(model.state_dict(), trained[scale].state_dict())
    assert run_subcommand("validate", "--ckpt_path=run/version_1/last.ckpt").scale == 3
