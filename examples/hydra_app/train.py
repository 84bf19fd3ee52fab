"""A Hydra app whose runs are recorded by one entry in its config. It needs ``pip install hydra-core``.

python -m examples.hydra_app.train model.optimizer.lr=0.05
python -m examples.hydra_app.train --multirun model.network.out_features=2,4
"""

import hydra
import lightning as L
import torch
from hydra.utils import instantiate
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    """Fits each output of ``network`` to the sum of the inputs."""

    def __init__(self, network, optimizer):
        super().__init__()
        self.network = network
        self.make_optimizer = optimizer

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch):
        return (self(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg):
    L.seed_everything(cfg.seed)
    trainer = instantiate(cfg.trainer, _convert_="all")
    trainer.fit(instantiate(cfg.model), DataLoader(torch.randn(32, 4), batch_size=8), ckpt_path=cfg.ckpt_path)


if __name__ == "__main__":
    main()
