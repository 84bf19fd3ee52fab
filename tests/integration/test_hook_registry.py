import inspect
import pickle
from contextlib import contextmanager
from itertools import permutations
from operator import attrgetter

import lightning.pytorch
import pytest
import pytorch_lightning

from lightning_cfg import default_callbacks
from lightning_cfg.integration.hook_registry import Hook, HookRegistry, MethodHook, Subscriber
from lightning_cfg.integration.trainer_context import get_context
from tests.support import Regressor, make_loader, make_trainer

SUBSCRIBERS = (Subscriber.RESUME, Subscriber.WARM_START, Subscriber.FREEZE)
PARAMETER_NAMES = {
    Hook.STRATEGY_SETUP: ["trainer"],
    Hook.SETUP_OPTIMIZERS: ["trainer"],
    Hook.SAVE_CHECKPOINT: ["checkpoint", "filepath", "storage_options"],
    Hook.LOAD_CHECKPOINT: ["checkpoint_path", "weights_only"],
    Hook.LOAD_MODEL_STATE: ["checkpoint", "strict"],
    Hook.STRATEGY_ON_EXCEPTION: ["exception"],
    Hook.BATCH_TO_DEVICE: ["batch", "device", "dataloader_idx"],
    Hook.TRAINER_SAVE_CHECKPOINT: ["filepath", "weights_only", "storage_options"],
    Hook.RESUME_START: ["checkpoint_path", "weights_only"],
    Hook.RESTORE_TRAINING_STATE: [],
    Hook.FIT_LOOP_RESET: [],
    Hook.FIT_LOOP_START: [],
    Hook.FIT_LOOP_RUN: [],
    Hook.TRAIN_SETUP_DATA: [],
    Hook.LOAD_LOADER_STATES: [],
    Hook.EPOCH_START: [],
    Hook.EPOCH_END: [],
    Hook.EPOCH_LOOP_RESET: [],
    Hook.EPOCH_LOOP_START: ["data_fetcher"],
    Hook.AFTER_BATCH: ["data_fetcher"],
    Hook.BROADCAST_SIGTERM: [],
    Hook.LOG_BATCH_END: [],
    Hook.VALIDATION_RUN: ["args", "kwargs"],  # Decorated without `functools.wraps`.
    Hook.VALIDATION_SETUP_DATA: [],
    Hook.SIGTERM_HANDLER: ["signum", "_"],
    Hook.REQUEUE_HANDLER: ["signum", "_"],
}


class Owner:
    def __init__(self):
        self.events = []
        self.hook = MethodHook(self, "add_one")

    def add_one(self, value):
        return value + 1

    def make_recorder(self, subscriber):
        @contextmanager
        def record_call(value):
            self.events.append(subscriber)
            yield

        return record_call


@pytest.mark.parametrize("pl", [lightning.pytorch, pytorch_lightning], ids=lambda pl: pl.__name__)
@pytest.mark.parametrize("hook", Hook, ids=lambda hook: hook.name)
def test_hook_installed_lightning_has_expected_signature(pl, hook):
    method = attrgetter(hook.value)(pl.Trainer(accelerator="cpu", logger=False))
    assert list(inspect.signature(method).parameters) == PARAMETER_NAMES[hook]


@pytest.mark.parametrize("order", list(permutations(SUBSCRIBERS)))
def test_subscribe_any_order_runs_in_declared_order(order):
    owner, registry = Owner(), HookRegistry(None)
    for subscriber in order:
        registry.subscribe(owner.hook, subscriber, owner.make_recorder(subscriber))
    remaining = list(SUBSCRIBERS)
    for subscriber in order:
        owner.events.clear()
        assert (owner.add_one(1), owner.events) == (2, remaining)
        registry.unsubscribe(subscriber)
        remaining.remove(subscriber)
    assert "add_one" not in vars(owner)


def test_intercept_second_subscription_replaces_first():
    owner, registry = Owner(), HookRegistry(None)
    for factor in (10, 100):
        registry.intercept(
            owner.hook, Subscriber.SAVING, lambda call_next, value, factor=factor: call_next(value * factor)
        )
    assert owner.add_one(2) == 201


def test_unsubscribe_method_wrapped_by_other_code_keeps_that_wrapper():
    owner, registry = Owner(), HookRegistry(None)
    registry.subscribe(owner.hook, Subscriber.FREEZE, owner.make_recorder("first"))
    wrapped = owner.add_one
    owner.add_one = lambda value: -wrapped(value)
    registry.unsubscribe_all()
    assert (owner.add_one(1), owner.events) == (-2, [])
    registry.subscribe(owner.hook, Subscriber.FREEZE, owner.make_recorder("second"))
    assert (owner.add_one(1), owner.events) == (-2, ["second"])


def test_registry_after_several_calls_restores_every_method():
    model, trainer = Regressor(), make_trainer(*default_callbacks({"checkpoint": {"dir": "run"}}))
    trainer.fit(model, make_loader(), make_loader(4))
    trainer.validate(model, make_loader(4), verbose=False)
    assert inspect.ismethod(trainer.strategy.setup)
    get_context(trainer).hooks.unsubscribe_all()
    assert [hook for hook in Hook if not inspect.ismethod(attrgetter(hook.value)(trainer))] == []


def test_trainer_after_fit_pickles_with_its_context():
    trainer = make_trainer(*default_callbacks({"checkpoint": {"dir": "run"}}))
    trainer.fit(Regressor(), make_loader(), make_loader(4))
    restored = pickle.loads(pickle.dumps(trainer))
    assert get_context(restored).trainer is restored
