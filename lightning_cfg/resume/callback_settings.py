"""Keep a checkpoint from overriding a changed callback argument, such as ``EarlyStopping.patience``."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_cfg.checkpoint.compare import are_settings_equal
from lightning_cfg.integration.namespaces import PACKAGES, get_counterparts, is_lightning_instance
from lightning_cfg.integration.trainer_context import get_callbacks
from lightning_cfg.resume.setting_values import summarize_value
from lightning_cfg.utils.signatures import get_signature


class CallbackSettings:
    """The attributes that hold the constructor arguments of stateful callbacks, before any state is loaded.

    Checkpoint callbacks are excluded: they restore their ranking, but none of their arguments.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._callbacks: dict[str, Callback] = {}
        class_counts: Counter[str] = Counter()
        for callback in filter(_restores_state, get_callbacks(trainer)):
            name = type(callback).__name__
            self._callbacks[f"{name}#{class_counts[name]}" if class_counts[name] else name] = callback
            class_counts[name] += 1
        self._attributes = {
            name: _get_argument_attributes(callback) for name, callback in self._callbacks.items()
        }

    def summarize_settings(self) -> dict[str, dict[str, Any]]:
        """Return the attributes as plain data, by callback name."""
        return {name: summarize_value(attributes) for name, attributes in self._attributes.items()}

    def apply_changed_settings(self, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
        """Reset each attribute whose summary differs between the start of the saved fit and of this fit.

        An unchanged argument keeps the checkpoint's value, because the callback may update it during
        training. Lightning's callbacks never do, so theirs are reset even if ``saved`` has no record of them.
        """
        for name, callback in self._callbacks.items():
            for attribute, value in self._attributes[name].items():
                if attribute in saved.get(name, ()):
                    is_changed = not are_settings_equal(saved[name][attribute], current[name][attribute])
                else:
                    is_changed = type(callback).__module__.startswith(PACKAGES) and type(value) in (
                        int,
                        float,
                    )
                if is_changed:
                    setattr(callback, attribute, value)


def _restores_state(callback: Callback) -> bool:
    if is_lightning_instance(callback, Checkpoint) or type(callback).__module__.startswith("lightning_cfg."):
        return False
    hook_names = ("load_state_dict", "on_load_checkpoint")
    return any(
        getattr(type(callback), name) not in get_counterparts(getattr(Callback, name)) for name in hook_names
    )


def _get_argument_attributes(callback: Callback) -> dict[str, Any]:
    attributes = vars(callback)
    # A subclass often forwards `**kwargs` to the constructor that declares the arguments.
    constructors = [
        vars(base)["__init__"] for base in type(callback).__mro__[:-1] if "__init__" in vars(base)
    ]
    parameter_names = [name for constructor in constructors for name in get_signature(constructor).parameters]
    candidates = (candidate for name in parameter_names for candidate in (name, f"_{name}"))
    return {name: attributes[name] for name in candidates if name in attributes}
