"""The private names of Lightning and torch that an exact resume uses."""

import importlib
import inspect
from operator import attrgetter

import pytest
from torch.utils.data import DataLoader, _DatasetKind

from lightning_cfg import ResumeGuard
from tests.support import assert_equal_tensors, make_loader

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
SIGNATURES = {
    "trainer.call:_call_lightning_module_hook": "trainer hook_name args pl_module kwargs",
    "trainer.call:_call_callback_hooks": "trainer hook_name args monitoring_callbacks kwargs",
    "utilities.combined_loader:_shutdown_workers_and_reset_iterator": "dataloader",
    "loops.loop:_Loop.on_iteration_done": "self",
    "loops.training_epoch_loop:_TrainingEpochLoop._num_ready_batches_reached": "self",
    "loops.training_epoch_loop:_TrainingEpochLoop._should_check_val_fx": "self data_fetcher",
    "loops.training_epoch_loop:_TrainingEpochLoop.update_lr_schedulers": (
        "self interval update_plateau_schedulers"
    ),
    "loops.fetchers:_PrefetchDataFetcher.__init__": "self prefetch_batches",
    "callbacks:ModelCheckpoint._save_last_checkpoint": "self trainer monitor_candidates",
    "trainer.connectors.logger_connector.result:_ResultMetric.__init__": "self metadata is_tensor",
    "trainer.connectors.logger_connector.result:_Sync": "fn _should rank_zero_only _op _group",
    "trainer.connectors.logger_connector.result:_Metadata": (
        "fx name prog_bar logger on_step on_epoch reduce_fx enable_graph add_dataloader_idx dataloader_idx "
        "metric_attribute _sync"
    ),
}
DEFAULTS = {
    "fit_loop._combined_loader": None,
    "fit_loop._combined_loader_states_to_load": [],
    "fit_loop._data_fetcher": None,
    "fit_loop._data_source.instance": None,
    "fit_loop._last_train_dl_reload_epoch": float("-inf"),
    "fit_loop._can_stop_early": True,
    "fit_loop.epoch_loop._batches_that_stepped": 0,
    "fit_loop.epoch_loop._skip_next_val": False,
    "fit_loop.epoch_loop._results": {},
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch": float("-inf"),
    "_checkpoint_connector._loaded_checkpoint": {},
    "_logger_connector._callback_metrics": {},
    "_logger_connector._first_loop_iter": None,
    "_signal_connector.received_sigterm": False,
    "checkpoint_callback._last_global_step_saved": 0,
    "checkpoint_callback._defer_save_until_validation": False,
}


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("path", SIGNATURES)
def test_private_function_has_expected_signature(package, path):
    module_name, _, name = path.partition(":")
    function = attrgetter(name)(importlib.import_module(f"{package}.{module_name}"))
    assert list(inspect.signature(function).parameters) == SIGNATURES[path].split()


@pytest.mark.parametrize("package", PACKAGES)
def test_private_attributes_have_expected_defaults(package):
    trainer = importlib.import_module(package).Trainer(accelerator="cpu", logger=False)
    assert {path: attrgetter(path)(trainer) for path in DEFAULTS} == DEFAULTS
    trainer.fit_loop.epoch_progress.current.completed = 3
    assert trainer.current_epoch == 3


def test_worker_iterator_has_expected_attributes():
    iterator = iter(DataLoader(range(8), num_workers=1, multiprocessing_context="fork"))
    assert (iterator._num_workers, iterator._prefetch_factor, list(iterator._task_info)) == (1, 2, [0, 1])
    assert (next(iterator._sampler_iter), next(iterator._worker_queue_idx_cycle)) == ([2], 0)
    assert not inspect.signature(iterator._try_put_index).parameters
    assert iterator._next_data().tolist() == [0]
    parameters = inspect.signature(_DatasetKind.create_fetcher).parameters
    assert list(parameters) == ["kind", "dataset", "auto_collation", "collate_fn", "drop_last"]


@pytest.mark.parametrize("package", PACKAGES)
def test_resume_mid_epoch_in_either_package_is_exact(package):
    pl = importlib.import_module(package)

    class Model(importlib.import_module(f"{package}.demos.boring_classes").BoringModel):
        def training_step(self, batch, batch_idx):
            loss = self.step(batch[0].repeat(1, 8))
            self.log("loss", loss, on_epoch=True)
            return loss

    def run_fit(checkpoint_path):
        pl.seed_everything(bool(checkpoint_path), verbose=False)
        saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
        options = {
            "logger": False,
            "enable_progress_bar": False,
            "limit_val_batches": 0,
            "accelerator": "cpu",
        }
        trainer = pl.Trainer(callbacks=[ResumeGuard(strict=True), saver], max_epochs=1, **options)
        trainer.fit(model := Model(), make_loader(shuffle=True), ckpt_path=checkpoint_path)
        return model.state_dict(), trainer.callback_metrics

    expected = run_fit(None)
    assert_equal_tensors(run_fit("step=2.ckpt"), expected)
