import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_cfg as lc
from tests.support import ROOT, run_python


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("shwo", "maybe you meant 'show'?"),
        ("show", "required: RUN. See `lightning-cfg show --help`."),
        ("show missing.ckpt", "no such file"),
        ("show nowhere://a/b", "Check the URL"),
        ("show base.yaml", "is a config file"),
        ("show runs", "holds 2 runs: base, wide"),
        ("show runs/base --depth 0", "--depth: expected a positive integer, got '0'"),
        ("diff base.yaml runs/base --weights", "has no weights"),
        ("diff runs/base runs/wide --match head", "Add --weights"),
        ("show runs/base --dept 1", "--dept 1. See `lightning-cfg show --help`."),
        ("export runs/base --match head", "--match requires --format safetensors"),
        ("export runs/base -o runs/base/last.ckpt", "Add --force"),
        ("ls base.yaml", "base.yaml is not a directory"),
        ("ls runs/base/snapshots", "no .ckpt file"),
        ("resolve bse.yaml", "Did you mean 'base.yaml'"),
        ("resolve base.yaml depth", "key=value"),
        ("set base.yaml model.rl 1", "Did you mean 'model.lr'"),
        ("set wide.yaml depth 1", "inherits the value from base.yaml:2"),
        ("set base.yaml model 1", "model is a mapping, not a scalar"),
        ("export runs/base -o base.yaml", "Add --force"),
        ("export runs/base -o out.txt", "Add --format"),
        ("export runs/base -o base.yaml/below.yaml", "Cannot write"),
        ("export runs/base --format safetensors", "Add -o PATH"),
        ("export stock/version_0 --recipe", "holds no recipe"),
        ("report runs/base -o runs/base/last.ckpt", "Add --force"),
        ("report runs/base -o runs --force", "not a regular file"),
    ],
)
def test_main_usage_error_prints_one_message_without_writing(runs, program, command, message):
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    status, out, err = program(*command.split())
    assert (status, out) == (2, "") and err.startswith("error: ") and err.count("\n") == 1
    assert message in err
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


def test_main_help_lists_commands(program):
    commands = ["show", "diff", "ls", "verify", "report", "export", "resolve", "set"]
    assert re.findall(r"(?m)^    (\w+)", program().out) == [*commands, "fit", "validate", "test", "predict"]
    assert program("--version").out.startswith("lightning-cfg 0.")
    for command in commands:
        result = program(command, "--help")
        assert result.status == 0 and result.out.startswith(f"usage: lightning-cfg {command}")


@pytest.mark.slow
def test_main_reading_commands_import_no_torch_or_user_code(runs):
    commands = [
        "show runs/wide --match blocks",
        "show stock/version_0",
        "diff runs/base runs/wide",
        "diff runs/base runs/base --weights",
        "ls",
        "verify runs",
        "export runs/base -o full.ckpt",
        "report runs/base runs/wide",
        "export runs/base",
        "export runs/base -o a.safetensors",
        "resolve wide.yaml --explain",
        "set base.yaml depth 3",
    ]
    script = f"""
import json, sys
from lightning_cfg.cli.program import main
statuses = [main(command.split()) for command in {commands!r}]
print(json.dumps([statuses, sorted({{"torch", "lightning", "fiddle", "numpy", "tests"}} & set(sys.modules))]))
"""
    assert json.loads(run_python("-c", script).stdout.splitlines()[-1]) == [
        [0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        [],
    ]


@pytest.mark.slow
def test_main_diff_weights_imports_no_torch(runs):
    script = (
        "import sys; from lightning_cfg.cli.program import main\n"
        "main('diff runs/base runs/wide --weights'.split()); assert 'torch' not in sys.modules"
    )
    assert " moved" in run_python("-c", script).stdout


@pytest.mark.slow
def test_main_closed_pipe_or_ascii_encoding_exits_cleanly(runs):
    result = run_python("-m", "lightning_cfg", "show", "runs/base", env={"PYTHONIOENCODING": "ascii"})
    assert "name: base" in result.stdout
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "lightning_cfg", "show", "runs/base"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, env=environment)
    assert (result.returncode, result.stderr) == (141, b"")


PROJECT_MODULE = """
from pathlib import Path
from tests.reporting.example_runs import Data
from tests.support import Regressor

class Model(Regressor):
    def __init__(self, lr: float = 0.1):
        super().__init__(lr=lr)

    def on_train_end(self):
        Path(f"rank{self.global_rank}").touch()

    def test_step(self, batch, batch_idx):
        Path("tested").touch()

    def predict_step(self, batch, batch_idx):
        Path("predicted").touch()

class AllData(Data):
    test_dataloader = predict_dataloader = Data.train_dataloader
"""
TRAINING_CONFIG = """
model: {class_path: my_project.Model}
data: {class_path: my_project.AllData}
trainer: {max_epochs: 1, accelerator: cpu, logger: false, enable_progress_bar: false}
checkpoint: {dir: run, monitor: val_loss}
"""


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.slow
def test_main_fit_two_ranks_imports_working_directory(program, monkeypatch):
    Path("my_project.py").write_text(PROJECT_MODULE)
    Path("train.yaml").write_text(TRAINING_CONFIG)
    # As with an installed script, the script's directory is on sys.path, and the working directory is not.
    Path("bin").mkdir()
    Path("bin/lightning-cfg").write_text(
        "import sys\nfrom lightning_cfg.cli.program import main\nsys.exit(main())"
    )
    two_ranks = ["--trainer.devices", "2", "--trainer.strategy", "ddp"]
    run_python("bin/lightning-cfg", "fit", "--config", "train.yaml", "--model.lr", "0.25", *two_ranks)
    assert Path("rank0").exists() and Path("rank1").exists()
    assert lc.read_snapshot("run").config["model"]["init_args"]["lr"] == 0.25

    monkeypatch.setattr(sys, "path", list(sys.path))
    results = [
        program(command, "--config", "train.yaml", "--ckpt_path", "run/last.ckpt")
        for command in ("validate", "test", "predict")
    ]
    del sys.modules["my_project"]
    assert [result.status for result in results] == [0, 0, 0]
    assert Path("tested").exists() and Path("predicted").exists()
    rejected = program("fit", "--config", "train.yaml")
    del sys.modules["my_project"]
    assert rejected.status == 2 and "error: " in rejected.err and "Traceback" not in rejected.err
