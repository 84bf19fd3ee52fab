"""The files that each release wrote give the outputs that it recorded."""

import json
import re
from pathlib import Path

import fiddle
import pytest
import torch
from fiddle.experimental import serialization

import lightning_cfg as lc
from tests.compatibility.scenarios import (
    COMMANDS,
    FIXTURE_DIRECTORY,
    INPUTS,
    RUN_DIRECTORIES,
    SINGLE_PROCESS_SCENARIOS,
    fit_incremental,
    get_weights,
    run_json_command,
    summarize_fit,
)
from tests.compatibility.stored_models import Options, Regressor, make_values
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*(dataset|api_key):lightning_cfg.LightningCfgWarning")


def assert_recorded(actual, expected, path="result"):
    """Assert that JSON data equals the recorded data. A mapping may have gained keys.

    Floats have a tolerance, since the kernels that compute them depend on the CPU and the torch version.
    """
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), path
        for key, value in expected.items():
            assert_recorded(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), (path, actual, expected)
        for index, value in enumerate(expected):
            assert_recorded(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6), path
    else:
        assert actual == expected, path


def assert_saved_model(model, expected):
    assert get_weights(model) == expected["weights"]
    assert_recorded(model.eval()(INPUTS).tolist(), expected["outputs"])


def assert_resumed_fit(summary, expected):
    del expected["outputs"]
    assert summary["ranking"].keys() == expected["ranking"].keys()
    assert_recorded(summary, expected)


@pytest.mark.parametrize("scenario", RUN_DIRECTORIES)
def test_load_stored_run_returns_saved_model(read_expected, scenario):
    model, expected = lc.load(RUN_DIRECTORIES[scenario]), read_expected(f"{scenario}.saved")
    assert_saved_model(model, expected)
    assert [name for name, value in model.named_parameters() if not value.requires_grad] == expected["frozen"]


def test_load_stored_run_restores_attributes(read_expected):
    with pytest.warns(lc.LightningCfgWarning, match="dataset.*api_key"):
        model = lc.load(RUN_DIRECTORIES["pool"])
    assert model.tied.weight is model.backbone[4].weight
    assert model.cache_path == Path("cache/features")
    assert model.options == Options(Path("data/vocabulary.txt"))
    assert model.hparams == {"lr": 0.05, "output_size": 1, "data_path": Path("data/train")}
    assert model.api_key == "<redacted>"
    assert not hasattr(model, "dataset")
    assert (model.backbone[2].first(1), model.backbone[2].second(1)) == (3, 5)


def test_load_into_stored_run_returns_saved_model(read_expected):
    assert_saved_model(lc.load(RUN_DIRECTORIES["pool"], into=Regressor()), read_expected("pool.saved"))


def test_warm_start_stored_run_copies_all_weights(read_expected):
    lc.warm_start(model := Regressor(), f"{RUN_DIRECTORIES['pool']}/last.ckpt")
    assert_saved_model(model, read_expected("pool.saved"))


def test_unfreeze_stored_freeze_state_needs_no_force(read_expected):
    model = lc.load(RUN_DIRECTORIES["freeze_schedule"])
    lc.unfreeze(model)
    assert lc.count_params(model).frozen == 0
    assert model.backbone[1].track_running_stats


@pytest.mark.parametrize("command", COMMANDS)
def test_command_stored_runs_prints_recorded_data(read_expected, command):
    assert_recorded(run_json_command(command), read_expected("commands")[command])


@pytest.mark.parametrize("scenario", RUN_DIRECTORIES)
def test_render_report_stored_run_names_model_class(read_expected, scenario):
    records = [lc.read_snapshot(RUN_DIRECTORIES[name]) for name in (scenario, "pool")]
    assert "Regressor" in lc.render_report(*records)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("scenario", SINGLE_PROCESS_SCENARIOS)
