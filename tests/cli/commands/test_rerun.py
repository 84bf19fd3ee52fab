"""A recorded config, from a snapshot or from `export`, repeats its run."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import lightning_cfg as lc
from lightning_cfg.config.dialect import dump_yaml
from tests.cli.models import Data, UnsavedModel
from tests.cli.support import MODELS, TRAINER_SETTINGS
from tests.config.support import write_files
from tests.support import assert_equal_tensors

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args", "ignore:.*will be overridden by")


def make_class_spec(class_path, **arguments):
    """Generate `class_path` mappings, each with any subset of `arguments`."""
    init_args = st.fixed_dictionaries({}, optional=arguments)
    return st.fixed_dictionaries({"class_path": st.just(class_path), "init_args": init_args})


def make_spec(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


gains = st.sampled_from([0.5, 2, "${train.gain}"])
modules = st.recursive(
    make_class_spec("torch.nn.Dropout", p=st.just(0.25)) | st.just("torch.nn.Tanh"),
    lambda inner: make_class_spec(f"{MODELS}.Block", inner=inner, gain=gains),
    max_leaves=3,
)
model_arguments = st.fixed_dictionaries(
    {"scale": st.just("${train.gain}"), "layers": st.lists(modules, max_size=2)},
    optional={
        "heads": st.dictionaries(st.sampled_from(["a", "b"]), modules, min_size=1),
        "weights": st.just({"no": 1e-3, "a.b": 2}),
        "kernel": st.just([1, 5]),
        "pooling": st.just("MAX"),
        "vocabulary": st.just("010"),
        "loss": st.just({"margin": 2}),
        "activation": st.just("torch.nn.Tanh"),
    },
)
CALLBACKS = [
    make_spec("lightning.pytorch.callbacks.GradientAccumulationScheduler", scheduling={0: 2}),
    make_spec("EarlyStopping", monitor="val_loss"),
    make_spec("Timer", duration={"hours": 1}),
    "LambdaCallback",
]
LOGGER = make_spec("lightning.pytorch.loggers.CSVLogger", save_dir="logs", name="no")
trainer_arguments = st.fixed_dictionaries(
    {"callbacks": st.lists(st.sampled_from(CALLBACKS), unique_by=str), "log_every_n_steps": st.just(1)},
    optional={
        "logger": st.sampled_from([LOGGER, [LOGGER]]),
        "plugins": st.sampled_from(
            [
                [make_spec("lightning.pytorch.plugins.environments.LightningEnvironment")],
                make_spec("lightning.pytorch.plugins.MixedPrecision", precision="bf16-mixed", device="cpu"),
            ]
        ),
    },
)
optimizer_flags = st.sampled_from(
    [
        [],
        ["--optimizer", "Adam", "--optimizer.betas=[0.5, 0.9]"],
        ["--optimizer=SGD", "--optimizer.lr=1e-2", "--lr_scheduler=StepLR", "--lr_scheduler.step_size=1"],
    ]
)
links = st.sampled_from([None, "parse", "instantiate"])


@pytest.mark.slow
@settings(max_examples=10, phases=[Phase.generate])
@given(model_arguments, trainer_arguments, optimizer_flags, links, st.booleans(), st.booleans())
def test_recorded_config_any_run_trains_same_weights(
    program, model, trainer, flags, apply_on, is_declared, has_tags
):
    class LinkingCLI(lc.ConfigCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--tags", nargs="+")
            if apply_on:
                target = "model.options" if is_declared else "model.init_args.options"
                parser.link_arguments("data.language", target, apply_on=apply_on)

    def fit_in(directory, *arguments):
        """Train in one working directory, which the recipe records, and move the result."""
        (root / "work").mkdir()
        with contextlib.chdir(root / "work"):
            cli = LinkingCLI(UnsavedModel if is_declared else None, Data, args=["fit", *arguments])
        (root / "work").rename(directory)
        return cli.model

    root = Path(tempfile.mkdtemp(dir=".")).absolute()
    config = {
        "train": {"gain": 1.5},  # Only placeholders use it, and it resembles `trainer`.
        "model": model if is_declared else make_spec(f"{MODELS}.UnsavedModel", **model),
        "trainer": trainer,
        "checkpoint": {"dir": "run"},
    }
    path = write_files(root / "run.yaml", dump_yaml(config))
    flags = [*flags, "--data.language", "no", *(["--tags", "a", "b"] if has_tags else [])]
    trained = fit_in(root / "first", "-c", f"{{trainer: {TRAINER_SETTINGS}}}", "-c", path, *flags)
    assert program("export", root / "first/run", "-o", root / "exported.yaml").status == 0

    for recorded in (root / "first/run/snapshots/0/resolved.yaml", root / "exported.yaml"):
        repeated = fit_in(root / recorded.stem, "-c", recorded)
        assert_equal_tensors(repeated.state_dict(), trained.state_dict())
        assert lc.diff(root / "first/run", root / recorded.stem / "run") == []


def test_exported_config_added_misspelled_key_exits(program, capsys):
    lc.ConfigCLI(UnsavedModel, Data, args=["fit", "--trainer", TRAINER_SETTINGS, "--checkpoint.dir=run"])
    write_files("edited.yaml", program("export", "run").out + "trianer: {max_epochs: 2}")
    with pytest.raises(SystemExit):
        lc.ConfigCLI(UnsavedModel, Data, args=["fit", "-c", "edited.yaml"])
    assert "nothing uses the key 'trianer'" in capsys.readouterr().err
