import functools

import pytest

from tests.distributed import crash_scenarios, saving_scenarios
from tests.support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def get_names(scenarios):
    return [scenario.__name__ for scenario in scenarios]


@functools.cache
def launch_module(module, *arguments):
    """Run the scenarios of `module` once, in the directory of the first test that needs them."""
    return run_python("-m", module.__name__, *arguments, check=False)


@pytest.mark.parametrize("name", get_names(saving_scenarios.SCENARIOS["subprocess"]))
def test_saving_on_two_ranks_passes(name):
    launch = launch_module(saving_scenarios, "subprocess")
    assert (launch.stdout.count(f"passed {name}\n"), launch.returncode) == (2, 0), launch.stderr


@pytest.mark.parametrize("name", get_names(saving_scenarios.SCENARIOS["spawn"]))
def test_saving_under_ddp_spawn_passes(name):
    launch = launch_module(saving_scenarios, "spawn")
    assert f"passed {name}\n" in launch.stdout, launch.stderr


@pytest.mark.parametrize("name", get_names(crash_scenarios.SCENARIOS))
def test_saving_with_killed_or_concurrent_processes_passes(name):
    launch = launch_module(crash_scenarios)
    assert f"passed {name}\n" in launch.stdout, launch.stderr