def test_resume_stored_run_ends_in_recorded_state(read_expected, scenario, strict):
    trainer = SINGLE_PROCESS_SCENARIOS[scenario](resume=True, strict=strict)
    assert_resumed_fit(summarize_fit(trainer), read_expected(f"{scenario}.resumed"))
    assert_saved_model(
        lc.load(RUN_DIRECTORIES[scenario]),
        {
            "weights": get_weights(trainer.lightning_module),
            "outputs": trainer.lightning_module.eval()(INPUTS).tolist(),
        },
    )


def test_resume_stored_run_keeps_history(read_expected):
    history = lc.read_snapshot(RUN_DIRECTORIES["pool"]).section("resume")["history"]
    assert {"path": "optimizer.lr", "old": 0.1, "new": 0.05, "accepted": True} in history[0]["changes"]
    SINGLE_PROCESS_SCENARIOS["pool"](resume=True)
    assert lc.read_snapshot(RUN_DIRECTORIES["pool"]).section("resume")["history"][:1] == history


@pytest.mark.parametrize("read_expected", ["format_2/python_3.15"], indirect=True)
def test_resume_stored_incremental_run_equals_uninterrupted_run(read_expected):
    assert list(Path("incremental/tensor_store").iterdir())
    assert lc.verify_checkpoint("incremental").has_checksums
    assert get_weights(lc.load("incremental")) == read_expected("incremental.saved")["weights"]
    trainer = fit_incremental(12)
    assert trainer.ckpt_path.endswith("last.ckpt")
    assert_recorded(summarize_fit(trainer), read_expected("incremental.resumed"))


@pytest.mark.slow
def test_resume_stored_sharded_run_ends_in_recorded_state(read_expected):
    run_python("-m", "tests.compatibility.resume_sharded")
    assert_resumed_fit(json.loads(Path("resumed.json").read_text()), read_expected("sharded.resumed"))


def test_from_yaml_stored_values_returns_equal_values(read_expected):
    values, expected = lc.from_yaml("objects/values.yaml"), make_values()
    assert values == expected
    assert list(map(type, values.values())) == list(map(type, expected.values()))


def test_from_yaml_stored_model_returns_saved_model(read_expected):
    assert_saved_model(lc.from_yaml("objects/model.yaml"), read_expected("pool.saved"))


@pytest.mark.parametrize("scenario", RUN_DIRECTORIES)
def test_snapshot_files_stored_run_build_model_structure(read_expected, scenario):
    directory = Path(RUN_DIRECTORIES[scenario], "snapshots/0")
    weights = read_expected(f"{scenario}.saved")["weights"]
    config = serialization.load_json((directory / "model.fiddle.json").read_text())
    for model in (lc.from_yaml(directory / "model.yaml"), fiddle.build(config)):
        assert {name: tensor.shape for name, tensor in model.state_dict().items()} == {
            name: torch.tensor(values).shape for name, values in weights.items()
        }
        assert (model.backbone[2 if scenario != "sharded" else 1].second(1)) == 5


@pytest.mark.parametrize("scenario", SINGLE_PROCESS_SCENARIOS)
def test_recipe_stored_run_builds_model_and_callbacks(read_expected, scenario):
    path = Path(RUN_DIRECTORIES[scenario], "snapshots/0/recipe.fiddle.json")
    recipe = serialization.load_json(path.read_text())
    model, trainer = fiddle.build((recipe["model"], recipe["trainer"]))
    assert Path(model.hparams.data_path) == Path("data/train")
    assert {lc.Snapshot, lc.PoolCheckpoint, lc.ResumeGuard} <= set(map(type, trainer.callbacks))


def test_load_yaml_stored_resolved_config_equals_recorded_config(read_expected):
    directory = RUN_DIRECTORIES["freeze_schedule"]
    assert lc.load_yaml(f"{directory}/snapshots/0/resolved.yaml") == lc.read_snapshot(directory).config


def test_stored_files_contain_no_machine_path():
    paths = [path for path in FIXTURE_DIRECTORY.glob("format_*/**/*") if path.is_file()]
    assert len(paths) > 100
    pattern = re.compile(rb"/(home|opt|root|tmp|usr|Users|work)/")
    assert [path for path in paths if pattern.search(path.read_bytes())] == []
