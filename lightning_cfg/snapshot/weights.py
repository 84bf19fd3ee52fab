"""Match the tensors of a graph to the checkpoint's ``state_dict``, so that none is stored twice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_cfg.graph.formats.data_file import get_storage_id, to_stored_values
from lightning_cfg.graph.nodes import NodePath
from lightning_cfg.params.traversal import iter_modules
from lightning_cfg.params.wrappers import strip_wrappers, unwrap_module
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path


class DataLocations(NamedTuple):
    """Where the values of a graph are in a checkpoint."""

    #: Values that `state_dict` does not have, by path.
    data: dict[str, Any]
    #: The `state_dict` key of each tensor that is there under another name than its path.
    keys: dict[str, str]
    #: The weights that the model removed from the checkpoint.
    dropped_paths: list[str]


@defer_garbage_collection()
def locate_data(
    model: nn.Module, data: Mapping[NodePath, Any], state_dict: Mapping[str, Any]
) -> DataLocations:
    """Find each value of ``data``, which belongs to the graph of ``model``, in ``state_dict``."""
    saved = {key: value for key, value in state_dict.items() if isinstance(value, torch.Tensor)}
    key_by_name = {strip_wrappers(key): key for key in saved}
    memory_by_key = {key: _get_memory_layout(tensor) for key, tensor in saved.items()}
    key_by_memory = {memory: key for key, memory in memory_by_key.items()}
    key_by_memory.pop(None, None)
    keys, extra = {}, {}
    absent: dict[NodePath, torch.Tensor] = {}
    matched_memory = set()
    for path, value in data.items():
        if not isinstance(value, torch.Tensor):
            extra[path] = value
            continue
        memory = _get_memory_layout(value)
        key = key_by_name.get(".".join(path))
        if key is None or memory is None or memory != memory_by_key[key]:
            owners = _find_owners(model, path)
            # A copy under the same name is a gathered shard or an average, unless the model's hooks made it.
            # For a plain attribute it is another tensor, such as the weight that pruning made permanent.
            if (
                key is None
                or not _is_persistent(owners, path)
                or not _has_same_shape(saved[key], value)
                or (memory and any(map(_edits_state_dict, owners)))
            ):
                key = key_by_memory.get(memory)
            if key is None:
                (absent if _is_persistent(owners, path) else extra)[path] = value
                continue
        matched_memory.add(memory_by_key[key])
        if key != format_path(path):
            keys[format_path(path)] = key
    # Unmatched entries mean that the weights were converted, and not removed to save space.
    if key_by_memory.keys() - matched_memory:
        extra, absent = {**extra, **absent}, {}
    stored = to_stored_values(extra, saved.values())
    return DataLocations(stored, keys, [format_path(path) for path in absent])


@defer_garbage_collection()
def find_filtered_weights(model: nn.Module, data: Mapping[NodePath, Any]) -> list[str]:
    """Return the paths of the weights that the hooks or overrides of ``model.state_dict`` remove."""
    if not any(_edits_state_dict(module) for _, module in iter_modules(model)):
        return []
    return locate_data(model, data, model.state_dict()).dropped_paths


def _get_memory_layout(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if get_storage_id(tensor) is None:
        return None
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _has_same_shape(saved: torch.Tensor, live: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(live) or saved.shape == live.shape


def _find_owners(model: nn.Module, path: NodePath) -> list[nn.Module]:
    """Return the registered modules along the path of a tensor."""
    owners = [unwrap_module(model)]
    for segment in path[:-1]:
        if (child := owners[-1]._modules.get(segment)) is None:
            break
        owners.append(unwrap_module(child))
    return owners


def _is_persistent(owners: list[nn.Module], path: NodePath) -> bool:
    owner, name = owners[-1], path[-1]
    registered = name in owner._parameters or name in owner._buffers
    return len(owners) == len(path) and registered and name not in owner._non_persistent_buffers_set


def _edits_state_dict(module: nn.Module) -> bool:
    cls = type(module)
    return (
        bool(module._state_dict_hooks)
        or cls.state_dict is not nn.Module.state_dict
        or cls._save_to_state_dict is not nn.Module._save_to_state_dict
    )
