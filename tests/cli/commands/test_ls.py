import shutil
from pathlib import Path

import torch

import lightning_cfg as lc
from tests.reporting.example_runs import PASSWORD, Data, save_config
from tests.support import Regressor, make_trainer


def save_scored_run(path, score, config, mode="min"):
    save_config(path, config, folder={"monitor": "loss", "mode": mode, "score": score})


def test_ls_prints_scores_and_differing_settings(runs, program):
    result = program("ls", "runs")
    assert result.lines[0] == "run step val_loss status name width lr dir password"
    rows = {line.split()[0]: line.split() for line in result.lines[1:]}
    assert rows["wide"][3:] == ["finished", "wide", "7", "0.02", "runs/wide", "<redacted>"]
    assert float(rows["base"][2]) == float(f"{lc.read_snapshot('runs/base').section('folder')['score']:.5g}")
    assert PASSWORD not in program("ls", "--json").out


def test_ls_default_order_puts_best_first(program):
    for number, score in ((2, 0.5), (10, 0.25), (1, None), (3, float("nan"))):
        save_scored_run(f"low/v{number}/last.ckpt", score, {})
        save_scored_run(f"high/v{number}/last.ckpt", score, {}, "max")

    def list_run_names(*arguments):
        return [run["run"] for run in program("ls", *arguments, "--json").json]

    assert (list_run_names("low"), list_run_names("high")) == (
        ["v10", "v2", "v1", "v3"],
        ["v2", "v10", "v1", "v3"],
    )
    assert list_run_names("low", "--sort", "name") == ["v1", "v2", "v3", "v10"]


def test_ls_equal_numbers_match_but_booleans_differ(program):
    save_config("a/last.ckpt", {"lr": 1, "flag": 1, "x": float("nan"), "p": {"n": 1}, "q": [{"n": 1}]})
    save_config("b/last.ckpt", {"lr": 1.0, "flag": True, "x": float("nan"), "p": {"n": 2}, "q": [{"n": 2}]})
    assert program("ls").lines[0] == "run step flag p.n q.0.n"


def test_ls_narrow_terminal_names_omitted_columns(program):
    for run in "ab":
        save_config(f"{run}/last.ckpt", {f"setting_{index}": run for index in range(12)})
    assert "--all shows them: setting_6," in program("ls", terminal=True).uncoloured
    assert program("ls", "--all", terminal=True).uncoloured.count("setting_") == 12


def test_ls_corrupt_run_lists_other_runs(runs, program):
    Path("runs/base/last.ckpt").write_bytes(b"")
    result = program("ls", "runs", "--json")
    assert (result.status, [run["run"] for run in result.json]) == (1, ["wide"])
    assert "base/last.ckpt: it is empty" in result.err


def test_ls_nested_layout_lists_each_run_once(program):
    for _ in range(2):
        checkpoint_callback = lc.PoolCheckpoint(
            dirpath="runs/a", filename="by/{epoch}", monitor="val_loss", if_exists="archive"
        )
        make_trainer(checkpoint_callback).fit(Regressor(), Data())
    Path("runs/stock").mkdir()
    for name in ("last.ckpt", "last-v1.ckpt"):
        torch.save({"global_step": 1}, f"runs/stock/{name}")
    shutil.copytree("runs/stock", "runs/.hidden")
    first, archived, *stock = (run["run"] for run in program("ls", "runs", "--json", "--sort", "name").json)
    assert first == "a" and archived.startswith("a/archive/")
    assert sorted(stock) == ["stock/last-v1.ckpt", "stock/last.ckpt"]


def test_ls_mixed_checkpoints_lists_each_run(runs, program):
    Path("found").mkdir()
    for source, name in (("base", "a"), ("base", "a-again"), ("wide", "b")):
        shutil.copy(f"runs/{source}/last.ckpt", f"found/{name}.ckpt")
    Path("found/damaged.ckpt").touch()
    result = program("ls", "found", "--json")
    assert sorted(run["settings"]["name"] for run in result.json) == ["base", "wide"]
    assert "damaged.ckpt" in result.err
