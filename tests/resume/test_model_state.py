import logging
import types
from collections import deque
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import SpearmanCorrCoef

import lightning_cfg as lc
from lightning_cfg.errors import ResumeError
from lightning_cfg.resume.attribute_state import AttributeTracker
from lightning_cfg.resume.state_codec import decode_state, encode_state
from tests.support import Regressor, make_loader, make_trainer


class AssigningModel(Regressor):
    def training_step(self, batch, batch_idx):
        vars(self).update(self.make_attributes(batch))
        return super().training_step(batch, batch_idx)


class MixingModel(Regressor):
    previous_inputs = 0

    def training_step(self, batch, batch_idx):
        inputs, self.previous_inputs = batch[0] + self.previous_inputs, batch[0]
        return super().training_step((inputs, batch[1]), batch_idx)


class AccumulatingModel(Regressor):
    def __init__(self, batch_index):
        super().__init__()
        self.batch_index, self.losses, self.targets, self.counts = batch_index, [], [], ()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses.append(loss.detach())
        self.targets.append(loss.item() if self.batch_index is None else batch[self.batch_index])
        return loss

    def on_train_epoch_end(self):
        self.counts += ((len(torch.stack(self.losses)), len(self.targets)),)
        self.losses.clear()
        self.targets.clear()


