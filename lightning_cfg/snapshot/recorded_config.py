"""The call state through which `Snapshot` publishes its config."""

from dataclasses import dataclass

from lightning_cfg.config.run_config import RunConfig


@dataclass
class RecordedConfig:
    """The config that was given to ``Snapshot``, or None if the Trainer has no ``Snapshot``."""

    config: RunConfig | None = None
