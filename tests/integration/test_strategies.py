"""The private attributes of Lightning that freezing and the parameter scan use."""

import inspect

import pytest
import torch
from lightning.fabric.utilities.load import _METADATA_FILENAME
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lightning_cfg.integration.namespaces import get_counterparts
from lightning_cfg.params.frozen_method import SWA_RESET_METHOD
from tests.support import Regressor, make_trainer


@pytest.mark.parametrize("strategy_class", get_counterparts(DDPStrategy))
def test_ddp_strategy_stores_options_in_private_attributes(strategy_class):
    strategy = strategy_class(ddp_comm_state="state", static_graph=True)
    assert (strategy._ddp_comm_state, strategy._ddp_kwargs) == ("state", {"static_graph": True})


@pytest.mark.parametrize("strategy_class", get_counterparts(ModelParallelStrategy))
def test_sharded_load_has_expected_signature_and_filename(strategy_class):
    parameter_names = list(inspect.signature(strategy_class.load_checkpoint).parameters)
    assert (parameter_names, _METADATA_FILENAME) == (["self", "checkpoint_path", "weights_only"], "meta.pt")


@pytest.mark.parametrize("callback_class", get_counterparts(StochasticWeightAveraging))
def test_swa_reset_assigns_batch_count_last(callback_class):
    assigned_names = []

    class RecordingNorm(torch.nn.BatchNorm1d):
        def register_buffer(self, name, tensor, persistent=True):
            assigned_names.append(name)
            super().register_buffer(name, tensor, persistent)

    model = Regressor(RecordingNorm(4))
    assigned_names.clear()
    getattr(callback_class(0.1), SWA_RESET_METHOD)(model)
    assert assigned_names == ["running_mean", "running_var", "num_batches_tracked"]


def test_lightning_module_stores_trainer_in_private_attribute():
    model, trainer = Regressor(), make_trainer()
    model.trainer = trainer
    assert vars(model)["_trainer"] is trainer
