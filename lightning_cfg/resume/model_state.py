"""Store what training changes in a model, its data module and its callbacks besides their ``state_dict``."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.integration.fit_loop import get_loaders
from lightning_cfg.integration.logged_metrics import is_metric_computed
from lightning_cfg.integration.loop_position import get_keyed_callbacks, is_user_object, overrides_hook
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.trainer_context import get_context
from lightning_cfg.params.frozen_method import restore_frozen_methods
from lightning_cfg.params.traversal import iter_modules
from lightning_cfg.params.wrappers import strip_wrappers
from lightning_cfg.reflection.handler_results import Omitted
from lightning_cfg.resume.attribute_state import Attribute, AttributeTracker, BatchDataError, find_generators
from lightning_cfg.resume.rng_state import RandomSources
from lightning_cfg.snapshot.attribute_usage import AttributeUsage
from lightning_cfg.snapshot.omissions import OmissionTracker, iter_leaves

_CONTAINER_TYPES = (list, dict, set, deque)
_MAX_TEXT_HASHES = 50_000


def find_random_sources(trainer: Trainer) -> RandomSources:
    """Return the global generators, and those that the loaders, the model and the data module hold."""
    loaders = {
        f"{stage}.{index}": loader
        for stage in ("train", "val")
        for index, loader in enumerate(get_loaders(trainer, stage))
    }
    # A generator that a loader shares with another object keeps the name that format 1 gave it.
    generators = find_generators(loaders)
    known_ids = set(map(id, generators.values()))
    generators |= {
        path: item
        for path, item in find_generators(_get_model_roots(trainer)).items()
        if id(item) not in known_ids
    }
    return RandomSources(generators, trainer.strategy.root_device)


class BatchTracker(OmissionTracker):
    """Recognizes the tensors of a Trainer's batches, and the text of its first and latest ones."""

    def __init__(self) -> None:
        super().__init__()
        self._first_hashes: set[int] = set()
        self._latest_hashes: deque[int] = deque(maxlen=_MAX_TEXT_HASHES)

    def contains_batch(self, value: Any) -> bool:
        """Return whether ``value`` holds a view or a string of a recorded batch."""
        hashes = set(_iter_text_hashes(value)) if self._first_hashes else set()
        if hashes and not (hashes.isdisjoint(self._first_hashes) and hashes.isdisjoint(self._latest_hashes)):
            return True
        return super().contains_batch(value)

    def transfer_batch(self, call_next: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Intercept ``Strategy.batch_to_device``, and record the batch that it returns."""
        batch = call_next(*args, **kwargs)
        self.record_batch(batch)
        hashes = _iter_text_hashes(batch)
        if len(self._first_hashes) < _MAX_TEXT_HASHES:
            self._first_hashes.update(hashes)
        else:
            self._latest_hashes.extend(hashes)
        return batch


def _count_numbers(container: Any) -> float:
    """Return the count of numbers, or infinity for other content. Lists in a dict count separately."""
    if isinstance(container, dict):
        counts = [_count_numbers(item) for item in container.values() if isinstance(item, _CONTAINER_TYPES)]
        scalars = [item for item in container.values() if not isinstance(item, _CONTAINER_TYPES)]
        return max([*counts, _count_numbers(scalars)])
    leaves = [leaf for item in container for leaf in (item.values() if isinstance(item, dict) else (item,))]
    are_numbers = all(isinstance(leaf, int | float) or getattr(leaf, "ndim", None) == 0 for leaf in leaves)
    return len(leaves) if are_numbers else math.inf


def _iter_text_hashes(value: Any) -> Iterator[int]:
    return (hash(leaf) for leaf in iter_leaves(value, set()) if type(leaf) is str and leaf)


class ModelState:
    """Captures what has changed since its construction, which follows the ``on_train_start`` hooks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        context = get_context(trainer)
        self._batches = context.get_state(BatchTracker)
        #: What the model graph would omit, by ``id``. It is computed at most once per capture.
        self._substitutes: dict[int, Any] | None = None
        redactor = context.get_state(Redactor)
        self.attributes = AttributeTracker(
            lambda: _get_model_roots(trainer), self._is_model_state, redactor, self._check_model_value
        )
        self._callback_attributes = AttributeTracker(
            lambda: _get_reducing_callbacks(trainer),
            redactor=redactor,
            check_value=self._check_callback_value,
        )
        self._initial_flags = self._get_flags({})
        #: The trackers that the last ``capture_state`` used.
        self.captured_trackers = [self.attributes]

    def capture_state(self, training_modes: Mapping[int, bool], is_epoch_end_pending: bool) -> dict[str, Any]:
        """Return the state.

        Args:
            training_modes: The ``training`` flags from before a running validation, by module ``id``.
            is_epoch_end_pending: Whether ``on_train_epoch_end`` would be the first training hook after a
                resume. A callback that reduces the step outputs would then find none.
        """
        flags = self._get_flags(training_modes)
        self.captured_trackers = [
            self.attributes,
            *([self._callback_attributes] if is_epoch_end_pending else []),
        ]
        return {
            "attributes": self.capture_attributes(),
            "callback_attributes": self._callback_attributes.capture_state() if is_epoch_end_pending else {},
            "flags": {
                path: value for path, value in flags.items() if value != self._initial_flags.get(path, value)
            },
        }

    def restore_state(
        self, state: Mapping[str, Any], is_excluded: Callable[[str], bool], restores_flags: bool
    ) -> None:
        """Restore the result of ``capture_state``, except the attributes whose paths are excluded."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        self.attributes.restore_state(state["attributes"], device, is_excluded)
        self._callback_attributes.restore_state(state["callback_attributes"], device)
        flags = state["flags"]
        trainer.accumulate_grad_batches = int(
            flags.get("accumulate_grad_batches", trainer.accumulate_grad_batches)
        )
        if not (restores_flags and flags):
            return
        for path, module in iter_modules(trainer.lightning_module):
            module.training = bool(flags.get(f"training:{path}", module.training))
            restore_frozen_methods(module)
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad_(
                flags.get(f"requires_grad:{strip_wrappers(name)}", parameter.requires_grad)
            )

    def _get_flags(self, training_modes: Mapping[int, bool]) -> dict[str, int]:
        """Return what ``on_train_epoch_start`` hooks commonly set, which a resumed epoch does not run."""
        model = self._trainer.lightning_module
        flags = {"accumulate_grad_batches": self._trainer.accumulate_grad_batches}
        seen_ids = {id(None)}
        for path, module in iter_modules(model):
            flags[f"training:{path}"] = training_modes.get(id(module), module.training)
            for name, parameter in vars(module)["_parameters"].items():
                if id(parameter) not in seen_ids:
                    seen_ids.add(id(parameter))
                    flags[f"requires_grad:{path}{'.' if path else ''}{name}"] = parameter.requires_grad
        return flags

    def _analyze_usage(self, attribute: Attribute) -> AttributeUsage:
        classes = {type(attribute.owner), *map(type, _get_model_roots(self._trainer).values())}
        return AttributeUsage(classes, ())

    def capture_attributes(self) -> dict[str, Any]:
        """Return the changed attributes of the model and the data module."""
        self._substitutes = None
        return self.attributes.capture_state()

    def _check_model_value(self, attribute: Attribute) -> None:
        self._reject_batch(attribute)
        if isinstance(attribute.value, _CONTAINER_TYPES):
            if self._substitutes is None:
                self._substitutes = self._batches.find_substitutes(self._trainer.lightning_module)
            items = attribute.value.values() if isinstance(attribute.value, dict) else attribute.value
            for container in (
                attribute.value,
                *(item for item in items if isinstance(item, _CONTAINER_TYPES)),
            ):
                if isinstance(self._substitutes.get(id(container)), Omitted):
                    self._reject_sample_values(attribute, container)

    def _check_callback_value(self, attribute: Attribute) -> None:
        self._reject_batch(attribute)
        if isinstance(attribute.value, _CONTAINER_TYPES):
            self._reject_sample_values(attribute, attribute.value)

    def _reject_sample_values(self, attribute: Attribute, step_outputs: Any) -> None:
        """Accept at most one number per batch, because a copy of batch data looks like any other value."""
        loop = self._trainer.fit_loop
        batch_count = loop.total_batch_idx + 1 + loop.epoch_loop.val_loop.batch_progress.total.ready
        # A list that each epoch clears can hold samples and still be shorter than the run.
        if step_outputs and (
            _count_numbers(step_outputs) > batch_count
            or self._analyze_usage(attribute).is_extended(attribute.name)
        ):
            raise BatchDataError("it collects more than one number per batch, which may be batch data")

    def _reject_batch(self, attribute: Attribute) -> None:
        if self._batches.contains_batch(attribute.value):
            raise BatchDataError("it contains batch data, which is not stored")

    def _is_model_state(self, attribute: Attribute, baseline: Any) -> bool:
        """Exclude a cached batch that no method uses, and all of a data module but its own numbers."""
        if type(attribute.value) is list and is_metric_computed(self._trainer, attribute.owner):
            return False
        if self._batches.contains_batch(attribute.value):
            usage = self._analyze_usage(attribute)
            return usage.is_read(attribute.name) or usage.is_appended_to(attribute.name)
        # A data module holds datasets and their caches.
        if not attribute.path.startswith("datamodule."):
            return True
        return attribute.owner is self._trainer.datamodule and type(attribute.value) in (int, float)  # type: ignore[attr-defined]


def _get_model_roots(trainer: Trainer) -> dict[str, Any]:
    model = trainer.lightning_module
    roots: dict[str, Any] = {f"model.{path}".rstrip("."): module for path, module in iter_modules(model)}
    if isinstance(hparams := vars(model).get("_hparams"), dict):
        roots["model.hparams"] = hparams
    if (datamodule := getattr(trainer, "datamodule", None)) is not None:
        roots["datamodule"] = datamodule
    return roots


def _get_reducing_callbacks(trainer: Trainer) -> dict[str, Any]:
    return {
        key: callback
        for key, callback in get_keyed_callbacks(trainer).items()
        if is_user_object(callback)
        and not is_lightning_instance(callback, Checkpoint, ProgressBar)
        and overrides_hook(callback, "on_train_batch_end")
        and overrides_hook(callback, "on_train_epoch_end")
        and not overrides_hook(callback, "state_dict")
    }
