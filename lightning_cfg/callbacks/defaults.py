"""Build the default list of callbacks from a config."""

from lightning.pytorch import Callback

from lightning_cfg.callbacks.freeze import Freeze
from lightning_cfg.callbacks.hardware import Hardware
from lightning_cfg.callbacks.param_audit import ParamAudit
from lightning_cfg.callbacks.pool_checkpoint import PoolCheckpoint
from lightning_cfg.callbacks.resume_guard import ResumeGuard
from lightning_cfg.callbacks.snapshot import Snapshot
from lightning_cfg.config.run_config import ConfigLike, to_run_config


def default_callbacks(cfg: ConfigLike | None = None) -> list[Callback]:
    """Return the callbacks that ``cfg`` configures.

    Args:
        cfg: A config file's path, a dict, a ``Namespace`` or a ``DictConfig``. Its ``freeze``, ``hardware``,
            ``resume`` and ``checkpoint`` sections hold the arguments of the corresponding callbacks.

    Returns:
        ``ParamAudit``, ``Hardware``, ``Snapshot`` and ``ResumeGuard``; ``Freeze`` if there is a ``freeze``
        section; and ``PoolCheckpoint`` unless ``trainer.enable_checkpointing`` is false.

    Raises:
        ConfigError: If the config cannot be read, or one of these sections is invalid.

    Example:
        >>> callbacks = default_callbacks({"checkpoint": {"dir": "runs/baseline"}})
        >>> Trainer(callbacks=callbacks).fit(model, ckpt_path="last")
    """
    config = to_run_config(cfg)
    callbacks: list[Callback] = [ParamAudit()]
    if freeze := config.values.get("freeze"):
        callbacks.append(Freeze.from_config(freeze))
    callbacks += [
        Hardware.from_config(config.values.get("hardware")),
        Snapshot(config),
        ResumeGuard.from_config(config.values.get("resume")),
    ]
    if (config.values.get("trainer") or {}).get("enable_checkpointing") is not False:
        callbacks.append(PoolCheckpoint(config))
    return callbacks
