import copy
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import lightning_cfg as lc
from lightning_cfg.errors import CheckpointError, GraphError, TrustError
from tests.loading.support import INPUT, LAYERS_SOURCE, fit_and_save
from tests.reload.models import Hooked
from tests.support import Regressor


def test_load_into_moved_class_loads(write_module):
    expected = fit_and_save(Regressor(write_module("layers", LAYERS_SOURCE).Backbone(8)))
    model = Regressor(write_module("moved", LAYERS_SOURCE).Backbone(8))
    with pytest.raises(GraphError, match=r"(?s)layers\.Backbone cannot be found.*into="):
        lc.load("model.ckpt", trusted=["layers"])
    with pytest.warns(lc.LightningCfgWarning, match=r"backbone: moved\.Backbone -> layers\.Backbone"):
        assert lc.load("model.ckpt", into=model) is model
    assert torch.equal(model(INPUT), expected)


def test_load_into_modified_model_keeps_parameter_objects():
    def build_model():
        model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 8)))
        model.lock = threading.Lock()
        return model

    trained, target = build_model(), build_model()
    trained.backbone[1].p = 0.5
    trained.head = nn.Sequential(nn.Linear(8, 1))
    prune.l1_unstructured(trained.backbone[2], "weight", 0.5)
    with pytest.warns(lc.LightningCfgWarning, match="lock"):
        expected = fit_and_save(trained)
    weight, lock = target.backbone[0].weight, target.lock
    with pytest.warns(lc.LightningCfgWarning, match=r"(?s)backbone\.1\.p: 0\.1 -> 0\.5.*stay for lock"):
        lc.load("model.ckpt", into=target)
    assert (target.backbone[0].weight is weight, target.lock is lock, target.backbone[1].p) == (
        True,
        True,
        0.5,
    )
    assert torch.equal(target.eval()(INPUT), expected)


@pytest.mark.parametrize("callbacks", [None, []], ids=["ours", "stock"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into_equal_model_does_not_warn(callbacks, device):
    expected = fit_and_save(Regressor(), callbacks=callbacks)
    with torch.device(device):
        model = Regressor()
    model.backbone = compiled = torch.compile(model.backbone, backend="eager")
    assert torch.equal(lc.load("model.ckpt", into=model)(INPUT), expected)
    assert model.backbone is compiled


def test_load_into_mismatched_state_dict_changes_nothing():
    fit_and_save(Regressor(), callbacks=[])
    model = Regressor()
    model.head = nn.Linear(8, 2)
    before = copy.deepcopy(model)
    with pytest.raises(CheckpointError, match=r"head\.weight is \[2, 8\] in your model, but \[1, 8\]"):
        lc.load("model.ckpt", into=model)
    assert torch.equal(model(INPUT), before(INPUT))


def test_load_into_unrecorded_module_gets_weights():
    def build_model():
        model = Regressor(torch.fx.symbolic_trace(nn.Linear(4, 8)))
        model.head.weight.lock = threading.Lock()
        return model

    with pytest.warns(lc.LightningCfgWarning, match="only with into="):
        expected = fit_and_save(build_model())
    with pytest.warns(
        lc.LightningCfgWarning, match=r"Only the weights were loaded for backbone, head\.weight"
    ):
        assert torch.equal(lc.load("model.ckpt", into=build_model())(INPUT), expected)


def test_load_into_container_gets_recorded_members():
    trained = Regressor()
    trained.backbone = trained.backbone[:1]
    expected = fit_and_save(trained)
    target = Regressor()
    target.head.register_forward_hook(lambda module, inputs, output: output * 2)
    with pytest.warns(lc.LightningCfgWarning, match=r"(?s)Tanh -> \(absent\).*stay for head\._forward_hooks"):
        assert torch.equal(lc.load("model.ckpt", into=target)(INPUT), expected * 2)


def test_load_into_replaced_hooks_are_reported():
    expected = fit_and_save(Regressor(nn.Sequential(Hooked(), nn.Linear(4, 8))))
    target = Regressor(nn.Sequential(Hooked(), nn.Linear(4, 8)))
    target.backbone[0].linear.register_forward_hook(lambda module, inputs, output: output * 5)
    with pytest.warns(lc.LightningCfgWarning, match=r"_forward_hooks: 2 hook\(s\) -> 1 hook"):
        assert torch.equal(lc.load("model.ckpt", into=target)(INPUT.clone()), expected)


def test_load_into_meta_model_keeps_ties():
    def build_model():
        model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8)))
        model.backbone[2].weight = model.backbone[1].weight
        return model

    expected = fit_and_save(build_model(), callbacks=[])
    with torch.device("meta"):
        model, model_with_mask = build_model(), build_model()
        model_with_mask.register_buffer("mask", torch.ones(1), persistent=False)
    assert torch.equal(lc.load("model.ckpt", into=model)(INPUT), expected)
    assert model.backbone[2].weight is model.backbone[1].weight
    with pytest.raises(CheckpointError, match="mask is on the meta device"):
        lc.load("model.ckpt", into=model_with_mask)


def test_load_into_class_that_is_not_imported_raises_trust_error(write_module):
    fit_and_save(Regressor(nn.Sequential(nn.Identity(), write_module("layers", LAYERS_SOURCE).Backbone(8))))
    del sys.modules["layers"]
    with pytest.raises(TrustError, match=r"backbone\.1: layers\.Backbone is not imported"):
        lc.load("model.ckpt", into=Regressor(nn.Sequential(nn.Identity())))


def test_load_into_other_class_reports_overwritten_attributes():
    class Renamed(Regressor):
        pass

    fit_and_save(Regressor(lr=0.1))
    with pytest.warns(lc.LightningCfgWarning, match=r"(?s)Renamed -> .*Regressor.*lr: 0\.9 -> 0\.1"):
        lc.load("model.ckpt", into=Renamed(lr=0.9))