class CopyingModel(Regressor):
    def __init__(self, method):
        super().__init__()
        self.method, self.clones, self.numbers, self.by_name = method, [], [], {"targets": []}
        self.metric = SpearmanCorrCoef()

    def training_step(self, batch, batch_idx):
        targets = batch[1].flatten().clone()
        if self.method == "clones":
            self.clones.append(targets)
        elif self.method == "numbers":
            self.numbers.extend(targets.tolist())
        elif self.method == "by_name":
            self.by_name["targets"].append(targets.tolist())
        else:
            self.metric.update(targets * 2, targets)
            self.log("correlation", self.metric, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.numbers.clear()


def fit_with_guard(model, max_epochs=1, ckpt_path=None):
    config = {"checkpoint": {"dir": "run"}, "tracking": {"api_key": "configured-s3cret"}}
    callbacks = (lc.PoolCheckpoint(config), lc.Snapshot(config), lc.ResumeGuard(strict=True))
    make_trainer(*callbacks, max_epochs=max_epochs).fit(model, make_loader(), ckpt_path=ckpt_path)
    return model


def make_model(monkeypatch, make_attributes):
    monkeypatch.setattr(AssigningModel, "make_attributes", staticmethod(make_attributes), raising=False)
    return AssigningModel()


def test_capture_secret_in_changed_attribute_is_not_stored(monkeypatch):
    attributes = {"session": {"api_key": "nested-s3cret"}, "note": "signed with configured-s3cret"}
    attributes |= {"seen": {"configured-s3cret"}, "recent": deque([{"password": "queued-s3cret"}])}
    fit_with_guard(make_model(monkeypatch, lambda batch: attributes))
    assert b"s3cret" not in Path("run/last.ckpt").read_bytes()


def test_capture_unread_batch_is_not_stored_and_resume_is_exact(monkeypatch):
    fit_with_guard(make_model(monkeypatch, lambda batch: {"last_batch": batch}))
    assert "last_batch" not in str(torch.load("run/last.ckpt")["lightning_cfg"]["resume_state"])
    assert fit_with_guard(AssigningModel(), 2, "last").trainer.global_step == 8


def test_resume_batch_that_training_reads_is_reported():
    fit_with_guard(MixingModel())
    with pytest.raises(ResumeError, match=r"previous_inputs \(it contains batch data"):
        fit_with_guard(MixingModel(), 2, "last")


@pytest.mark.parametrize(
    ("batch_index", "step", "expected_counts"),
    [(None, 2, [4, 4]), (None, 4, [4, 4]), (1, 2, [2, 4]), (1, 4, [4]), (2, 2, [2, 4]), (2, 4, [4])],
)
def test_resume_containers_are_restored_unless_one_holds_batch_data(batch_index, step, expected_counts):
    def fit_accumulating_model(ckpt_path=None, strict=False):
        rows = [(*row, f"private text {index}") for index, row in enumerate(make_loader().dataset)]
        saver = lc.PoolCheckpoint(dirpath="run", filename="{step}", every_n_train_steps=2, save_top_k=-1)
        trainer = make_trainer(saver, lc.ResumeGuard(strict=strict), max_epochs=2)
        trainer.fit(model := AccumulatingModel(batch_index), DataLoader(rows, 4), ckpt_path=ckpt_path)
        return model

    fit_accumulating_model()
    path = f"run/step={step}.ckpt"
    assert b"private text" not in Path(path).read_bytes()
    if batch_index is not None:
        with pytest.raises(ResumeError, match=r"targets \(it contains batch data"):
            fit_accumulating_model(path, strict=True)
    assert fit_accumulating_model(path).counts == tuple((count, count) for count in expected_counts)


@pytest.mark.parametrize("method", ["clones", "numbers", "by_name", "metric"])
@pytest.mark.parametrize("step", [9, 12])
def test_resume_copies_of_batch_data_are_not_stored(method, step):
    def fit_copying_model(ckpt_path=None, strict=False):
        saver = lc.PoolCheckpoint(dirpath="run", filename="{step}", every_n_train_steps=3, save_top_k=-1)
        trainer = make_trainer(saver, lc.ResumeGuard(strict=strict), max_epochs=4)
        trainer.fit(CopyingModel(method), make_loader(), ckpt_path=ckpt_path)
        return trainer

    fit_copying_model()
    path = f"run/step={step}.ckpt"
    stored = str(torch.load(path)["lightning_cfg"]["resume_state"])
    assert ("model.metric.target" if method == "metric" else f"model.{method}") not in stored
    with pytest.raises(ResumeError, match=rf"model\.{method}.*more than one number per batch"):
        fit_copying_model(path, strict=True)
    assert fit_copying_model(path).global_step == 16


@pytest.mark.parametrize("val_check_interval", [1.0, 2])
def test_resume_computed_sample_metric_is_exact(val_check_interval):
    class ValidatingModel(Regressor):
        def __init__(self):
            super().__init__()
            self.metric = SpearmanCorrCoef()

        def validation_step(self, batch, batch_idx):
            self.metric.update(self(batch[0]).flatten(), batch[1].flatten())
            self.log("correlation", self.metric)

    for max_epochs, ckpt_path in ((1, None), (2, "last")):
        saver = lc.PoolCheckpoint(dirpath="run", monitor="correlation")
        options = {"max_epochs": max_epochs, "val_check_interval": val_check_interval}
        trainer = make_trainer(saver, lc.ResumeGuard(strict=True), **options)
        trainer.fit(ValidatingModel(), make_loader(), make_loader(), ckpt_path=ckpt_path)
        assert "model.metric.target" not in str(torch.load("run/last.ckpt")["lightning_cfg"]["resume_state"])
    assert trainer.global_step == 8


def test_decode_state_shape_larger_than_content_raises():
    data = encode_state(torch.ones(0))
    data["value"][1] = [1 << 40]
    with pytest.raises(ValueError, match="cannot have 0 bytes"):
        decode_state(data)


def test_capture_long_integer_is_readable_by_torch_load(monkeypatch):
    attributes = {"mask": 1 << 3000, "masks": [1, -1 << 3000]}
    fit_with_guard(make_model(monkeypatch, lambda batch: attributes))
    assert torch.load("run/last.ckpt")["global_step"] == 4
    model = fit_with_guard(make_model(monkeypatch, lambda batch: {}), 2, "last")
    assert (model.mask, model.masks) == tuple(attributes.values())


def test_restore_state_path_that_capture_never_stores_is_ignored():
    model = Regressor()
    model.library, model.handler = types.ModuleType("library"), logging.NullHandler()
    names = ("library.value", "handler.level", "configure_optimizers", "_modules", "lr")
    state = {f"model.{name}": {"value": 7, "in_place": False} for name in names}
    AttributeTracker(lambda: {"model": model}).restore_state(state)
    assert not hasattr(model.library, "value") and model.handler.level == 0
    assert callable(model.configure_optimizers) and "head" in model._modules
    assert model.lr == 7
