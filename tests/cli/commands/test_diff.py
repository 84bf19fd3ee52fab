import math
from pathlib import Path

import pytest
import torch

import lightning_cfg as lc
from lightning_cfg.checkpoint.compare import group_repeated_blocks
from lightning_cfg.reporting.weight_diff import diff_weights
from tests.reporting.example_runs import PASSWORD, Data, HyperparameterModel
from tests.support import Regressor, make_trainer


def test_diff_repeated_blocks_reports_one_change(runs, program):
    result = program("diff", "runs/base", "runs/wide")
    assert result.status == 1
    assert {
        "model.lr: 0.01 -> 0.02",
        "blocks.{0-47}.0.weight: float32[6,8] trainable -> float32[7,8] trainable",
        "backbone.{0-1}.weight: trainable -> frozen",
    } <= set(result.lines)
    assert {" ".join(str(change).split()) for change in lc.diff("runs/base", "runs/wide")} <= set(
        result.lines
    )
    assert len(result.lines) < 30 and PASSWORD not in result.out


def test_diff_exit_status_follows_diff_convention(runs, program):
    assert program("diff", "runs/base", "runs/base/last.ckpt", "--weights").status == 0
    assert program("diff", "runs/base", "base.yaml").status == 0
    assert program("diff", "base.yaml", "wide.yaml").status == 1
    assert program("diff", "base.yaml", "missing.yaml").status == 2


def test_diff_json_omits_absent_side(runs, program):
    changes = program("diff", "base.yaml", "wide.yaml", "--json").json["changes"]
    assert {"section": "config", "path": "model.width", "old": 6, "new": 7} in changes
    assert {"section": "config", "path": "store", "new": {"password": "<redacted>"}} in changes


def test_diff_plain_checkpoints_compares_hyperparameters_and_shapes(runs, program):
    lines = program("diff", "stock/version_0", "stock/version_1").lines
    assert {
        "hidden: 8 -> 5",
        "datamodule.batch_size: 4 -> 8",
        "backbone.0.bias: float32[8] -> float32[5]",
    } <= set(lines)


def test_diff_without_config_compares_constructor_arguments(program):
    for epochs in (1, 2):
        make_trainer(lc.Snapshot(), lc.PoolCheckpoint(dirpath=str(epochs)), max_epochs=epochs).fit(
            Regressor(), Data()
        )
    assert "trainer.max_epochs: 1 -> 2" in program("diff", 1, 2).lines


def test_diff_with_config_also_compares_other_sections():
    for size in (1, 2):
        callbacks = lc.Snapshot({"note": size}), lc.PoolCheckpoint(dirpath=str(size))
        make_trainer(*[lc.ParamAudit()] * (size - 1), *callbacks, max_epochs=size).fit(
            HyperparameterModel(size, note=size), Data(size)
        )
    changes = [(change.section, change.path) for change in lc.diff("1", "2")]
    assert {(section, path) for section, path in changes if not path.startswith("backbone")} == {
        ("config", "note"),
        ("hyper_parameters", "hidden"),
        ("hyper_parameters", "datamodule.batch_size"),
        ("recipe", "trainer.max_epochs"),
        ("recipe", "trainer.callbacks.ParamAudit"),
        ("recipe", "trainer.callbacks.PoolCheckpoint.dirpath"),
    }


def test_diff_equal_nested_settings_reports_no_change():
    old = {"betas": (1, 0.5, math.nan), "stages": [[{"a": 1, "b": 2}]], "root": Path("data"), "flags": [1]}
    new = {"betas": [1.0, 0.5, math.nan], "stages": [[{"b": 2, "a": 1}]], "root": "data", "flags": [True]}
    assert list(map(str, lc.diff(old, new))) == ["flags: [1] -> [true]"]


def test_group_repeated_blocks_zero_padded_numbers_stay_separate():
    names = ["1", "2", "03", "04"]
    changes = group_repeated_blocks("structure", [(("block", name), 0, 1) for name in names])
    assert [change.path for change in changes] == ["block.{1-2}", "block.03", "block.04"]


def test_diff_weights_flag_reports_changed_tensors(runs, program):
    checkpoint = torch.load("runs/base/last.ckpt")
    for index in range(48):
        checkpoint["state_dict"][f"blocks.{index}.1.weight"] *= 1.5
    checkpoint["state_dict"]["head.weight"] *= 1.01
    torch.save(checkpoint, "moved.ckpt")
    assert program("diff", "runs/base", "moved.ckpt").status == 0
    result = program("diff", "runs/base", "moved.ckpt", "--weights", terminal=True)
    blocks, head = (line.split() for line in result.lines[-2:])
    assert result.status == 1 and "Comparing weights" in result.err
    assert (blocks[0], blocks[2], head[0], head[2]) == ("50%", "blocks.{0-47}.1.weight", "1%", "head.weight")
    assert program("diff", "runs/base", "moved.ckpt", "--weights", "--match", "backbone").status == 0


def test_diff_weights_extreme_values_reports_exact_ratios(program):
    inf, nan, tensor = math.inf, math.nan, torch.tensor
    torch.save({"tiny": tensor([1e-30]), "huge": tensor([1e30])}, "a.pt")
    torch.save({"tiny": tensor([3e-30]), "huge": tensor([3e30])}, "b.pt")
    assert [moved.relative for moved in diff_weights("a.pt", "b.pt").moved] == pytest.approx([2, 2])
    old = {"mask": tensor([-inf, 1]), "lost": tensor([1.0]), "zero": tensor([0.0]), "half": tensor([0.5])}
    new = {
        "mask": tensor([-inf, 2]),
        "lost": tensor([nan]),
        "zero": tensor([1.0]),
        "half": tensor([0.5]).half(),
    }
    torch.save({**old, "empty": torch.ones(0, 2), "gone": tensor(1)}, "a.pt")
    torch.save({**new, "empty": torch.ones(0, 2)}, "b.pt")
    assert program("diff", "a.pt", "b.pt", "--weights", "--json").json["weights"] == {
        "moved": [
            {"name": "mask", "relative": 1, "largest": 1},
            {"name": "lost", "relative": "nan", "largest": "nan"},
            {"name": "zero", "relative": "inf", "largest": 1},
        ],
        "unchanged": ["half", "empty"],
        "unmatched": ["gone"],
    }


def test_diff_weights_flag_without_state_dict_fails(program):
    for value in (1, 2):
        torch.save({"net": {"w": torch.tensor(value)}}, f"{value}.pt")
    result = program("diff", "1.pt", "2.pt", "--weights")
    assert result.status == 2 and "1.pt holds no weights" in result.err
