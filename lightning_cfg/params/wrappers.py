"""Remove the wrappers of ``torch.compile``, DDP, FSDP and activation checkpointing. Imports torch on use."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def strip_wrappers(name: str) -> str:
    """Remove the segments that wrappers add to a dotted name. ``module`` stays, as users choose it too."""
    segments = name.split(".")
    if WRAPPER_SEGMENTS.isdisjoint(segments):
        return name
    return ".".join(segment for segment in segments if segment not in WRAPPER_SEGMENTS)


def unwrap_module(module: "nn.Module") -> "nn.Module":
    """Return the module inside any number of wrappers, or ``module`` itself."""
    while len(module._modules) == 1:
        ((name, inner),) = module._modules.items()
        if inner is None or not (
            name in WRAPPER_SEGMENTS or (name == "module" and _is_data_parallel(module))
        ):
            break
        module = inner
    return module


def _is_data_parallel(module: "nn.Module") -> bool:
    from torch.nn.parallel import DataParallel, DistributedDataParallel

    return isinstance(module, DataParallel | DistributedDataParallel)
