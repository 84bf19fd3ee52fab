import argparse
import collections
import datetime
import enum
import functools
import inspect
import os
import pickle
import zipfile
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.strategies import model_parallel
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from omegaconf import OmegaConf
from torch import nn

from lightning_cfg.checkpoint.reader.checkpoint_file import StandIn
from lightning_cfg.checkpoint.reader.materialization import read_checkpoint
from lightning_cfg.errors import CheckpointError, CorruptCheckpointError
from lightning_cfg.integration import checkpoint_loading
from tests.checkpoint.support import flip_tensor_bit
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer

Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    FAST = 1


class Notes(list):
    class Inner:
        pass


class Progress:
    built = 0

    def __init__(self, seen):
        self.seen = seen

    def __setstate__(self, state):
        Progress.built += 1
        vars(self).update(state)


class Tagged(torch.Tensor):
    def new_empty(self, *args):  # Lightning deep-copies hyperparameters and callback state.
        return super().new_empty(*args).as_subclass(Tagged)


def make_unsafe_values():
    notes = Notes([1])
    notes.author = Notes.Inner()
    return {
        "path": Path("data/train"),
        "mode": Mode.FAST,
        "module": nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)),
        "namespace": argparse.Namespace(a=1),
        "config": OmegaConf.create({"a": {"b": [1, "${a}"]}}),
        "numpy": [np.float32(1), np.arange(3)],
        "partial": functools.partial(torch.optim.Adam, lr=0.1),
        "defaultdict": collections.defaultdict(list, a=[1]),
        "others": [
            Point(1, 2),
            range(3),
            datetime.date(2020, 1, 1),
            os.getcwd,
            notes,
            collections.deque([1]),
        ],
        "subclass": torch.ones(1).as_subclass(Tagged),
        "plain": [b"", frozenset([1]), 2**3000, torch.bfloat16, torch.Size([2]), torch.device("cpu")],
    }


class ModelWithSettings(Regressor):
    def __init__(self, settings):
        torch.manual_seed(0)
        super().__init__()
        self.save_hyperparameters(settings, logger=False)


class Data(L.LightningDataModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings, logger=False)

    def train_dataloader(self):
        return make_loader()

    val_dataloader = train_dataloader


class InstallLoading(L.Callback):
    def setup(self, trainer, pl_module, stage):
        checkpoint_loading.install(trainer)


class StatefulCallback(L.Callback):
    state = None

    def state_dict(self):
        return {"progress": self.state}

    def load_state_dict(self, state_dict):
        self.state = state_dict["progress"]


def fit_and_save(settings, *callbacks, epochs, resume=None, weights_only=None, **options):
    model = ModelWithSettings(settings)
    trainer = make_trainer(*callbacks, max_epochs=epochs, enable_checkpointing=False, **options)
    trainer.fit(model, datamodule=Data(settings), ckpt_path=resume, weights_only=weights_only)
    trainer.save_checkpoint(f"{epochs}.ckpt")
    return model


@pytest.mark.filterwarnings("ignore:.*nn.Module")
@pytest.mark.parametrize("make_settings", [make_unsafe_values, lambda: OmegaConf.create({"a": {"b": 1}})])
def test_resume_objects_in_hyperparameters_equals_uninterrupted_run(make_settings):
    expected = fit_and_save(make_settings(), epochs=2)
    fit_and_save(make_settings(), epochs=1)
    with pytest.raises(pickle.UnpicklingError):
        fit_and_save(make_settings(), epochs=2, resume="1.ckpt")
    resumed = fit_and_save(make_settings(), InstallLoading(), epochs=2, resume="1.ckpt")
    assert_equal_tensors(resumed.state_dict(), expected.state_dict())
    validated = ModelWithSettings(make_settings())
    make_trainer(InstallLoading()).validate(validated, make_loader(), ckpt_path="2.ckpt", verbose=False)
    assert_equal_tensors(validated.state_dict(), expected.state_dict())


def test_read_checkpoint_disallowed_hyperparameter_keeps_all_objects_inert():
    values = make_unsafe_values()
    torch.save({"hyper_parameters": {**values, "progress": Progress(1)}}, "a.ckpt")
    before = Progress.built
    with torch.serialization.safe_globals([Progress]):
        read = read_checkpoint("a.ckpt")["hyper_parameters"]
    assert Progress.built == before and isinstance(read["progress"], StandIn)
    assert read["plain"] == values["plain"]
    assert repr(read["mode"]) == f"{__name__}.Mode(1)"
    assert read["defaultdict"].items == {"a": [1]}
    assert read["others"][4].state["author"].name == f"{__name__}.Notes.Inner"


def test_read_checkpoint_allowed_values_equal_torch_load():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    noted = nn.Parameter(torch.ones(2))
    noted.note = {"a": torch.zeros(1)}
    cycle = []
    cycle.append(cycle)
    plain = {"counts": collections.Counter([1, 1]), torch.int8: ({1}, 1j, b"\xff", torch.sparse_coo)}
    contents = {"state_dict": model.state_dict(), "plain": plain, "noted": [noted, noted], "cycle": cycle}
    torch.save({**contents, "storage": torch.arange(3, dtype=torch.uint8).untyped_storage()}, "a.ckpt")
    read = read_checkpoint("a.ckpt")
    assert_equal_tensors(read["state_dict"], model.state_dict())
    assert read["state_dict"]._metadata == model.state_dict()._metadata
    assert read["plain"] == plain and type(read["plain"]["counts"]) is collections.Counter
    assert read["noted"][0] is read["noted"][1] and read["noted"][0].note["a"].tolist() == [0]
    assert read["cycle"][0] is read["cycle"]
    assert list(read["storage"]._untyped_storage) == [0, 1, 2]


