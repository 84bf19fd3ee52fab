import pytest
import torch
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import CheckpointError
from tests.checkpoint.support import flip_tensor_bit
from tests.loading.support import INPUT, fit_and_save
from tests.support import Regressor


class CalibratedModel(Regressor):
    def __init__(self):
        super().__init__()
        self.threshold, self.call_count, self.history = None, 0, ["initial"]

    def on_train_end(self):
        self.history.append("trained")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["calibration"] = {"threshold": torch.tensor(0.25), "history": self.history[1:]}

    def on_load_checkpoint(self, checkpoint):
        self.threshold = checkpoint.get("calibration")["threshold"].item()
        self.history.extend(checkpoint.pop("calibration")["history"])
        self.call_count += 1


class ScaledWeightsModel(Regressor):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.weight"] *= 2


class ReinitializingModel(Regressor):
    def on_load_checkpoint(self, checkpoint):
        self.head = nn.Linear(8, 1)
        self.backbone[0].weight.data.zero_()


class WrappingModel(Regressor):
    def on_fit_start(self):
        self.head = nn.Sequential(self.head)

    def on_load_checkpoint(self, checkpoint):
        self.head = nn.Sequential(self.head)


class FailingModel(Regressor):
    def on_load_checkpoint(self, checkpoint):
        self.value = checkpoint["absent"]


@pytest.mark.filterwarnings("ignore:Loaded model")
@pytest.mark.parametrize(
    "model_class", [CalibratedModel, ScaledWeightsModel, ReinitializingModel, WrappingModel]
)
@pytest.mark.parametrize("method", ["rebuild", "into", "into without graph"])
def test_load_model_with_hook_equals_load_from_checkpoint(model_class, method):
    fit_and_save(model_class(), callbacks=[] if method == "into without graph" else None)
    expected = model_class.load_from_checkpoint("model.ckpt")
    model = lc.load("model.ckpt", into=None if method == "rebuild" else model_class())
    assert torch.equal(model(INPUT), expected(INPUT))
    assert model.state_dict().keys() == expected.state_dict().keys()
    for name in ("threshold", "call_count", "history"):
        assert getattr(model, name, None) == getattr(expected, name, None)


def test_load_hook_repeating_structure_change_warns():
    fit_and_save(WrappingModel())
    with pytest.warns(lc.LightningCfgWarning, match=r"on_load_checkpoint changed .* head\.0\.weight"):
        lc.load("model.ckpt")


def test_load_hook_unused_optimizer_state_is_not_read():
    fit_and_save(CalibratedModel())
    flip_tensor_bit("model.ckpt", torch.load("model.ckpt")["optimizer_states"][0]["state"][0]["exp_avg"])
    assert lc.load("model.ckpt").threshold == 0.25


def test_load_hook_error_names_hook_and_spares_submodule():
    fit_and_save(FailingModel())
    with pytest.raises(
        CheckpointError, match=r"FailingModel\.on_load_checkpoint raised KeyError\('absent'\)"
    ):
        lc.load("model.ckpt")
    assert type(lc.load("model.ckpt", submodule="head")) is nn.Linear
