"""The private Lightning names behind `call_stack`, `trainer_state` and `hyperparameters`."""

import importlib
import inspect
from operator import attrgetter

import pytest

pytestmark = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])


@pytest.mark.parametrize(
    ("module_name", "function_name", "parameter_names"),
    [
        ("trainer.trainer", "Trainer._run", ["self", "model", "ckpt_path", "weights_only"]),
        ("trainer.call", "_interrupt", ["trainer", "exception"]),
        (
            "trainer.connectors.checkpoint_connector",
            "_CheckpointConnector._parse_ckpt_path",
            ["self", "state_fn", "ckpt_path", "model_provided", "model_connected"],
        ),
        (
            "strategies.launchers.multiprocessing",
            "_MultiProcessingLauncher.launch",
            ["self", "function", "args", "trainer", "kwargs"],
        ),
    ],
)
def test_inspected_function_has_expected_signature(package, module_name, function_name, parameter_names):
    function = attrgetter(function_name)(importlib.import_module(f"{package}.{module_name}"))
    assert list(inspect.signature(function).parameters) == parameter_names


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("_active_loop", None),
        ("_accelerator_connector.use_distributed_sampler", True),
        ("_val_check_time_interval", None),
        ("fit_loop.epoch_loop.val_loop._module_mode.mode", {}),
        ("predict_loop._module_mode.mode", {}),
        ("strategy._layer_sync", None),
        ("strategy._start_method", "popen"),
        ("strategy._ddp_kwargs", {}),
    ],
)
def test_trainer_attribute_has_expected_default(package, path, expected):
    trainer = importlib.import_module(package).Trainer(accelerator="cpu", strategy="ddp", logger=False)
    assert attrgetter(path)(trainer) == expected


def test_component_attributes_have_expected_defaults(package):
    pl = importlib.import_module(package)
    assert pl.callbacks.LearningRateFinder()._early_exit is False
    assert pl.callbacks.BatchSizeFinder()._early_exit is False
    assert pl.LightningModule()._log_hyperparams is False
