"""Write and read the two checkpoint sections of ``ResumeGuard``."""

import struct
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_cfg.checkpoint.schema import RESUME_SECTION, RESUME_STATE_SECTION
from lightning_cfg.integration.loop_position import Phase, validate_position
from lightning_cfg.resume.optimizer_settings import get_parameter_names
from lightning_cfg.resume.start_state import StartState
from lightning_cfg.resume.state_codec import encode_state
from lightning_cfg.resume.state_recorder import TrainingState

_FIELD_TYPES = {
    "start": dict,
    "drift": dict,
    "parameters": list,
    "history": list,
    "epoch": int,
    "step": int,
    "rank_count": int,
}


def make_sections(
    trainer: Trainer, start: StartState, history: list[dict[str, Any]], state: TrainingState | None
) -> dict[str, Any]:
    """Return the sections. The first is small and plain, so that it can be read before the checkpoint."""
    sections: dict[str, Any] = {
        RESUME_SECTION: {
            "start": start.data,
            "drift": start.get_layout_changes(),
            "parameters": get_parameter_names(trainer.lightning_module, trainer.optimizers),
            "history": history,
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "loop": state.loop if state else None,
            "rank_count": state.rank_count if state else 0,
        }
    }
    if state and state.ranks:
        sections[RESUME_STATE_SECTION] = {"ranks": state.ranks, "rewind": state.rewind}
    return sections


def parse_resume_section(section: Mapping[str, Any], trainer: Trainer) -> dict[str, Any]:
    """Return a stored resume section in the current format.

    Raises:
        LookupError, TypeError, ValueError: If the section is malformed.
    """
    parsed = dict(section) if "loop" in section else _upgrade_format_1(section)
    for key, expected_type in _FIELD_TYPES.items():
        if not isinstance(parsed[key], expected_type):
            raise TypeError(
                f"{key} must be of type {expected_type.__name__}, got {type(parsed[key]).__name__}"
            )
    if parsed["loop"] is not None and (parsed["loop"]["phase"] is not None or "loop" in section):
        validate_position(parsed["loop"], trainer)
    return parsed


def read_training_state(section: Mapping[str, Any], state_section: Any) -> TrainingState | None:
    """Return the saved state, given a parsed resume section and the checkpoint's raw state section."""
    if section["loop"] is None:
        return None
    if "ranks" in section:
        return TrainingState(
            section["loop"], section["rank_count"], list(map(_upgrade_rank_state, section["ranks"]))
        )
    return TrainingState(
        section["loop"], section["rank_count"], state_section["ranks"], state_section["rewind"]
    )


def _upgrade_format_1(section: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a section of format 1, which has a position only if the epoch had no batch left."""
    ranks = section["ranks"]
    if not isinstance(ranks, list):
        raise TypeError(f"ranks must be of type list, got {type(ranks).__name__}")
    if not ranks:
        return {**section, "loop": None, "rank_count": 0}
    phase = ranks[0]["loop"]["at"]
    reasons = {
        None: "the loaders restart at the first batch of the epoch",
        Phase.BATCH_END: "on_train_epoch_end of the saved epoch is skipped",
    }
    loop = {
        "phase": phase,
        # Format 1 does not hold the step outputs that `on_train_epoch_end` may reduce.
        "pending_hooks": None if phase == Phase.BATCH_END else [],
        "is_epoch_finished": phase is not None,
        "progress": None,
        "checkpoint_counters": {},
        "inexact": {"format_1": reasons[phase]} if phase in reasons else {},
    }
    return {**section, "loop": loop, "rank_count": len(ranks)}


def _upgrade_rank_state(state: Mapping[str, Any]) -> dict[str, Any]:
    loop = state["loop"]
    metrics = {name: torch.tensor(value, dtype=torch.float64) for name, value in loop["metrics"].items()}
    return {
        "random": encode_state(_upgrade_random_state(state["random"])),
        "start_random": {},
        "data": None,
        "loader_requests": {},
        "reload_epochs": loop["reloaded"],
        "validation_workers": loop["validation_loaders"],
        "model": None,
        "gradients": {},
        "buffers": None,
        "logged": encode_state({"callback_metrics": metrics}),
    }


def _upgrade_random_state(state: Mapping[str, Any]) -> dict[str, Any]:
    version, words, gaussian = state["python"]
    upgraded: dict[str, Any] = {
        name: b64decode(state[name]) for name in ("torch", "cuda", "mps") if name in state
    }
    upgraded["python"] = (
        version,
        tuple(word for (word,) in struct.iter_unpack("<I", b64decode(words))),
        gaussian,
    )
    for name, content in state["generators"].items():
        upgraded[f"{name.removesuffix('.loader')}.generator"] = b64decode(content)
    if "numpy" in state:
        kind, key, position, has_gaussian, gaussian = state["numpy"]
        upgraded["numpy"] = {
            "bit_generator": kind,
            "state": {"key": ("<u4", b64decode(key)), "pos": position},
            "has_gauss": has_gaussian,
            "gauss": gaussian,
        }
    return upgraded
