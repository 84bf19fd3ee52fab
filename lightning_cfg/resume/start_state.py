"""Record the state at the start of a fit, and compare it with the start of the saved fit."""

import sys
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar

from lightning_cfg.checkpoint.compare import ABSENT, Change, compare_data
from lightning_cfg.config.accessors import cfg_get
from lightning_cfg.config.pool_names import read_pool_names
from lightning_cfg.config.pools import get_pool_members, pool_key
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.freezing.schedule import FreezeSchedules
from lightning_cfg.graph.format_1 import to_format_1
from lightning_cfg.graph.formats.document import dump_document, load_document
from lightning_cfg.graph.nodes import Graph
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.integration.command_line import find_run_config, get_cli_arguments
from lightning_cfg.integration.fit_loop import get_known_train_loaders
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.trainer_context import get_callbacks, get_context
from lightning_cfg.integration.trainer_state import get_private_trainer_arguments
from lightning_cfg.loading.renaming import Renaming
from lightning_cfg.resume.callback_settings import CallbackSettings
from lightning_cfg.resume.change_policy import (
    INCIDENTAL,
    POOL,
    TRAINING,
    classify_user_setting,
    compare_settings,
)
from lightning_cfg.resume.model_changes import (
    FROZEN,
    compare_models,
    find_layout_changes,
    get_model_layout,
    make_coverage_predicate,
    summarize_graph,
)
from lightning_cfg.resume.optimizer_settings import (
    compare_optimizers,
    compare_schedulers,
    record_optimizers,
    record_scheduler,
)
from lightning_cfg.resume.setting_values import summarize_value
from lightning_cfg.saving.run_directories import CheckpointCallbacks
from lightning_cfg.snapshot.capture import to_plain_config
from lightning_cfg.snapshot.environment import capture_environment
from lightning_cfg.snapshot.model_record import serialize_model
from lightning_cfg.snapshot.recorded_config import RecordedConfig
from lightning_cfg.utils.key_paths import parse_path

_TRAINING_SETTINGS = (
    "precision",
    "world_size",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
)
_INCIDENTAL_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "log_every_n_steps",
    "default_root_dir",
)
_OTHER_TRAINING_SETTINGS = (
    "sync_batchnorm",
    "use_distributed_sampler",
    "seed",
    "matmul_precision",
    "cudnn_tf32",
)
_LENGTH_KEY = "dataset_length"
# The Trainer's settings are compared directly, and `checkpoint` only controls saving.
_INCIDENTAL_CONFIG_KEYS = ("trainer", "checkpoint")


