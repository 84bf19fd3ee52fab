"""Train from a Python callbacks list.

python -m examples.train examples/configs/pretrain.yaml [a.b=value ...]
"""

import logging
import sys
import warnings
from pathlib import Path

import lightning as L

import lightning_cfg as lc

CONFIG_DIRECTORY = Path(__file__).parent / "configs"


def silence_lightning():
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")


def train_model(path, language=None, overrides=(), callbacks=(), ckpt_path=None):
    cfg = lc.load_yaml(path, language, overrides=overrides)
    L.seed_everything(cfg["seed_everything"], verbose=False)
    model, data = lc.instantiate([cfg["model"], cfg["data"]], trusted=["examples"])
    trainer = L.Trainer(
        **lc.pick_hardware().trainer_args | cfg["trainer"], callbacks=[*lc.default_callbacks(cfg), *callbacks]
    )
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return model, trainer


if __name__ == "__main__":
    train_model(sys.argv[1], overrides=sys.argv[2:])
