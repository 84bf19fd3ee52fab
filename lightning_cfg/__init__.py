"""PyTorch Lightning callbacks that record a run exactly and rebuild its model from the checkpoint alone.

Public names are imported on first use, so reading a config or a run's record does not import torch.
"""

# ruff: noqa: E402


class _AllModules:
    def __contains__(self, module_name: str) -> bool:
        return True


__lazy_modules__ = _AllModules()

from lightning_cfg.callbacks.defaults import default_callbacks
from lightning_cfg.callbacks.freeze import Freeze
from lightning_cfg.callbacks.hardware import Hardware
from lightning_cfg.callbacks.param_audit import ParamAudit
from lightning_cfg.callbacks.pool_checkpoint import PoolCheckpoint
from lightning_cfg.callbacks.resume_guard import ResumeGuard
from lightning_cfg.callbacks.snapshot import Snapshot
from lightning_cfg.callbacks.warm_start import WarmStart
from lightning_cfg.checkpoint.compare import diff
from lightning_cfg.checkpoint.verification import verify_checkpoint
from lightning_cfg.cli.config_cli import ConfigCLI
from lightning_cfg.config.accessors import (
    cfg_get,
    language_model_name,
    pretrained_checkpoint,
    resolve_pretrained,
    save_best_enabled,
    target_language,
)
from lightning_cfg.config.edit import update_yaml_scalar
from lightning_cfg.config.loader import explain, load_yaml
from lightning_cfg.config.placeholders import resolve_placeholders
from lightning_cfg.config.pools import checkpoint_dir, pool_key
from lightning_cfg.errors import LightningCfgError, LightningCfgWarning
from lightning_cfg.freezing.functional import freeze, unfreeze
from lightning_cfg.graph.api import from_yaml, instantiate, register_decomposer, to_config, to_yaml
from lightning_cfg.graph.formats.yaml_representers import safe_yaml_representers
from lightning_cfg.hardware.selection import pick_device, pick_hardware
from lightning_cfg.loading.load_model import load
from lightning_cfg.loading.warm_start import warm_start
from lightning_cfg.params.counting import count_params
from lightning_cfg.params.walk import walk_params
from lightning_cfg.reflection.registry import Decomposer, PredicateDispatch
from lightning_cfg.reporting.html.page import render_inline, render_report
from lightning_cfg.reporting.notebook import read_snapshot

__all__ = [
    "ConfigCLI",
    "Decomposer",
    "Freeze",
    "Hardware",
    "LightningCfgError",
    "LightningCfgWarning",
    "ParamAudit",
    "PoolCheckpoint",
    "PredicateDispatch",
    "ResumeGuard",
    "Snapshot",
    "WarmStart",
    "cfg_get",
    "checkpoint_dir",
    "count_params",
    "default_callbacks",
    "diff",
    "explain",
    "freeze",
    "from_yaml",
    "instantiate",
    "language_model_name",
    "load",
    "load_yaml",
    "pick_device",
    "pick_hardware",
    "pool_key",
    "pretrained_checkpoint",
    "read_snapshot",
    "register_decomposer",
    "render_inline",
    "render_report",
    "resolve_placeholders",
    "resolve_pretrained",
    "safe_yaml_representers",
    "save_best_enabled",
    "target_language",
    "to_config",
    "to_yaml",
    "unfreeze",
    "update_yaml_scalar",
    "verify_checkpoint",
    "walk_params",
    "warm_start",
]
