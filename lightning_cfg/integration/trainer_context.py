"""The state that the callbacks of one Trainer share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_cfg.integration.call_stack import get_checkpoint_path, is_trial_run
from lightning_cfg.integration.hook_registry import HookRegistry

_CONTEXT_ATTRIBUTE = "_lightning_cfg_context"

#: Returns sections for this package's checkpoint entry, given the Trainer and the checkpoint.
type SectionCollector = Callable[[Trainer, Mapping[str, Any]], Mapping[str, Any]]


class TrainerContext:
    """The hooks and the shared state of one Trainer.

    A *call* is one ``fit``, ``validate``, ``test`` or ``predict``. Its values stay in effect until the next
    call begins, because the Trainer can still save in between. The context is pickled with its Trainer.

    Attributes:
        trainer: The Trainer.
        hooks: The wrapped Lightning methods. Every subscription is removed when a call begins.
        stage: The name of the current call, or None in a process that has made none.
        checkpoint_path: The checkpoint that the current call loads. Unlike ``trainer.ckpt_path``, it is
            available from ``setup`` on.
        is_trial: Whether the current call is a ``fast_dev_run`` or a Tuner run, which must write no file.
        section_collectors: The class name and the section collector of each attached callback.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.hooks = HookRegistry(trainer)
        self.stage: str | None = None
        self.checkpoint_path: str | None = None
        self.is_trial = False
        self.section_collectors: list[tuple[str, SectionCollector]] = []
        self._trainer_states: dict[type, Any] = {}
        self._call_states: dict[type, Any] = {}

    def get_state[T](self, state_class: type[T]) -> T:
        """Return the Trainer's instance of ``state_class``, creating it without arguments on first use."""
        return _get_instance(self._trainer_states, state_class)

    def get_call_state[T](self, state_class: type[T]) -> T:
        """Return the current call's instance of ``state_class``, creating it on first use."""
        return _get_instance(self._call_states, state_class)

    def begin_call(self, stage: str | None) -> None:
        """Discard the previous call's subscriptions and state, and read the arguments of the new call."""
        self.hooks.unsubscribe_all()
        self.section_collectors = []
        self._call_states = {}
        self.stage = stage
        self.checkpoint_path = get_checkpoint_path(self.trainer)
        self.is_trial = is_trial_run(self.trainer)


def get_context(trainer: Trainer) -> TrainerContext:
    """Return the context of ``trainer``, creating it on first use."""
    if _CONTEXT_ATTRIBUTE not in vars(trainer):
        setattr(trainer, _CONTEXT_ATTRIBUTE, TrainerContext(trainer))
    context: TrainerContext = getattr(trainer, _CONTEXT_ATTRIBUTE)
    return context


def get_callbacks(trainer: Trainer) -> Sequence[Callback]:
    """Return ``trainer.callbacks``, which Lightning does not declare to type checkers."""
    callbacks: Sequence[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def _get_instance[T](instances: dict[type, Any], state_class: type[T]) -> T:
    if state_class not in instances:
        instances[state_class] = state_class()
    instance: T = instances[state_class]
    return instance
