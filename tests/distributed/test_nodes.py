"""Two `torchrun` nodes on the loopback interface, under DDP, with background and incremental saves."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lightning_cfg as lc
from tests.support import assert_equal_tensors, run_python

pytestmark = pytest.mark.slow


def launch_nodes(*scenarios):
    """Run the scenarios on both nodes, and return each node's result. A hang raises `TimeoutExpired`."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]

    def run_node(rank):
        options = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        program = ["-m", "tests.distributed.node_scenarios", *scenarios]
        return run_python("-m", "torch.distributed.run", *options, *program, check=False, timeout=240)

    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(run_node, range(2)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Interrupt one run by SIGTERM and another by SIGKILL, then run every scenario that continues them."""
    with contextlib.chdir(directory := tmp_path_factory.mktemp("nodes")):
        terminated = launch_nodes("reference", "terminate")
        killed = launch_nodes("kill")
        steps = {name: lc.read_snapshot(name).global_step for name in ("terminated", "killed")}
        local_scenarios = ["local_fresh", "local_copies", "local_missing", "local_stale"]
        for result in launch_nodes(*local_scenarios, "after_terminate", "after_kill"):
            assert result.returncode == 0, result.stderr
    outcomes = {path.stem: torch.load(path) for path in directory.glob("*.pt")}
    return {"terminated": terminated, "killed": killed, "steps": steps, **outcomes}


def test_sigterm_to_one_node_saves_and_stops_both(results):
    assert results["steps"]["terminated"] >= 8
    assert f"SIGTERM at step {results['steps']['terminated']}: saved" in results["terminated"][0].stderr
    assert not results.keys() & {"terminate.0", "terminate.1"}


def test_sigkill_of_one_node_fails_both_and_keeps_last_save(results):
    assert all(result.returncode for result in results["killed"])
    assert results["steps"]["killed"] == 6


@pytest.mark.parametrize("scenario", ["after_terminate", "after_kill", "local_copies", "local_fresh"])
@pytest.mark.parametrize("node_rank", [0, 1])
def test_fit_on_two_nodes_equals_uninterrupted_run(results, scenario, node_rank):
    outcome = results[f"{scenario}.{node_rank}"]
    assert outcome["is_resumed"] == (scenario != "local_fresh")
    assert_equal_tensors(outcome["weights"], results["reference.0"]["weights"])


@pytest.mark.parametrize(
    ("scenario", "found"), [("local_missing", "no checkpoint"), ("local_stale", "step 6")]
)
@pytest.mark.parametrize("node_rank", [0, 1])
def test_resume_nodes_with_different_checkpoints_raises(results, scenario, found, node_rank):
    assert f"rank 1 found {found}" in results[f"{scenario}.{node_rank}"]["error"]
