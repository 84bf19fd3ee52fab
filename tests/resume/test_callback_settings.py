import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from tests.resume.support import LAST_CHECKPOINT, StochasticModel, get_recorded_changes, resume_fit, run_fit


class Annealing(L.Callback):
    """Stores both arguments in its state, and updates one of them during training."""

    def __init__(self, temperature=8.0, factor=0.5):
        self.temperature, self._factor = temperature, factor

    def on_train_epoch_start(self, trainer, pl_module):
        self.temperature *= self._factor

    def state_dict(self):
        return {"values": [self.temperature, self._factor]}

    def load_state_dict(self, state_dict):
        self.temperature, self._factor = state_dict["values"]


class ForwardingEarlyStopping(EarlyStopping):
    def __init__(self, monitor, **kwargs):
        super().__init__(monitor, **kwargs)


@pytest.mark.parametrize("callback_class", [EarlyStopping, ForwardingEarlyStopping])
def test_resume_changed_patience_applies(callback_class):
    run_fit(StochasticModel(), callback_class("flat", patience=3), epochs=2)
    callback = callback_class("flat", patience=10)
    resume_fit(StochasticModel(), callback, epochs=3, strict=True)
    assert (callback.patience, callback.wait_count) == (10, 2)
    assert get_recorded_changes()[f"callbacks.{callback_class.__name__}.patience"] == {
        "old": 3,
        "new": 10,
        "accepted": False,
    }


def test_resume_format_1_record_applies_changed_patience():
    run_fit(StochasticModel(), EarlyStopping("flat", patience=3), Annealing())
    checkpoint = torch.load(LAST_CHECKPOINT)
    del checkpoint["lightning_cfg"]["resume"]["start"]["callbacks"]
    torch.save(checkpoint, LAST_CHECKPOINT)
    early_stopping, annealing = EarlyStopping("flat", patience=10), Annealing()
    resume_fit(StochasticModel(), early_stopping, annealing)
    assert (early_stopping.patience, annealing.temperature) == (10, 2.0)


@pytest.mark.parametrize(
    ("arguments", "expected"), [({}, 2.0), ({"factor": 0.25}, 1.0), ({"temperature": 6.0}, 3.0)]
)
def test_resume_custom_callback_applies_only_changed_arguments(arguments, expected):
    run_fit(StochasticModel(), Annealing())
    callback = Annealing(**arguments)
    resume_fit(StochasticModel(), callback)
    assert callback.temperature == expected
