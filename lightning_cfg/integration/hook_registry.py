"""Wrap the Lightning methods that have no public hook: each once, with subscribers in a declared order."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from lightning.pytorch import Trainer


class Subscriber(enum.IntEnum):
    """The features that subscribe to hooks, from the outermost wrapper to the innermost.

    Around ``Strategy.setup``, for example, the resume records the model as it was built, the warm start then
    loads weights, and freezing comes last.
    """

    REDACTION = enum.auto()
    PREEMPTION = enum.auto()
    RESUME = enum.auto()
    STATE_RESTORER = enum.auto()
    STATE_RECORDER = enum.auto()
    LOOP_POSITION = enum.auto()
    DATALOADER_STATE = enum.auto()
    WARM_START = enum.auto()
    FREEZE = enum.auto()
    SAVING = enum.auto()
    CHECKPOINT_LOADING = enum.auto()


class Hook(enum.Enum):
    """The wrapped methods. A value is the attribute path of the method on a Trainer."""

    STRATEGY_SETUP = "strategy.setup"
    SETUP_OPTIMIZERS = "strategy.setup_optimizers"
    SAVE_CHECKPOINT = "strategy.save_checkpoint"
    LOAD_CHECKPOINT = "strategy.load_checkpoint"
    LOAD_MODEL_STATE = "strategy.load_model_state_dict"
    STRATEGY_ON_EXCEPTION = "strategy.on_exception"
    BATCH_TO_DEVICE = "strategy.batch_to_device"
    TRAINER_SAVE_CHECKPOINT = "save_checkpoint"
    RESUME_START = "_checkpoint_connector.resume_start"
    RESTORE_TRAINING_STATE = "_checkpoint_connector.restore_training_state"
    FIT_LOOP_RESET = "fit_loop.reset"
    FIT_LOOP_START = "fit_loop.on_run_start"
    FIT_LOOP_RUN = "fit_loop.run"
    TRAIN_SETUP_DATA = "fit_loop.setup_data"
    LOAD_LOADER_STATES = "fit_loop._load_combined_loader_states"
    EPOCH_START = "fit_loop.on_advance_start"
    EPOCH_END = "fit_loop.on_advance_end"
    EPOCH_LOOP_RESET = "fit_loop.epoch_loop.reset"
    EPOCH_LOOP_START = "fit_loop.epoch_loop.on_run_start"
    AFTER_BATCH = "fit_loop.epoch_loop.on_advance_end"
    BROADCAST_SIGTERM = "fit_loop.epoch_loop._broadcast_sigterm_tensor"
    LOG_BATCH_END = "_logger_connector.on_batch_end"
    VALIDATION_RUN = "fit_loop.epoch_loop.val_loop.run"
    VALIDATION_SETUP_DATA = "fit_loop.epoch_loop.val_loop.setup_data"
    SIGTERM_HANDLER = "_signal_connector._sigterm_notifier_fn"
    REQUEUE_HANDLER = "_signal_connector._slurm_sigusr_handler_fn"


@dataclass(frozen=True)
class MethodHook:
    """A method of an object that has no fixed path on the Trainer, such as one of Lightning's callbacks."""

    owner: Any
    method_name: str


#: Called with the next handler in the chain, followed by the arguments of the wrapped method.
type Interceptor = Callable[..., Any]


class HookRegistry:
    """The wrapped methods of one Trainer. Only instances are patched: never a class, and never the model."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._wrappers: list[_MethodWrapper] = []

    def intercept(self, hook: Hook | MethodHook, subscriber: Subscriber, interceptor: Interceptor) -> None:
        """Call ``interceptor(call_next, *args, **kwargs)`` instead of the method.

        It replaces an earlier subscription of ``subscriber`` to ``hook``.
        """
        wrapper = self._find_wrapper(hook)
        if wrapper is None:
            wrapper = _MethodWrapper(*self._resolve_hook(hook))
            self._wrappers.append(wrapper)
        wrapper.interceptors[subscriber] = interceptor

    def subscribe(
        self,
        hook: Hook | MethodHook,
        subscriber: Subscriber,
        make_context: Callable[..., AbstractContextManager[object]],
    ) -> None:
        """Run the method inside ``make_context(*args, **kwargs)``."""
        self.intercept(hook, subscriber, partial(_call_in_context, make_context))

    def get_method(self, hook: Hook | MethodHook) -> Callable[..., Any]:
        """Return the method as it is now, which later subscriptions to an unwrapped hook do not affect."""
        method: Callable[..., Any] = getattr(*self._resolve_hook(hook))
        return method

    def unsubscribe(self, subscriber: Subscriber, hook: Hook | MethodHook | None = None) -> None:
        """Remove the subscription to ``hook``, or by default every subscription of ``subscriber``."""
        for wrapper in [self._find_wrapper(hook)] if hook else list(self._wrappers):
            if wrapper is not None:
                wrapper.interceptors.pop(subscriber, None)
                if not wrapper.interceptors and wrapper.restore_method():
                    self._wrappers.remove(wrapper)

    def unsubscribe_all(self) -> None:
        """Remove every subscription."""
        for subscriber in Subscriber:
            self.unsubscribe(subscriber)

    def _resolve_hook(self, hook: Hook | MethodHook) -> tuple[Any, str]:
        if isinstance(hook, MethodHook):
            return hook.owner, hook.method_name
        owner_path, _, method_name = hook.value.rpartition(".")
        return attrgetter(owner_path)(self._trainer) if owner_path else self._trainer, method_name

    def _find_wrapper(self, hook: Hook | MethodHook) -> "_MethodWrapper | None":
        owner, method_name = self._resolve_hook(hook)
        for wrapper in self._wrappers:
            if wrapper.owner is owner and wrapper.method_name == method_name:
                return wrapper
        return None


class _MethodWrapper:
    """The instance attribute that replaces one method. Unlike a closure, it can be pickled."""

    def __init__(self, owner: Any, method_name: str) -> None:
        self.owner = owner
        self.method_name = method_name
        self.interceptors: dict[Subscriber, Interceptor] = {}
        self._method: Callable[..., Any] = getattr(owner, method_name)
        self._was_instance_attribute = method_name in vars(owner)
        setattr(owner, method_name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call_next = self._method
        for subscriber in sorted(self.interceptors, reverse=True):
            call_next = partial(self.interceptors[subscriber], call_next)
        return call_next(*args, **kwargs)

    def restore_method(self) -> bool:
        """Restore the original method and return True, unless other code has since wrapped this wrapper."""
        if vars(self.owner).get(self.method_name) is not self:
            return False
        delattr(self.owner, self.method_name)
        if self._was_instance_attribute:
            setattr(self.owner, self.method_name, self._method)
        return True


def _call_in_context(
    make_context: Callable[..., AbstractContextManager[object]],
    call_next: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with make_context(*args, **kwargs):
        return call_next(*args, **kwargs)
