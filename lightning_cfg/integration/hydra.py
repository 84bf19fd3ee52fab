"""Read the running Hydra job. Hydra is never imported here: a program that runs a job has imported it."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from torch import nn

from lightning_cfg.config.nodes import from_plain, iter_leaf_values
from lightning_cfg.config.run_config import RunConfig, to_run_config
from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.key_paths import format_path


class HydraJob(NamedTuple):
    """The composed config of a job, resolved, and the job's own overrides, also under ``--multirun``."""

    config: RunConfig
    overrides: list[str]


def find_hydra_job() -> HydraJob | None:
    """Return the job whose task function is running in this thread, or None.

    ``HydraConfig`` has only Hydra's own settings, and ``.hydra/config.yaml`` is optional and lacks the task
    function's changes, so the config is read from the frame that called the task function.
    """
    if (module := sys.modules.get("hydra.core.utils")) is None:
        return None
    for frame in _iter_frames():
        if frame.f_code is module.run_job.__code__:
            overrides = module.HydraConfig.get().overrides.task
            return HydraJob(to_run_config(frame.f_locals["task_cfg"]), list(overrides))
    return None


def reject_instantiated_models(config: RunConfig) -> None:
    """Raise ``ConfigError`` if ``hydra.utils.instantiate`` has built a model inside a callback's ``cfg``."""
    module_names = (frame.f_globals.get("__name__", "") for frame in _iter_frames())
    if not any(name.startswith("hydra._internal.instantiate") for name in module_names):
        return
    for path, value in iter_leaf_values(from_plain(config.values, "cfg")):
        if isinstance(value, nn.Module):
            raise ConfigError(
                f"cfg.{format_path(path)} is a second {type(value).__name__}, which Hydra instantiated from "
                "the `_target_` inside `cfg`. Remove `cfg`: Snapshot records the job's config without it. "
                "Or add `_recursive_: false` beside `cfg`."
            )


def _iter_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
