"""Capture the config, environment and recipe of a fit, with secrets removed."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from lightning.pytorch import Trainer

from lightning_cfg.config.run_config import RunConfig, escape_config
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.formats.to_data import to_data
from lightning_cfg.graph.nodes import is_scalar
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.graph.serializer import SerializedGraph, serialize
from lightning_cfg.integration.command_line import get_job_overrides
from lightning_cfg.snapshot.blob_cache import BlobCache
from lightning_cfg.snapshot.environment import capture_environment
from lightning_cfg.snapshot.recipe import serialize_recipe
from lightning_cfg.utils.plain_data import to_plain_data


@dataclass
class FitRecord:
    """The record of a fit's start.

    Attributes:
        config: The resolved config.
        runnable_config: The config for a file to run again. A secret from the environment is a placeholder.
        origins: The source of each config value, by path.
        environment: Versions, commit, seed, command line and hardware.
        recipe: The constructor calls.
        model: The model's graph.
    """

    config: dict[Any, Any]
    runnable_config: dict[Any, Any]
    origins: dict[str, Any]
    environment: dict[str, Any]
    recipe: SerializedGraph
    model: SerializedGraph

    @classmethod
    def capture(
        cls,
        trainer: Trainer,
        config: RunConfig,
        redactor: Redactor,
        serialize_model: Callable[[], SerializedGraph],
    ) -> Self:
        """Capture the record. ``serialize_model`` is called once ``redactor`` knows the other secrets."""
        values = to_plain_config(config.values)
        recipe = serialize_recipe(trainer, config.values)
        redactor.collect_secrets(values)
        redactor.collect_command_secrets(sys.argv)
        redactor.collect_graph_secrets(recipe.graph.root)
        model = serialize_model()
        BlobCache().redact_and_encode(recipe, redactor)
        for data in (recipe.data, model.data):  # The files may be written after training has changed these.
            data.update(
                {path: copy.copy(value) for path, value in data.items() if type(value) in (dict, list)}
            )
        environment = capture_environment(trainer, model.symbols)
        environment["command"] = redactor.redact_command(environment["command"])
        if (overrides := get_job_overrides(trainer)) is not None:
            environment["overrides"] = redactor.redact_command(overrides)
        origins = {path: origin._asdict() for path, origin in config.origins.items()}
        return cls(
            config=redactor.redact_data(values),
            runnable_config=redactor.redact_data(escape_config(values), from_environment=True),
            origins=redactor.redact_data(origins),
            environment=environment,
            recipe=recipe,
            model=model,
        )

    def get_sections(self) -> dict[str, Any]:
        """Return the sections that are the same in every checkpoint of the fit."""
        return {
            "config": self.config,
            "origins": self.origins,
            "environment": self.environment,
            "recipe": dump_document(self.recipe.graph),
        }


def to_plain_config(value: Any) -> Any:
    """Convert a config to plain data. An object that a file cannot spell gets its YAML form."""
    return to_plain_data(value, _to_yaml_form, preprocess=_replace_large_integer)


def _to_yaml_form(value: Any) -> Any:
    return to_data(serialize(value).graph.root)


def _replace_large_integer(value: Any, depth: int) -> Any:
    """Replace an integer that torch's restricted loading rejects, as a value or as a key."""
    if isinstance(value, Mapping) and any(map(_is_large_integer, value)):
        return {hex(key) if _is_large_integer(key) else key: item for key, item in value.items()}
    return _to_yaml_form(value) if _is_large_integer(value) else value


def _is_large_integer(value: Any) -> bool:
    return type(value) is int and not is_scalar(value)
