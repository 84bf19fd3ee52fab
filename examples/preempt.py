"""Fine-tune until SIGTERM arrives in the middle of an epoch. Running the same command again finishes the run.

python -m examples.preempt [a.b=value ...]
"""

import signal
import sys

import lightning as L

from examples.train import CONFIG_DIRECTORY, silence_lightning, train_model


class Preemption(L.Callback):
    """Sends the signal that a cluster scheduler would send, once."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.ckpt_path is None and (trainer.current_epoch, batch_idx) == (1, 1):
            signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    silence_lightning()
    config_path = CONFIG_DIRECTORY / "finetune.yaml"
    train_model(config_path, overrides=sys.argv[1:], callbacks=[Preemption()], ckpt_path="last")
