"""The training programs behind the stored runs. They use only documented names.

Each `fit_*` function trains in the working directory.
"""

import contextlib
import io
import json
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor

import lightning_cfg as lc
from lightning_cfg.cli.program import main
from tests.compatibility.stored_models import RegressionData, Regressor, ShardedRegressor

FIXTURE_DIRECTORY = Path(__file__).parent
INPUTS = torch.linspace(-1, 1, 12).reshape(3, 4)
RUN_DIRECTORIES = {
    "pool": "checkpoints/multi_de-fr",
    "freeze_schedule": "checkpoints/freeze_schedule",
    "mid_epoch": "checkpoints/mid_epoch",
    "config_cli": "checkpoints/config_cli",
    "sharded": "checkpoints/sharded",
}
TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def fit_model(model, callbacks, resume, **options):
    trainer = L.Trainer(callbacks=callbacks, **TRAINER_OPTIONS, **options)
    trainer.fit(model, RegressionData(), ckpt_path="last" if resume else None)
    return trainer


def fit_from_config(path, resume, max_epochs, overrides):
    L.seed_everything(0, verbose=False)
    config = lc.load_yaml(path, language="de", overrides=overrides)
    return fit_model(
        Regressor(**config["model"]), lc.default_callbacks(config), resume, max_epochs=max_epochs
    )


def fit_pool(resume=False, strict=False):
    """A pool with a ranking, whose history has an accepted change of the learning rate."""
    if resume:
        return fit_from_config("pool.yaml", True, 5, [f"resume.strict={strict}"])
    fit_from_config("pool.yaml", False, 1, ["model.lr=0.1"])
    return fit_from_config("pool.yaml", True, 3, ["resume.accept=[lr]"])


def fit_freeze_schedule(resume=False, strict=False):
    """A warm start from the pool, stopped between the two stages of a freeze schedule."""
    return fit_from_config("freeze_schedule.yaml", resume, 4 if resume else 2, [f"resume.strict={strict}"])


def fit_mid_epoch(resume=False, strict=False):
    """Every callback, constructed explicitly, stopped after the second of an epoch's four batches."""
    L.seed_everything(1, verbose=False)
    callbacks = [
        lc.Snapshot("base.yaml"),
        lc.ParamAudit(),
        lc.Freeze("backbone[0]", unfreeze=[{"step": 7}]),
        lc.Hardware(),
        lc.PoolCheckpoint(dirpath=RUN_DIRECTORIES["mid_epoch"], every_n_train_steps=2, save_top_k=0),
        lc.WarmStart(f"{RUN_DIRECTORIES['pool']}/last.ckpt"),
        lc.ResumeGuard(strict=strict),
    ]
    return fit_model(Regressor(), callbacks, resume, max_steps=12 if resume else 6)


def fit_config_cli(resume=False, strict=False):
    arguments = ["fit", "--config", "config_cli.yaml", f"--resume.strict={strict}"]
    arguments += ["--ckpt_path=last", "--trainer.max_epochs=2"] if resume else []
    return lc.ConfigCLI(args=arguments).trainer


def fit_sharded(resume=False, strict=False):
    """Two ranks under FSDP2, with a sharded checkpoint."""
    L.seed_everything(2, verbose=False)
    config = {"checkpoint": {"dir": RUN_DIRECTORIES["sharded"], "save_best": False}}
    return fit_model(
        ShardedRegressor(),
        lc.default_callbacks({**config, "resume": {"strict": strict}}),
        resume,
        max_epochs=2 if resume else 1,
        limit_val_batches=0,
        devices=2,
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    )


def fit_incremental(max_steps, directory="incremental"):
    """From format 2 on: incremental checkpoints within an epoch. Resumes the run in `directory`, if any."""
    L.seed_everything(4, verbose=False)
    model = Regressor()
    model.register_buffer("table", torch.arange(1024.0))
    settings = {"dir": directory, "incremental": True, "every_n_train_steps": 2, "save_top_k": 0}
    callbacks = lc.default_callbacks({"checkpoint": settings, "resume": {"strict": True}})
    return fit_model(model, callbacks, resume=True, max_steps=max_steps)


SINGLE_PROCESS_SCENARIOS = {
    "pool": fit_pool,
    "freeze_schedule": fit_freeze_schedule,
    "mid_epoch": fit_mid_epoch,
    "config_cli": fit_config_cli,
}
COMMANDS = [
    *(f"show {directory}" for directory in RUN_DIRECTORIES.values()),
    *(f"diff {RUN_DIRECTORIES['pool']} {directory}" for directory in RUN_DIRECTORIES.values()),
    f"diff {RUN_DIRECTORIES['pool']} {RUN_DIRECTORIES['mid_epoch']} --weights",
    "ls checkpoints --sort name",
]


def get_weights(model):
    """Return the complete state dict as lists. With sharded parameters, every rank must call this."""
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).tolist()
        for name, tensor in model.state_dict().items()
    }


def summarize_fit(trainer):
    """Return the state that a fit ended with, as JSON data."""
    model, callback = trainer.lightning_module, trainer.checkpoint_callback
    return {
        "global_step": trainer.global_step,
        "weights": get_weights(model),
        "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
        "ranking": {Path(path).name: float(score) for path, score in callback.best_k_models.items()},
    }


def run_json_command(command):
    """Run a `lightning-cfg` command with `--json`, and return its status and its output."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = main([*command.split(), "--json"])
    text = stdout.getvalue().replace(str(Path.cwd()), ".").replace('"/example/', '"./')
    return {"status": status, "output": json.loads(text)}
