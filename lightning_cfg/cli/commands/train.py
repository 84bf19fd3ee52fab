"""The ``fit``, ``validate``, ``test`` and ``predict`` commands, for any model and data class."""

import os
import sys
from typing import override

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_cfg.cli.config_cli import ConfigCLI
from lightning_cfg.errors import CheckpointError, ConfigError


class _CommandCLI(ConfigCLI):
    """Checks a local ``ckpt_path`` before the model is built."""

    @override
    def before_instantiate_classes(self) -> None:
        path = self.run_config.values.get("ckpt_path")
        # A value with a colon is a URL or a registry name, which only Lightning can resolve.
        if not isinstance(path, str) or path in ("last", "best", "hpc", "registry") or ":" in path:
            return
        local_path = os.path.expanduser(path)
        if not os.path.exists(local_path):
            raise CheckpointError(f"--ckpt_path {path} does not exist. Pass a checkpoint, last or best.")
        if os.path.isdir(local_path) and os.path.exists(os.path.join(local_path, "last.ckpt")):
            raise CheckpointError(
                f"--ckpt_path {path} is a run directory. Pass {os.path.join(path, 'last.ckpt')}."
            )


def run_trainer_command(program: str, arguments: list[str] | None) -> None:
    """Run ``ConfigCLI`` under the name ``program``. ``arguments`` defaults to ``sys.argv[1:]``."""
    # An installed script cannot import from the working directory. DDP's workers also run this function.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        _CommandCLI(args=arguments, parser_kwargs={"prog": program})
    except MisconfigurationException as error:  # Lightning's exception for invalid settings.
        raise ConfigError(str(error)) from error
