"""A script that trains in two processes, and saves the output of the gathered model."""

import sys

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import lightning_cfg as lc
from tests.support import Regressor, make_loader, make_trainer

X = torch.ones(2, 4)


class Tied(Regressor):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8)))
        self.backbone[2].weight = self.backbone[1].weight
        self.register_buffer("offset", torch.randn(1), persistent=False)

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return super().forward(x) + self.offset

    def on_train_end(self):
        with torch.no_grad():
            output = self(X)
        if self.global_rank == 0:
            torch.save(output, f"{self.trainer.default_root_dir}/expected.pt")


STRATEGIES = {
    "ddp_spawn": lambda: "ddp_spawn",
    "ddp": lambda: "ddp",
    "sharded": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    "gathered": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
}

if __name__ == "__main__":
    from tests.distributed.reloading_scenarios import Tied

    for name in sys.argv[1:]:
        torch.manual_seed(0)
        callbacks = lc.default_callbacks({"checkpoint": {"dir": name}})
        make_trainer(*callbacks, strategy=STRATEGIES[name](), devices=2, default_root_dir=name).fit(
            Tied(), make_loader()
        )
