"""Keep a frozen norm layer frozen without a callback, by overriding methods on the instance.

The layer keeps its class and gets no hook, so its forward pass is unchanged. Pickled models refer to the
names in this module.
"""

import traceback
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

#: The module attribute in which ``freeze`` records the saved settings of each parameter that it froze.
FROZEN_ATTRIBUTE = "_frozen_by_lightning_cfg"
#: The name of a norm layer's running statistics, in that record and in paths.
STATISTICS_NAME = "running_stats"
#: The method of Lightning's ``StochasticWeightAveraging`` that resets every BatchNorm layer.
SWA_RESET_METHOD = "reset_batch_norm_and_save_state"


class FrozenMethod(partial[Any]):
    """An instance attribute that overrides a method. Unlike a bound function, it can be pickled."""

    batch_count: Tensor | None = None


def has_frozen_statistics(norm: nn.Module) -> bool:
    """Return whether the layer's settings prevent updates of its running statistics."""
    if isinstance(norm, _BatchNorm):
        return not vars(norm).get("track_running_stats")
    return vars(norm).get("momentum") == 0  # InstanceNorm updates regardless of `track_running_stats`.


def restore_frozen_methods(module: nn.Module) -> None:
    """Override the methods of ``module`` and select eval mode, if ``freeze`` has frozen its statistics."""
    attributes = vars(module)
    record = attributes.get(FROZEN_ATTRIBUTE)
    if isinstance(record, dict) and STATISTICS_NAME in record and isinstance(module, _NormBase):
        for name, function in METHOD_OVERRIDES.items():
            attributes.setdefault(name, FrozenMethod(function, module))
        if has_frozen_statistics(module):
            attributes["training"] = False  # Not `eval()`: a reload must not run the methods of the class.


def remove_frozen_methods(norm: nn.Module) -> None:
    """Undo ``restore_frozen_methods``."""
    for name in METHOD_OVERRIDES:
        if isinstance(vars(norm).get(name), FrozenMethod):
            del vars(norm)[name]


def set_training_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    """Override ``train``: a layer with frozen statistics stays in eval mode, in which it uses them."""
    return type(norm).train(norm, mode and not has_frozen_statistics(norm))


def register_buffer(norm: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
    """Override the method that runs on assignment to a buffer: ignore the reset by weight averaging.

    ``reset_running_stats`` skips a frozen layer, but Lightning assigns new tensors instead. Only the caller
    distinguishes that from a legitimate assignment, such as ``load_state_dict(assign=True)``.
    """
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if has_frozen_statistics(norm) and SWA_RESET_METHOD in callers:
        method = vars(norm)["register_buffer"]
        if name != "num_batches_tracked":
            method.batch_count = norm.get_buffer("num_batches_tracked").clone()  # It is zeroed in place next.
            return
        tensor, method.batch_count = method.batch_count, None
    type(norm).register_buffer(norm, name, tensor, persistent)


def replicate_layer(norm: nn.Module) -> nn.Module:
    """Override ``DataParallel``'s shallow copy, whose overrides would otherwise act on the original."""
    replica: nn.Module = type(norm)._replicate_for_data_parallel(norm)  # type: ignore[no-untyped-call]
    remove_frozen_methods(replica)
    return replica


METHOD_OVERRIDES: dict[str, Any] = {
    "train": set_training_mode,
    "register_buffer": register_buffer,
    "_replicate_for_data_parallel": replicate_layer,
}
