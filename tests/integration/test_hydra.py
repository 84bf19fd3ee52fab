"""Hydra pins an older OmegaConf, so these tests run in an environment that has hydra-core on its path."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_cfg as lc
from tests.config.support import write_files
from tests.support import Regressor, make_loader, make_trainer, run_python

hydra = pytest.importorskip("hydra")


@pytest.fixture
def run_job(monkeypatch):
    """Return a function that runs a task function as a Hydra job in this process."""

    def run_task(task, config_text, *overrides):
        write_files("conf/job.yaml", config_text)
        monkeypatch.setattr(sys, "argv", ["train.py", *overrides])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        hydra.main(str(Path("conf").absolute()), "job", version_base="1.3")(task)()

    return run_task


@pytest.mark.slow
def test_example_multirun_records_each_job():
    run_python(
        *["-m", "examples.hydra_app.train", "--multirun", "hydra.sweep.dir=sweep"],
        *["model.network.out_features=2,3", "+api_key=hunter2hunter2"],
    )
    for index, width in enumerate([2, 3]):
        (path,) = Path(f"sweep/{index}/checkpoints").glob("*.ckpt")
        record = lc.read_snapshot(path)
        assert record.config["model"]["network"]["out_features"] == width
        assert Path(record.config["trainer"]["default_root_dir"]).samefile(f"sweep/{index}")
        assert record.environment["overrides"] == [
            f"model.network.out_features={width}",
            "+api_key=<redacted>",
        ]
        assert b"hunter2" not in path.read_bytes()
        import examples.hydra_app.train  # noqa: F401  `load` needs the model's class.

        assert lc.load(path)(torch.ones(4)).shape == (width,)


@pytest.mark.slow
def test_example_spawned_workers_record_job_config():
    overrides = ["+trainer.strategy=ddp_spawn", "+trainer.devices=2", "seed=7"]
    run_python("-m", "examples.hydra_app.train", "hydra.run.dir=run", "hydra.output_subdir=null", *overrides)
    record = lc.read_snapshot(next(Path("run/checkpoints").glob("*.ckpt")))
    assert (record.config["seed"], record.environment["overrides"]) == (7, overrides)
    assert lc.load_yaml("run/checkpoints/snapshots/0/resolved.yaml") == record.config


def test_snapshot_task_modifies_config_records_modified_value(run_job):
    def task(cfg):
        cfg.steps = 4
        make_trainer(*lc.default_callbacks()).fit(Regressor(), make_loader())

    run_job(task, "steps: 1\nlimit: ${steps}\ncheckpoint: weights.ckpt")
    assert lc.read_snapshot("checkpoints").config == {"steps": 4, "limit": 4, "checkpoint": "weights.ckpt"}


def test_snapshot_given_config_takes_precedence_over_job(run_job):
    run_job(
        lambda cfg: make_trainer(lc.Snapshot(cfg.part)).fit(Regressor(), make_loader()),
        "part: {a: 1}",
        "+b=2",
    )
    record = lc.read_snapshot(next(Path("checkpoints").glob("*.ckpt")))
    assert (record.config, record.environment["overrides"]) == ({"a": 1}, ["+b=2"])


def test_resume_guard_strict_new_output_directory_resumes(run_job):
    def task(cfg):
        callbacks = lc.Snapshot(), lc.ResumeGuard(strict=True), lc.PoolCheckpoint(dirpath="run")
        make_trainer(*callbacks, max_epochs=cfg.epochs).fit(Regressor(), make_loader(), ckpt_path="last")

    for epochs in (1, 2):
        run_job(
            task, "epochs: 1\nout: ${hydra:runtime.output_dir}", f"epochs={epochs}", f"hydra.run.dir={epochs}"
        )
    assert lc.read_snapshot("run").global_step == 8


@pytest.mark.parametrize("target", ["Snapshot", "default_callbacks"])
def test_snapshot_cfg_with_instantiated_model_raises(target):
    model = {"_target_": "torch.nn.Linear", "in_features": 1, "out_features": 1}
    spec = {"_target_": f"lightning_cfg.{target}", "cfg": {"model": model}}
    with pytest.raises(
        hydra.errors.InstantiationException, match=r"cfg.model is a second Linear.*_recursive_"
    ):
        hydra.utils.instantiate(spec)
    assert hydra.utils.instantiate({**spec, "_recursive_": False})


def test_default_callbacks_beside_own_model_checkpoint_writes_no_duplicate(run_job):
    def task(cfg):
        own = ModelCheckpoint("own", filename="best", monitor="val_loss", save_last=True)
        make_trainer(own, *lc.default_callbacks(cfg)).fit(Regressor(), make_loader(), make_loader())

    run_job(task, "seed: 1")
    assert sorted(path.as_posix() for path in Path().rglob("*.ckpt")) == ["own/best.ckpt", "own/last.ckpt"]
    assert lc.read_snapshot("own/last.ckpt").config == {"seed": 1}
