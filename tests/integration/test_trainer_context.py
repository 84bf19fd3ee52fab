from dataclasses import dataclass, field

import pytest

from lightning_cfg.callbacks.base import RunCallback
from lightning_cfg.integration.trainer_context import get_context
from tests.support import Regressor, make_loader, make_trainer


@dataclass
class Names:
    values: list = field(default_factory=list)


class Publisher(RunCallback):
    def __init__(self, name, error=None):
        self.name, self.error, self.observed = name, error, []

    def attach(self, context):
        context.get_call_state(Names).values.append(self.name)
        context.get_state(Names).values.append(self.name)

    def setup(self, trainer, pl_module, stage):
        super().setup(trainer, pl_module, stage)
        context = get_context(trainer)
        self.observed.append(
            (context.stage, context.checkpoint_path, [*context.get_call_state(Names).values])
        )
        error, self.error = self.error, None
        if error:
            raise error


def test_attach_every_call_precedes_all_setup_hooks():
    first, second = Publisher("a"), Publisher("b")
    trainer = make_trainer(first, second, enable_checkpointing=False)
    trainer.fit(Regressor(), make_loader(), make_loader())
    trainer.save_checkpoint("model.ckpt")
    trainer.validate(Regressor(), make_loader(), ckpt_path="model.ckpt", verbose=False)
    expected = [("fit", None, ["a", "b"]), ("validate", "model.ckpt", ["a", "b"])]
    assert first.observed == second.observed == expected
    assert get_context(trainer).get_state(Names).values == ["a", "b", "a", "b"]


def test_attach_after_failed_setup_begins_new_call():
    second = Publisher("b")
    trainer = make_trainer(Publisher("a", OSError("disk")), second, enable_checkpointing=False)
    with pytest.raises(OSError, match="disk"):
        trainer.fit(Regressor(), make_loader(), make_loader())
    trainer.validate(Regressor(), make_loader(), verbose=False)
    assert second.observed == [("validate", None, ["a", "b"])]


@pytest.mark.parametrize("fast_dev_run", [False, True])
def test_context_fast_dev_run_is_trial(fast_dev_run):
    trainer = make_trainer(Publisher("a"), fast_dev_run=fast_dev_run)
    trainer.fit(Regressor(), make_loader(), make_loader())
    assert get_context(trainer).is_trial is fast_dev_run
