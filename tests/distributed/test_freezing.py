import pytest

from tests.distributed.freezing_scenarios import SCENARIOS
from tests.support import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("freezing"))
        return run_python("-m", "tests.distributed.freezing_scenarios", "all", check=False)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario_on_two_ranks_passes(launch, name):
    assert launch.stdout.count(f"passed {name}\n") == 2, launch.stderr


def test_launch_after_all_scenarios_exits_cleanly(launch):
    assert launch.returncode == 0, launch.stderr


def test_freeze_under_ddp_spawn_resumes_exactly():
    result = run_python("-m", "tests.distributed.freezing_scenarios", "spawn", check=False)
    assert result.returncode == 0, result.stderr
