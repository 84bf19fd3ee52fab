import copy
import pickle
from dataclasses import asdict

import fsspec
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_cfg.callbacks.warm_start import WarmStart
from lightning_cfg.errors import CheckpointError
from lightning_cfg.loading.warm_start_controller import get_warm_start_report
from tests.loading.support import WEIGHT_NAMES, are_weights_equal, save_weights
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer


class DeferredModel(Regressor):
    def configure_model(self):
        if not hasattr(self, "extra"):
            self.extra = nn.Linear(2, 2)


def record_initial_weights(recorded_weights):
    return LambdaCallback(
        on_fit_start=lambda _, model: recorded_weights.append(copy.deepcopy(model.state_dict()))
    )


def test_warm_start_fresh_fit_loads_after_configure_model():
    source = DeferredModel()
    source.configure_model()
    save_weights(source)
    recorded_weights, model = [], DeferredModel()
    trainer = make_trainer(record_initial_weights(recorded_weights), WarmStart("w.pt"))
    trainer.fit(model, make_loader())
    assert_equal_tensors(recorded_weights[0], source.state_dict())
    assert pickle.loads(pickle.dumps(trainer.callbacks[1])).path == "w.pt"


def test_warm_start_second_fit_does_not_load():
    source, recorded_weights = save_weights(Regressor()), []
    callbacks, model = (record_initial_weights(recorded_weights), WarmStart("w.pt")), Regressor()
    trainer = make_trainer(*callbacks, enable_checkpointing=False)
    trainer.validate(model, make_loader(), verbose=False)
    assert not are_weights_equal(model, source)
    trainer.fit(model, make_loader())
    trained = copy.deepcopy(model.state_dict())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, make_loader())
    make_trainer(*callbacks).fit(Regressor(), make_loader())
    assert_equal_tensors(recorded_weights, [source.state_dict(), trained, source.state_dict()])


def test_warm_start_resume_keeps_recorded_report(tmp_path, capsys):
    save_weights(Regressor())
    model, first = Regressor(), make_trainer(WarmStart("w.pt"), enable_checkpointing=False)
    first.fit(model, make_loader())
    first.save_checkpoint("first.ckpt")
    (tmp_path / "w.pt").unlink()
    recorded_weights = []
    second = make_trainer(record_initial_weights(recorded_weights), WarmStart("w.pt"), max_epochs=2)
    second.fit(Regressor(), make_loader(), ckpt_path="first.ckpt")
    second.save_checkpoint("second.ckpt")
    assert_equal_tensors(recorded_weights[0], model.state_dict())
    assert "not applied" in capsys.readouterr().out
    assert torch.load("second.ckpt")["lightning_cfg"]["warm_start"] == asdict(get_warm_start_report(first))


def test_warm_start_missing_file_allows_retry():
    trainer = make_trainer(WarmStart("w.pt"))
    with pytest.raises(CheckpointError, match="no such file"):
        trainer.fit(Regressor(), make_loader())
    trainer.validate(Regressor(), make_loader(), verbose=False)
    save_weights(Regressor())
    trainer.fit(Regressor(), make_loader())
    assert get_warm_start_report(trainer).matched == WEIGHT_NAMES


def test_warm_start_with_weight_averaging_validates_loaded_weights():
    class RecordingModel(Regressor):
        def validation_step(self, batch, batch_idx):
            recorded_weights.append(self.head.weight.clone())

    source, recorded_weights = save_weights(Regressor()), []
    make_trainer(WeightAveraging(), WarmStart("w.pt"), num_sanity_val_steps=1).fit(
        RecordingModel(), make_loader(), make_loader()
    )
    assert torch.equal(recorded_weights[0], source.head.weight)


def test_warm_start_after_tuner_loads():
    source, recorded_weights, model = save_weights(Regressor()), [], Regressor()
    trainer = make_trainer(record_initial_weights(recorded_weights), WarmStart("w.pt"))
    Tuner(trainer).lr_find(model, make_loader(), num_training=3, update_attr=False)
    trainer.fit(model, make_loader())
    assert_equal_tensors(recorded_weights[-1], source.state_dict())


def test_warm_start_summary_shows_partial_match_without_password(capsys):
    url = "memory://user:hunter2@bucket/[red]w.pt"
    with fsspec.filesystem("memory").open(url, "wb") as stream:
        torch.save({**Regressor().backbone.state_dict(), "pooler": torch.ones(1)}, stream)
    trainer = make_trainer(WarmStart(url))
    trainer.fit(Regressor(), make_loader())
    trainer.save_checkpoint("a.ckpt")
    summary = " ".join(capsys.readouterr().out.replace("│", "").split())
    assert "2 of 4 tensors from memory://bucket/[red]w.pt, into backbone.*" in summary
    assert "not in the file: head.weight, head.bias unused: pooler" in summary
    assert torch.load("a.ckpt")["lightning_cfg"]["warm_start"]["path"] == "memory://bucket/[red]w.pt"


def test_warm_start_class_path_instantiates():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser()
    parser.add_argument("--callback", type=L.Callback)
    parsed = parser.parse_args([f"--callback={WarmStart.__module__}.WarmStart", "--callback.path=w.pt"])
    assert parser.instantiate_classes(parsed).callback.path == "w.pt"


def test_warm_start_two_callbacks_load_both_files():
    source, recorded_weights = Regressor(), []
    for name in ("backbone", "head"):
        torch.save(getattr(source, name).state_dict(prefix=f"{name}."), f"{name}.pt")
    callbacks = (WarmStart("backbone.pt"), record_initial_weights(recorded_weights), WarmStart("head.pt"))
    make_trainer(*callbacks).fit(Regressor(), make_loader())
    assert_equal_tensors(recorded_weights[0], source.state_dict())
