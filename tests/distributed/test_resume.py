import signal

import pytest

from lightning_cfg import read_snapshot
from tests.distributed.resume_scenarios import SCENARIOS
from tests.resume.support import StochasticModel, run_fit
from tests.support import run_python

pytestmark = pytest.mark.slow

PROGRAM = ("-m", "tests.distributed.resume_scenarios")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("resume"))
        run_fit(StochasticModel())
        return run_python(*PROGRAM, "scenarios", check=False)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario_on_two_ranks_passes(launch, name):
    assert launch.stdout.count(f"passed {name}\n") == 2, launch.stderr


def test_launch_after_all_scenarios_exits_cleanly(launch):
    assert launch.returncode == 0, launch.stderr


def test_resume_under_ddp_spawn_is_exact_and_guarded():
    result = run_python(*PROGRAM, "spawn", check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_job_after_sigterm_and_sigkill_equals_uninterrupted_job(strategy):
    result = run_python(*PROGRAM, "attempt", strategy, "sigterm", check=False)
    assert result.returncode == 143, result.stderr
    section = read_snapshot("run").section("resume")
    assert (section["step"], section["rank_count"], section["loop"]["phase"]) == (1, 2, "after_batch")

    result = run_python(*PROGRAM, "attempt", strategy, "sigkill", check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr

    result = run_python(*PROGRAM, "attempt", strategy, "none", check=False)
    assert result.returncode == 0, result.stderr
