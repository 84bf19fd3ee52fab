"""Read the process counts of an external launcher, such as torchrun or SLURM."""

import math
import os
from dataclasses import dataclass

from lightning.fabric.plugins.environments.lsf import LSFEnvironment
from lightning.fabric.plugins.environments.mpi import MPIEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from lightning_cfg.errors import HardwareError


@dataclass(frozen=True)
class Launcher:
    """The processes that a launcher has started, which the Trainer's arguments must match."""

    name: str
    processes_per_node: int
    node_count: int


def detect_launcher() -> Launcher | None:
    """Return this process's launcher, if any. The order is Lightning's: torchrun can run inside SLURM."""
    if TorchElasticEnvironment.detect():
        name, world_size, local_size = "torchrun", _read_count("WORLD_SIZE"), _read_count("LOCAL_WORLD_SIZE")
    elif SLURMEnvironment.detect():
        name, world_size = "SLURM", _read_count("SLURM_NTASKS")
        local_size = math.ceil(world_size / _read_count("SLURM_NNODES"))
    elif LSFEnvironment.detect():
        name, world_size = "LSF", _read_count("JSM_NAMESPACE_SIZE")
        local_size = _read_count("JSM_NAMESPACE_LOCAL_SIZE")
    elif MPIEnvironment.detect():
        name, world_size = "MPI", _read_count("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        local_size = _read_count("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    else:
        return None
    if world_size % local_size:
        raise HardwareError(
            f"{name} started {world_size} processes, which is not a multiple of {local_size} per node. "
            "Start the same number on each node."
        )
    return Launcher(name, local_size, world_size // local_size)


def _read_count(*variable_names: str) -> int:
    value = next((os.environ[name] for name in variable_names if name in os.environ), "")
    if not value.isdecimal() or not int(value):
        raise HardwareError(
            f"The environment variable {' or '.join(variable_names)} must be a positive integer, got "
            f"{value!r}. Pass devices and num_nodes to the Trainer explicitly."
        )
    return int(value)