def test_resume_object_in_callback_state_requires_safe_globals():
    settings, callback = {"path": Path("a")}, StatefulCallback()
    callback.state = [Progress(7), torch.ones(2).as_subclass(Tagged)]
    fit_and_save(settings, callback, epochs=1)
    with pytest.raises(
        CheckpointError, match=r"callbacks\.StatefulCallback\.progress\.0 holds .*add_safe_globals"
    ):
        fit_and_save(settings, InstallLoading(), StatefulCallback(), epochs=2, resume="1.ckpt")
    with torch.serialization.safe_globals([Progress, Tagged]):
        fit_and_save(settings, InstallLoading(), callback := StatefulCallback(), epochs=2, resume="1.ckpt")
    progress, tagged = callback.state
    assert (type(progress), progress.seen, type(tagged), tagged.tolist()) == (Progress, 7, Tagged, [1, 1])


def test_read_checkpoint_object_shared_with_hyperparameters_is_rejected():
    shared = [Path("a")]
    torch.save({"hyper_parameters": {"a": shared}, "loops": shared}, "a.ckpt")
    with pytest.raises(CheckpointError, match=r"loops\.0 holds a pathlib"):
        read_checkpoint("a.ckpt")


def test_resume_custom_io_or_unrestricted_loading_is_delegated():
    class OwnIO(TorchCheckpointIO):
        def load_checkpoint(self, path, **options):
            return torch.load(path)

    settings, callback = {"path": Path("a")}, StatefulCallback()
    callback.state = Progress(7)
    fit_and_save(settings, callback, epochs=1)
    with pytest.raises(pickle.UnpicklingError):
        fit_and_save(settings, InstallLoading(), epochs=2, resume="1.ckpt", plugins=[OwnIO()])
    fit_and_save(
        settings,
        InstallLoading(),
        callback := StatefulCallback(),
        epochs=2,
        resume="1.ckpt",
        weights_only=False,
    )
    assert callback.state.seen == 7


def test_install_repeated_or_pickled_keeps_one_interceptor():
    torch.save({"hyper_parameters": {"path": Path("a")}}, "a.ckpt")
    original = make_trainer()
    checkpoint_loading.install(original)
    first = original.strategy.load_checkpoint
    checkpoint_loading.install(original)
    assert original.strategy.load_checkpoint is first
    strategy = pickle.loads(pickle.dumps(original)).strategy
    assert strategy.load_checkpoint.owner is strategy
    assert strategy.load_checkpoint("a.ckpt")["hyper_parameters"]["path"].args == ("a",)


def test_lightning_private_functions_have_expected_signatures():
    signatures = {
        model_parallel._load_raw_module_state: ["state_dict", "module", "world_size", "strict"],
        model_parallel._rekey_optimizer_state_if_needed: ["optimizer_state_dict", "module"],
        Strategy.load_checkpoint: ["self", "checkpoint_path", "weights_only"],
        torch.serialization._save: [
            "obj",
            "zip_file",
            "pickle_module",
            "pickle_protocol",
            "_disable_byteorder_record",
        ],
    }
    assert {function: list(inspect.signature(function).parameters) for function in signatures} == signatures


class DelegatingIO(TorchCheckpointIO):
    def load_checkpoint(self, path, **options):
        return torch.load(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"weights_only": False}, {"plugins": [DelegatingIO()]}],
    ids=lambda options: "-".join(options) or "default",
)
def test_resume_flipped_bit_in_optimizer_state_names_tensor(options):
    fit_and_save({}, epochs=1)
    flip_tensor_bit("1.ckpt", torch.load("1.ckpt")["optimizer_states"][0]["state"][0]["exp_avg"])
    with pytest.raises(CorruptCheckpointError, match=r"1\.ckpt.*optimizer_states\.0\.state\.0\.exp_avg "):
        fit_and_save({}, InstallLoading(), epochs=2, resume="1.ckpt", **options)


def test_resume_compressed_archive_is_loaded_by_lightning():
    expected = fit_and_save({}, epochs=2)
    fit_and_save({}, epochs=1)
    with (
        zipfile.ZipFile("1.ckpt") as source,
        zipfile.ZipFile("zipped.ckpt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    resumed = fit_and_save({}, InstallLoading(), epochs=2, resume="zipped.ckpt")
    assert_equal_tensors(resumed.state_dict(), expected.state_dict())


def test_read_checkpoint_allowed_hyperparameters_are_built():
    torch.save({"hyper_parameters": {"progress": Progress(1)}}, "a.ckpt")
    with torch.serialization.safe_globals([Progress]):
        assert read_checkpoint("a.ckpt")["hyper_parameters"]["progress"].seen == 1


def test_resume_numpy_values_in_callback_state_are_restored():
    callback = StatefulCallback()
    callback.state = expected = [
        np.int64(3), np.float32(0.5), np.bool_(True), np.str_("de"), np.array(2.5), np.zeros((0, 3)),
        np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)), np.array(["a", "bc"]),
    ]  # fmt: skip
    fit_and_save({}, callback, epochs=1)
    fit_and_save({}, InstallLoading(), callback := StatefulCallback(), epochs=2, resume="1.ckpt")
    for actual_value, expected_value in zip(callback.state, expected, strict=True):
        assert type(actual_value) is type(expected_value)
        np.testing.assert_array_equal(actual_value, expected_value, strict=True)
    assert callback.state[-1].flags.writeable


@pytest.mark.parametrize("dtype", [object, [("field", "i4")]], ids=str)
def test_read_checkpoint_object_or_structured_array_is_rejected(dtype):
    torch.save({"values": np.zeros(2, dtype)}, "a.ckpt")
    with pytest.raises(CheckpointError, match=r"values holds a numpy.*add_safe_globals"):
        read_checkpoint("a.ckpt")
