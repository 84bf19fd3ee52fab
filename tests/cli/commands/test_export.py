import ast
import runpy
import shutil
import sys
from pathlib import Path

import fiddle as fdl
import pytest
import torch
from fiddle.experimental import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import lightning_cfg as lc
from lightning_cfg.graph.redaction.redactor import redact_secrets
from tests.reporting.example_runs import (
    MARKUP,
    PASSWORD,
    Data,
    HyperparameterModel,
    TiedModel,
    corrupt_weight,
    save_config,
    save_run,
)
from tests.support import Regressor, assert_equal_tensors, make_trainer

CONFIG = {
    "model": {
        "class_path": "tests.support.Regressor",
        "init_args": {
            "backbone": {"_target_": "torch.nn.Linear", "_args_": [4, 8], "bias": False},
            "lr": 1e-5,
        },
    },
    "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5}},
    "activation": {"_target_": "torch.nn.Tanh", "_call_": False},
    "dtype": {"_target_": "torch.float16", "_call_": False},
    "pair": {"_target_": "builtins.tuple", "_args_": [[1]]},
    "odd": {1: float("inf"), "text": MARKUP + "'''\"\n\\"},
}


def load_exported_config(program, run, format_name, *options):
    name = {"fiddle": "out.json", "python": "out.py"}[format_name]
    result = program("export", run, "-o", name, "--force", *options)
    assert result.status == 0, result.err
    if format_name == "python":
        return runpy.run_path(name)["config"]()
    return serialization.load_json(Path(name).read_text())


def test_export_yaml_reloads_without_secrets(runs, program):
    assert program("export", "runs/base", "-o", "again.yaml").status == 0
    assert lc.load_yaml("again.yaml") == lc.load_yaml("base.yaml")
    result = program("export", "runs/wide")
    assert PASSWORD not in result.out and "Fill in each <redacted>" in result.err


@pytest.mark.parametrize("format_name", ["fiddle", "python"])
def test_export_fiddle_builds_configured_objects(program, format_name):
    config = load_exported_config(program, save_config("a.ckpt", CONFIG), format_name)
    assert type(config["model"]) is fdl.Config and config["model"].lr == 1e-5
    built = fdl.build(config)
    backbone = built["model"].backbone
    assert (backbone.weight.shape, backbone.bias) == ((8, 4), None)
    assert built["optimizer"](backbone.parameters()).defaults["lr"] == 0.5
    assert built["dtype"] is torch.float16
    assert (built["activation"], built["pair"], built["odd"]) == (nn.Tanh, (1,), CONFIG["odd"])


@pytest.mark.parametrize("format_name", ["fiddle", "python"])
def test_export_recipe_builds_trainer_and_qualifies_names(program, format_name):
    save_run(
        "a.ckpt",
        HyperparameterModel(),
        config={"data": {"class_path": "Data", "init_args": {"batch_size": 2}}},
    )
    assert fdl.build(load_exported_config(program, "a.ckpt", format_name))["data"].hparams.batch_size == 2
    built = fdl.build(load_exported_config(program, "a.ckpt", format_name, "--recipe"))
    assert (type(built["model"]), built["trainer"].max_epochs) == (HyperparameterModel, 0)
    rejected = program("export", save_run("b.ckpt"), "--recipe", "--format", format_name)
    assert "model.backbone holds the state of an object" in rejected.err


@pytest.mark.parametrize("format_name", ["yaml", "fiddle", "python"])
def test_export_config_imports_no_named_module(program, monkeypatch, format_name):
    Path("named_by_the_file.py").write_text("class Thing: pass\n")
    monkeypatch.syspath_prepend(".")
    save_config("a.ckpt", {"model": {"class_path": "named_by_the_file.Thing"}})
    assert "named_by_the_file" in program("export", "a.ckpt", "--format", format_name).out
    assert "named_by_the_file" not in sys.modules


@pytest.mark.parametrize(
    "name", ["os.system('x')", "a.b\nimport c", "a.b\n", "a.class.C", "fdl.build", "Bare", "a..b", "\uff41.b"]
)
def test_export_python_invalid_dotted_name_fails(program, name):
    result = program("export", save_config("a.ckpt", {"m": {"_target_": name}}), "--format", "python")
    assert (result.status, result.out) == (2, "") and "m names" in result.err