class StartState:
    """The start of one fit, recorded as each part is created: model, optimizers and data loaders.

    In the comparison methods, ``saved_section`` is the ``resume`` section of a checkpoint.
    """

    def __init__(self, trainer: Trainer) -> None:
        """Record the model and the settings. The model must be built, but not yet loaded or wrapped."""
        self._trainer, self._redactor = trainer, Redactor()
        self._callback_settings = CallbackSettings(trainer)
        module = trainer.lightning_module
        context = get_context(trainer)
        given_configs = (
            context.get_call_state(CheckpointCallbacks).config,
            context.get_call_state(RecordedConfig).config,
        )
        configs = list(filter(None, given_configs)) or [find_run_config(RunConfig(), trainer)]
        flags = get_cli_arguments(trainer) or {}
        settings = {
            "config": to_plain_config(
                {
                    key: value
                    for key, value in configs[-1].values.items()
                    if key not in ("resume", "ckpt_path")
                }
            ),
            **_get_corpus(configs[0].values),
            "arguments": _get_known_arguments(module, flags.get("model")),
            "data": _get_known_arguments(getattr(trainer, "datamodule", None), flags.get("data")),
            "trainer": _get_trainer_settings(trainer),
            "callbacks": self._callback_settings.summarize_settings(),
            "freeze": summarize_value(context.get_call_state(FreezeSchedules).arguments),
        }
        self._redactor.collect_secrets(settings)
        self._redactor.collect_command_secrets(sys.argv)
        model = serialize_model(module, self._redactor)
        self._graph = summarize_graph(model.graph.root)
        # Kept only until `compare_model`, since it refers to the model's large attributes.
        self._serialized_model = model if context.checkpoint_path else None
        self._layout = get_model_layout(module)
        self.data: dict[str, Any] = {"model": dump_document(Graph(self._graph))}
        # Only rank zero's record is stored, and capturing the environment runs git.
        environment = capture_environment(trainer, model.symbols) if trainer.is_global_zero else {}
        environment.pop("command", None)
        self._record_parts(**settings, environment=environment)

    def record_optimizers(self) -> None:
        """Record the optimizers and schedulers, and any loader that was passed to ``fit``."""
        optimizers = self._trainer.optimizers
        schedulers = [
            record_scheduler(config.scheduler)
            | {
                "optimizer": get_optimizer_index(self._trainer, config.scheduler),
                "timing": {name: getattr(config, name) for name in ("interval", "frequency", "monitor")},
            }
            for config in self._trainer.lr_scheduler_configs
        ]
        self.data["optimizers"] = record_optimizers(
            self._trainer.lightning_module, optimizers, self._redactor
        )
        self._record_parts(schedulers=schedulers)
        self.record_loaders()

    def record_loaders(self) -> None:
        """Record the settings of the training loaders."""
        loaders = list(map(_get_loader_settings, get_known_train_loaders(self._trainer)))
        self._record_parts(loaders=loaders[0] if len(loaders) == 1 else dict(enumerate(loaders)))

    def _record_parts(self, **parts: Any) -> None:
        self._redactor.collect_secrets(parts)
        self.data |= self._redactor.redact_data(parts)

    def get_layout_changes(self) -> dict[str, str | None]:
        """Return the modules and tensor shapes that have changed since the start."""
        return find_layout_changes(self._layout, get_model_layout(self._trainer.lightning_module))

    def compare_model(self, saved_section: Mapping[str, Any], renaming: Renaming) -> list[Change]:
        """Return the changes in the model's structure, attributes and frozen parameters."""
        old, new = saved_section["start"], self.data
        already_changed = {
            name for name, saved in saved_section["drift"].items() if self._layout.get(name) == saved
        }
        model, self._serialized_model = self._serialized_model, None
        assert model is not None
        saved_graph = renaming.apply(Graph(load_document(old["model"]).root, model.graph.main))
        graph = self._graph
        if _is_format_1(old):
            graph = summarize_graph(to_format_1(model, old["environment"]["versions"]["python"]))
        changes = compare_models(saved_graph.root, graph, already_changed, is_format_1=_is_format_1(old))
        # The frozen set depends on the schedule's stage, so its arguments are compared instead.
        has_schedule = old["freeze"] or new["freeze"]
        return [
            change._replace(section=TRAINING) if change.section == FROZEN else change
            for change in changes
            if not (has_schedule and change.section == FROZEN)
        ]

    def compare_settings(self, saved_section: Mapping[str, Any]) -> list[Change]:
        """Return the changes in arguments, Trainer settings, environment and config."""
        old, new = saved_section["start"], self.data
        changes = list(
            map(
                classify_user_setting, compare_settings("model", TRAINING, old["arguments"], new["arguments"])
            )
        )
        changes += map(classify_user_setting, compare_settings("data", TRAINING, old["data"], new["data"]))
        changes += compare_settings(
            "freeze", TRAINING, *(_unwrap_single_item(side["freeze"]) for side in (old, new))
        )
        changes += _classify_trainer_changes(
            compare_settings("trainer", INCIDENTAL, old["trainer"], new["trainer"])
        )
        for name in old.get("callbacks", {}).keys() & new["callbacks"].keys():
            changes += compare_settings(
                "callbacks", INCIDENTAL, *({name: side["callbacks"][name]} for side in (old, new))
            )
        if new["environment"]:
            changes += _classify_trainer_changes(
                compare_data(INCIDENTAL, old["environment"], new["environment"])
            )
        if old["config"] and new["config"]:
            changes += _compare_corpus(old, new)
            changes += _compare_configs(old["config"], new["config"])
        return changes

    def compare_optimizers(
        self, saved_section: Mapping[str, Any], structure: Iterable[Change]
    ) -> list[Change]:
        """Return the optimizer and scheduler changes that ``structure`` does not explain."""
        old, new = saved_section["start"], self.data
        return [
            *compare_optimizers(
                old["optimizers"],
                new["optimizers"],
                saved_section["parameters"],
                make_coverage_predicate(structure),
            ),
            *compare_schedulers(old["schedulers"], new["schedulers"]),
        ]

    def compare_loaders(self, saved_section: Mapping[str, Any]) -> list[Change]:
        """Return the changes in batch size, ``drop_last`` and dataset length."""
        old, new = saved_section["start"]["loaders"], self.data["loaders"]
        changes = compare_settings("data", TRAINING, old, new) if old and new else []
        # Format 1 does not record the length, and a reloaded loader may have another one in each epoch.
        is_reloaded = bool(self._trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
        return [
            change
            for change in changes
            if not (parse_path(change.path)[-1] == _LENGTH_KEY and (change.old is ABSENT or is_reloaded))
        ]

    def apply_callback_settings(self, saved_section: Mapping[str, Any]) -> None:
        """Restore the changed callback arguments. Call this after the callbacks' state has been loaded."""
        saved_settings = saved_section["start"].get("callbacks", {})
        self._callback_settings.apply_changed_settings(saved_settings, self.data["callbacks"])


def get_optimizer_index(trainer: Trainer, scheduler: Any) -> int:
    """Return the index of the optimizer that ``scheduler`` controls."""
    stepped = getattr(scheduler, "optimizer", None)
    return next((index for index, optimizer in enumerate(trainer.optimizers) if optimizer is stepped), 0)


def _get_known_arguments(owner: Any, spec: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the constructor arguments that the hyperparameters or the CLI's ``spec`` record."""
    known = {name: value for name, value in getattr(owner, "__dict__", {}).items() if name == "batch_size"}
    known |= {**getattr(owner, "hparams", {}), **(spec or {}).get("init_args", {})}
    return {
        str(name): summarize_value(value) for name, value in known.items() if not str(name).startswith("_")
    }


def _get_trainer_settings(trainer: Trainer) -> dict[str, Any]:
    callbacks = [c for c in get_callbacks(trainer) if not is_lightning_instance(c, ModelSummary, ProgressBar)]
    settings = {name: getattr(trainer, name) for name in (*_TRAINING_SETTINGS, *_INCIDENTAL_SETTINGS)}
    return {
        **{
            name: summarize_value(value)
            for name, value in (settings | get_private_trainer_arguments(trainer)).items()
        },
        "logger": [type(logger).__name__ for logger in trainer.loggers],
        "callbacks": sorted(type(callback).__name__ for callback in callbacks),
    }


def _get_loader_settings(loader: Any) -> dict[str, Any]:
    # A loader that was given a batch sampler has no batch size of its own.
    batch_sampler = getattr(loader, "batch_sampler", None)
    batches = loader if batch_sampler is None else batch_sampler  # Its truth value would call `len`.
    settings = {name: summarize_value(getattr(batches, name, None)) for name in ("batch_size", "drop_last")}
    settings[_LENGTH_KEY] = None
    if isinstance(dataset := getattr(loader, "dataset", loader), Sized):
        with suppress(TypeError, NotImplementedError):  # As Lightning does, for an iterable without a length.
            settings[_LENGTH_KEY] = len(dataset)
    return settings


def _is_format_1(start: Mapping[str, Any]) -> bool:
    return "pool_members" not in start


def _get_corpus(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the config trains on: the pool's key and members, and the single language."""
    language_path = parse_path(read_pool_names(config.get("pool_names")).member)
    return {
        "pool": pool_key(config),
        "pool_members": get_pool_members(config),
        "language": summarize_value(cfg_get(config, *language_path)),
    }


def _compare_corpus(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Compare the pools or, between two runs without one, the languages."""
    if _is_format_1(old):  # It has the members and the language only in the config.
        old = _get_corpus(old["config"]) | {"pool": old["pool"]}
    if old["pool"] != new["pool"]:
        return compare_settings("pool", POOL, old["pool"], new["pool"])
    if old["pool_members"]:  # [a-b, c] and [a, b-c] have the same key.
        return compare_settings("pool", POOL, old["pool_members"], new["pool_members"])
    if old["pool"] or None in (old["language"], new["language"]):
        return []
    return compare_settings("language", POOL, old["language"], new["language"])


def _unwrap_single_item(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items or None


def _classify_trainer_changes(changes: Iterable[Change]) -> list[Change]:
    altering = (*_TRAINING_SETTINGS, *_OTHER_TRAINING_SETTINGS)
    return [
        change._replace(section=TRAINING) if parse_path(change.path)[-1] in altering else change
        for change in changes
        if change.path != "hardware.precision"
    ]


def _compare_configs(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    changes = []
    for change in compare_settings("config", TRAINING, old, new):
        key = parse_path(change.path)[1]
        is_incidental = key in _INCIDENTAL_CONFIG_KEYS or key.startswith(("_", "x-"))
        changes.append(
            change._replace(section=INCIDENTAL) if is_incidental else classify_user_setting(change)
        )
    return changes
