"""The private Lightning names behind the save pipeline and the `ModelCheckpoint` adapter."""

import importlib
import inspect
from operator import attrgetter

import pytest

pytestmark = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])


@pytest.mark.parametrize(
    ("method_name", "parameter_names"),
    [
        ("_save_topk_checkpoint", ["trainer", "monitor_candidates"]),
        ("_save_checkpoint", ["trainer", "filepath"]),
        ("_remove_checkpoint", ["trainer", "filepath"]),
        ("_should_remove_checkpoint", ["trainer", "previous", "current"]),
        ("_should_save_on_train_epoch_end", ["trainer"]),
        ("_get_metric_interpolated_filepath_name", ["monitor_candidates", "trainer", "del_filepath"]),
        ("_monitor_candidates", ["trainer"]),
        ("_find_last_checkpoints", ["trainer"]),
        ("_generate_state_key", ["kwargs"]),
        ("_ModelCheckpoint__resolve_ckpt_dir", ["trainer"]),
        ("_ModelCheckpoint__init_monitor_mode", ["mode"]),
        ("_ModelCheckpoint__warn_if_dir_not_empty", ["dirpath"]),
    ],
)
def test_model_checkpoint_method_has_expected_signature(package, method_name, parameter_names):
    method = getattr(importlib.import_module(package).callbacks.ModelCheckpoint(), method_name)
    assert list(inspect.signature(method).parameters) == parameter_names


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("checkpoint_callback._every_n_epochs", 1),
        ("checkpoint_callback._every_n_train_steps", 0),
        ("checkpoint_callback._train_time_interval", None),
        ("checkpoint_callback._last_time_checked", None),
        ("checkpoint_callback._last_global_step_saved", 0),
        ("checkpoint_callback._last_checkpoint_saved", ""),
        ("checkpoint_callback._defer_save_until_validation", False),
        ("checkpoint_callback._enable_version_counter", True),
        ("checkpoint_callback._fs.protocol", ("file", "local")),
        ("_logger_connector._callback_metrics", {}),
        ("fit_loop._can_stop_early", True),
        ("fit_loop.epoch_loop.val_loop._has_run", False),
        ("fit_loop.epoch_loop.batch_progress.total.processed", 0),
    ],
)
def test_trainer_attribute_has_expected_default(package, path, expected):
    assert (
        attrgetter(path)(importlib.import_module(package).Trainer(accelerator="cpu", logger=False))
        == expected
    )


def test_strategy_attributes_have_expected_defaults(package):
    strategies = importlib.import_module(package).strategies
    assert strategies.FSDPStrategy()._state_dict_type == "full"
    assert strategies.ModelParallelStrategy()._save_distributed_checkpoint is True
    recover_results = (
        strategies.launchers.multiprocessing._MultiProcessingLauncher._recover_results_in_main_process
    )
    assert list(inspect.signature(recover_results).parameters) == ["self", "worker_output", "trainer"]
