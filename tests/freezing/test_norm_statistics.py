"""Norm layers that `freeze` froze, without the `Freeze` callback."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn
from torch.optim import swa_utils

import lightning_cfg as lc
from tests.params.models import Net, clone_state_dict, fit_model
from tests.support import Regressor, assert_equal_tensors

INPUT = torch.arange(24.0).view(4, 2, 3)
NORM_FACTORIES = [
    lambda: nn.BatchNorm1d(2),
    lambda: nn.BatchNorm1d(2, affine=False, momentum=None),
    lambda: nn.SyncBatchNorm(2),
    lambda: nn.InstanceNorm1d(2, track_running_stats=True),
]


def make_frozen_model(norm):
    model = nn.Sequential(norm)
    model(INPUT)
    lc.freeze(model)
    return model


def make_two_norm_model():
    model = Regressor(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8)))
    model(torch.randn(8, 4))
    lc.freeze(model, "backbone.1")
    return model


@pytest.mark.parametrize(
    "copy_model", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize("make_norm", NORM_FACTORIES)
def test_freeze_after_train_normalizes_with_running_statistics(make_norm, copy_model):
    original = make_frozen_model(make_norm())
    expected = original(INPUT)
    model = copy_model(original)
    assert_equal_tensors(model.train()(INPUT), expected)
    assert model[0].train() is model[0]
    assert (type(model[0]), model.training, model[0].training) == (type(make_norm()), True, False)


def test_unfreeze_copy_leaves_original_frozen():
    original = make_frozen_model(nn.BatchNorm1d(2))
    model = copy.deepcopy(original)
    lc.unfreeze(model)
    assert (model.train()[0].training, original.train()[0].training) == (True, False)
    assert vars(model[0]).keys() == vars(nn.BatchNorm1d(2)).keys()


def test_freeze_compiled_model_after_train_uses_running_statistics():
    model = make_frozen_model(nn.BatchNorm1d(2))
    expected = model(INPUT)
    assert_equal_tensors(torch.compile(model, backend="eager", fullgraph=True).train()(INPUT), expected)


@pytest.mark.parametrize(
    "make_callback", [lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1), WeightAveraging]
)
def test_freeze_weight_averaging_callback_keeps_statistics(make_callback):
    model = make_two_norm_model()
    _, frozen, other = model.backbone
    expected, other_mean = clone_state_dict(frozen), other.running_mean.clone()
    fit_model(model, make_callback())
    assert_equal_tensors(clone_state_dict(frozen), expected)
    assert not torch.equal(other.running_mean, other_mean)


def test_freeze_update_bn_keeps_statistics():
    model = make_frozen_model(nn.BatchNorm1d(2))
    expected = model(INPUT)
    averaged = swa_utils.AveragedModel(model)
    swa_utils.update_bn([INPUT + 5], averaged)
    assert_equal_tensors(averaged(INPUT), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_freeze_load_state_dict_replaces_statistics(assign):
    model, expected = make_frozen_model(nn.BatchNorm1d(2)), nn.Sequential(nn.BatchNorm1d(2)).state_dict()
    model.load_state_dict(expected, assign=assign)
    assert_equal_tensors(model.state_dict(), expected)


def test_freeze_data_parallel_replica_does_not_modify_original():
    (norm,) = make_frozen_model(nn.BatchNorm1d(2))
    expected = clone_state_dict(norm)
    replica = norm._replicate_for_data_parallel()
    replica.running_mean = torch.zeros(2)
    assert_equal_tensors(clone_state_dict(norm), expected)
    assert not replica.running_mean.any()


def test_freeze_after_callback_fit_keeps_eval_mode():
    model = Net(norm=nn.BatchNorm1d)
    fit_model(model, lc.Freeze("backbone"), max_steps=1)
    lc.freeze(model, "backbone")
    assert not model.train().backbone[1].training
    lc.unfreeze(model)
    assert model.backbone[1].training


@pytest.mark.parametrize("source", ["checkpoint", "yaml"])
def test_freeze_rebuilt_model_stays_frozen_until_unfreeze(source):
    model = make_two_norm_model()
    fit_model(model, lc.Snapshot(), max_steps=1).save_checkpoint("a.ckpt")
    rebuilt = lc.load("a.ckpt") if source == "checkpoint" else lc.from_yaml(lc.to_yaml(model))
    assert [norm.training for norm in rebuilt.train().backbone[1:]] == [False, True]
    assert "frozen_method" not in lc.to_yaml(model)
    assert lc.unfreeze(rebuilt).statistics == ("backbone.1",)
    assert rebuilt.train().backbone[1].training


def test_freeze_strict_resume_reports_no_change():
    def run_fit(**options):
        torch.manual_seed(0)
        model = make_two_norm_model()
        return fit_model(model, lc.Snapshot(), lc.ResumeGuard(strict=True), **options)

    run_fit(max_epochs=1).save_checkpoint("a.ckpt")
    resumed, expected = run_fit(ckpt_path="a.ckpt").lightning_module, run_fit().lightning_module
    assert_equal_tensors(resumed.state_dict(), expected.state_dict())
