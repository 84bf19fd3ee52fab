"""Choose a run's ``version_<n>`` directory for ``if_exists: version``."""

import hashlib
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_cfg.checkpoint.directory.listing import (
    RunDirectory,
    RunMetadata,
    as_mapping,
    canonicalize_path,
    get_relative_name,
)
from lightning_cfg.checkpoint.directory.ownership import RunPlan
from lightning_cfg.checkpoint.directory.versions import is_version_name, iter_matching_versions
from lightning_cfg.config.run_config import RunConfig
from lightning_cfg.graph.redaction.redactor import redact_secrets
from lightning_cfg.utils.filesystem import strip_credentials
from lightning_cfg.utils.plain_data import to_plain_data

# Settings that a continued run may change. They do not identify a version.
_IGNORED_KEYS = {"ckpt_path", "weights_only", "verbose", "resume", "hardware", "checkpoint", "trainer"}
_TRAINING_LIMIT_KEYS = {"max_epochs", "min_epochs", "max_steps", "min_steps", "max_time"}
_TRAINER_KEYS = {
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "overfit_batches",
    "precision",
    "callbacks",
}


def compute_digests(config: RunConfig, trainer: Trainer | None) -> dict[str, str]:
    """Return the digests that identify a version: of the config and, given a Trainer, the hyperparameters."""
    values = {key: value for key, value in config.values.items() if key not in _IGNORED_KEYS}
    trainer_values = as_mapping(config.values.get("trainer"))
    values["trainer"] = {key: value for key, value in trainer_values.items() if key in _TRAINER_KEYS}
    values["from_pretrained"] = as_mapping(config.values.get("checkpoint")).get("from_pretrained")
    digests = {"config": _compute_digest(values)}
    if trainer is not None:
        for name, owner in (
            ("model", trainer.lightning_module),
            ("data", getattr(trainer, "datamodule", None)),
        ):
            if owner is not None:
                digests[name] = _compute_digest(owner.hparams_initial)
    return digests


def find_matching_version(root: str, digests: Mapping[str, str], extension: str, depth: int) -> str | None:
    """Return the newest version that has ``digests`` and holds a checkpoint."""
    paths = iter_matching_versions(root, digests)
    return next(
        (path for path in paths if RunDirectory(path, extension=extension, depth=depth).checkpoints), None
    )


def find_continued_version(root: str, resume_path: str | None, previous_run: RunPlan | None) -> str | None:
    """Return the version that a fit continues, through its checkpoint or its Trainer's previous fit."""
    if resume_path is None:
        names = [get_relative_name(path, root) for path in (previous_run.directories if previous_run else [])]
    else:
        names = [get_relative_name(canonicalize_path(resume_path), canonicalize_path(root))]
        # A SLURM requeue, or another callback, writes the run's checkpoints elsewhere.
        stored_directories = sorted(RunMetadata.read(resume_path).directories)
        names += [get_relative_name(path, strip_credentials(root)) for path in stored_directories]
    version_names = (name.partition("/")[0] for name in names if name)
    return next((posixpath.join(root, name) for name in version_names if is_version_name(name)), None)


def _compute_digest(values: Mapping[Any, Any]) -> str:
    plain_values = to_plain_data(
        {key: value for key, value in values.items() if key not in _TRAINING_LIMIT_KEYS}, _describe_object
    )
    text = json.dumps(_sort_keys(redact_secrets(plain_values)))
    return hashlib.sha256(text.encode()).hexdigest()


def _describe_object(value: Any) -> Any:
    """Describe an object in a way that is equal in every process, so without its address."""
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return type(value).__qualname__ if " at 0x" in (text := repr(value)) else text


def _sort_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {repr(key): _sort_keys(value[key]) for key in sorted(value, key=repr)}
    return list(map(_sort_keys, value)) if isinstance(value, list) else value
