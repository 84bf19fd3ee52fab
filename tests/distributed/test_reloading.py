"""`load` on the checkpoints of two-process runs."""

import contextlib

import pytest
import torch
from torch import nn

import lightning_cfg as lc
from tests.distributed.reloading_scenarios import STRATEGIES, Tied, X
from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reloading")
    with contextlib.chdir(directory):
        for strategies in (["ddp_spawn"], ["ddp", "sharded", "gathered"]):
            run_python("-m", "tests.distributed.reloading_scenarios", *strategies)
    return directory


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_load_two_rank_checkpoint_gives_single_process_model(output_directory, strategy):
    directory = output_directory / strategy
    model = lc.load(directory / "last.ckpt")
    assert torch.equal(model(X), torch.load(directory / "expected.pt"))
    assert [type(module) for module in model.modules()] == [Tied, nn.Sequential, *[nn.Linear] * 4]
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert model.backbone[1].weight is model.backbone[2].weight
    assert [path.name for path in (directory / "snapshots").iterdir()] == ["0"]
    assert lc.read_snapshot(directory).environment["hardware"]["devices"] == 2
