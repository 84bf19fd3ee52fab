import pytest
import torch

from lightning_cfg import WarmStart
from tests.distributed.loading_scenarios import SCENARIOS
from tests.support import Regressor, assert_equal_tensors, make_loader, make_trainer, run_python

pytestmark = pytest.mark.slow


class SpawnedModel(Regressor):
    def on_train_start(self):
        torch.save(self.state_dict(), f"initial_{self.global_rank}.pt")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("loading"))
        torch.save(Regressor().state_dict(), "initial.pt")
        return run_python("-m", "tests.distributed.loading_scenarios", timeout=300)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_on_two_ranks_passes(launch, name):
    assert launch.stdout.count(f"passed {name}\n") == 2, launch.stderr


def test_warm_start_under_ddp_spawn_is_recorded_by_parent():
    torch.save(expected := Regressor().state_dict(), "initial.pt")
    trainer = make_trainer(
        WarmStart("initial.pt"), devices=2, strategy="ddp_spawn", enable_checkpointing=False
    )
    trainer.fit(SpawnedModel(), make_loader())
    assert_equal_tensors(torch.load("initial_1.pt"), expected)
    trainer.save_checkpoint("from_parent.ckpt")
    assert len(torch.load("from_parent.ckpt")["lightning_cfg"]["warm_start"]["matched"]) == 4
