"""Train and save models, then reload them in a new process, which runs this module."""

import contextlib
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

import lightning_cfg as lc
from tests.reload.models import observe_model
from tests.support import assert_equal_tensors, make_trainer, run_python


class RoundTrips(NamedTuple):
    directory: Path
    #: By model name, the result of `observe_model` before the reload, or the traceback of a failure.
    expected: dict

    def get_directory(self, name):
        return self.directory / name.replace("/", "--")

    def get_trusted(self, name):
        return read_trusted(self.get_directory(name))

    def assert_exact(self, name):
        expected = self.expected[name]
        assert isinstance(expected, dict), expected
        actual = torch.load(self.get_directory(name) / "actual.pt")
        assert isinstance(actual, dict), actual
        for key, value in expected.items():
            if isinstance(value, torch.Tensor):
                assert value.isfinite().all(), key
                assert_equal_tensors(actual[key], value)
            else:
                assert actual[key] == value, key


def run_round_trips(factories, directory, *, import_recorded_modules):
    """Save and reload each model. `import_recorded_modules` first imports what the fit summary lists."""
    round_trips = RoundTrips(directory, {})
    with contextlib.chdir(directory):
        for name, factory in factories.items():
            try:
                round_trips.expected[name] = train_and_save(factory, round_trips.get_directory(name))
            except Exception:
                round_trips.expected[name] = traceback.format_exc()
    python_path = os.pathsep.join(sys.path)
    flags = ["--import"] if import_recorded_modules else []
    run_python("-m", __name__, directory, *flags, env={"HF_HUB_OFFLINE": "1", "PYTHONPATH": python_path})
    return round_trips


def train_and_save(factory, directory):
    torch.manual_seed(0)
    model, batch = factory()
    trainer = make_trainer(lc.Snapshot(), enable_checkpointing=False, default_root_dir=directory)
    trainer.fit(model, torch.utils.data.DataLoader([batch] * 2, batch_size=None))
    trainer.save_checkpoint(directory / "model.ckpt")
    torch.save(batch, directory / "batch.pt")
    return observe_model(trainer.lightning_module, batch)


def read_trusted(directory):
    return lc.read_snapshot(directory / "model.ckpt").section("reload")["trusted"]


def reload_and_observe(directory):
    if "--import" in sys.argv:
        for module_name in lc.read_snapshot(directory / "model.ckpt").section("reload")["imports"]:
            importlib.import_module(module_name)
    model = lc.load(directory / "model.ckpt", trusted=read_trusted(directory))
    return observe_model(model, torch.load(directory / "batch.pt"))


if __name__ == "__main__":
    for checkpoint_path in sorted(Path(sys.argv[1]).glob("*/model.ckpt")):
        try:
            actual = reload_and_observe(checkpoint_path.parent)
        except Exception:
            actual = traceback.format_exc()
        torch.save(actual, checkpoint_path.with_name("actual.pt"))
