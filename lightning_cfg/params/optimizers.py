"""List the parameters that optimizers update."""

from torch.optim import Optimizer


def get_parameter_ids(*optimizers: Optimizer) -> set[int]:
    """Return the id of each parameter in the groups of ``optimizers``."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return {id(parameter) for group in groups for parameter in group["params"]}