@given(st.dictionaries(st.text(max_size=8) | st.sampled_from(["class", "a=print(1),b"]), st.text(max_size=8)))
@settings(max_examples=40)
def test_export_python_arbitrary_text_stays_literal(program, arguments):
    save_config("a.ckpt", {"m": {"class_path": "builtins.dict", "init_args": arguments}})
    module = ast.parse(program("export", "a.ckpt", "--format", "python").out)
    (call,) = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    actual = {}
    for keyword in call.keywords:
        value = ast.literal_eval(keyword.value)
        actual |= {keyword.arg: value} if keyword.arg else value
    assert actual == redact_secrets(arguments)


def test_export_safetensors_tied_weights_load_strictly(runs, program):
    assert program("export", "runs/base", "-o", "weights/model.safetensors").status == 0
    weights, expected = (
        load_file("weights/model.safetensors"),
        torch.load("runs/base/last.ckpt")["state_dict"],
    )
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=0)
    TiedModel(48, 6, 0).load_state_dict(weights)
    program("export", "runs/base", "-o", "part.safetensors", "--match", "class:BatchNorm1d")
    assert set(load_file("part.safetensors")) == {key for key in expected if key.startswith("backbone.1.")}


def test_export_safetensors_any_layout_round_trips(program):
    base = torch.arange(12.0).view(3, 4)
    weights = {
        "flag": torch.tensor([True]),
        "_orig_mod.turned": base.t(),
        "part": base[1:],
        "repeated": base[0].expand(2, 4),
        "short": base.bfloat16(),
        "one": torch.tensor(3),
        "none": torch.ones(0, 2),
    }
    torch.save(weights, "a.pt")
    assert program("export", "a.pt", "-o", "a.safetensors").status == 0
    expected = {name.removeprefix("_orig_mod."): tensor for name, tensor in weights.items()}
    torch.testing.assert_close(load_file("a.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("value", [{"calls": 3}, torch.ones(2, device="meta")])
def test_export_safetensors_unsupported_value_writes_no_file(program, value):
    torch.save({"state_dict": {"w": torch.ones(2), "odd": value}}, "a.ckpt")
    result = program("export", "a.ckpt", "-o", "a.safetensors")
    assert result.status == 2 and "odd" in result.err
    assert [path.name for path in Path().iterdir()] == ["a.ckpt"]


def test_export_safetensors_float4_round_trips(program):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3)
    torch.save({"packed": packed.view(torch.float4_e2m1fn_x2), "bias": torch.ones(1)}, "a.pt")
    assert program("export", "a.pt", "-o", "a.safetensors").status == 0
    exported = load_file("a.safetensors")["packed"]
    assert exported.dtype == torch.float4_e2m1fn_x2 and torch.equal(exported.view(torch.uint8), packed)


def test_export_checkpoint_incremental_run_loads_in_plain_lightning(program):
    model = Regressor(nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 8)))
    checkpoint = lc.PoolCheckpoint(dirpath="run", incremental=True)
    make_trainer(lc.Snapshot(), lc.Freeze("backbone"), checkpoint, max_epochs=2).fit(model, Data())
    assert program("export", "run", "-o", "full.ckpt").status == 0
    assert Path("run/last.ckpt").stat().st_size < Path("full.ckpt").stat().st_size / 2
    assert [run["run"] for run in program("ls", "run", "--json").json] == ["."]
    assert program("verify", "run").status == 0
    shutil.rmtree("run")
    backbone = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 8))
    loaded = Regressor.load_from_checkpoint("full.ckpt", backbone=backbone)
    assert_equal_tensors(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("output", ["out.ckpt", "out.safetensors"])
def test_export_corrupt_tensor_fails_and_writes_no_file(runs, program, output):
    corrupt_weight("runs/base/last.ckpt", "backbone.0.weight")
    result = program("export", "runs/base", "-o", output)
    assert result.status == 2 and "backbone.0.weight" in result.err and not Path(output).exists()
