"""Load weights by key from a checkpoint's ``state_dict``, where there is no graph to build them from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile
from lightning_cfg.checkpoint.reader.materialization import ValueRestorer
from lightning_cfg.checkpoint.reader.stored_values import StoredTensor
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.errors import CheckpointError, format_name_list
from lightning_cfg.graph.nodes import NodePath
from lightning_cfg.params.wrappers import strip_wrappers


def get_entries(checkpoint: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the ``state_dict`` of a checkpoint, or a file that is one, with wrapper names removed."""
    state_dict = checkpoint.get("state_dict", checkpoint)
    if not isinstance(state_dict, Mapping):
        return {}
    return {strip_wrappers(str(key)): value for key, value in state_dict.items()}


def load_entries(
    model: nn.Module, entries: dict[str, Any], file: CheckpointFile, reader: TensorReader
) -> None:
    """Load the entire model strictly. Keys, shapes and checksums are checked before anything changes."""
    _load_strictly(model, entries, file.name, partial(_read_entries, file, reader))


def load_kept_values(
    kept_values: Mapping[NodePath, Any], file: CheckpointFile, reader: TensorReader
) -> list[NodePath]:
    """Load the weights of the caller's modules and tensors, and return the paths that have none."""
    entries_by_path: dict[NodePath, dict[str, Any]] = {path: {} for path in kept_values}
    for name, value in get_entries(file.contents).items() if kept_values else ():
        segments = tuple(name.split("."))
        for end in range(1, len(segments) + 1):
            if segments[:end] in entries_by_path:
                entries_by_path[segments[:end]][".".join(segments[end - 1 :])] = value
    for path, entries in entries_by_path.items():
        if entries:
            container = nn.Module()
            if isinstance(kept_values[path], nn.Module):
                container._modules[path[-1]] = kept_values[path]
            elif isinstance(kept_values[path], torch.Tensor):
                container._buffers[path[-1]] = kept_values[path]
            prefix = "".join(f"{segment}." for segment in path[:-1])
            read_entries = partial(_read_entries, file, reader)
            _load_strictly(container, entries, file.name, read_entries, prefix=prefix, is_in_place=True)
    return [path for path, entries in entries_by_path.items() if not entries]


def has_other_shape(target: Any, entry: Any) -> bool:
    """Return whether both values are tensors, and ``target`` has a fixed shape that differs."""
    are_tensors = isinstance(entry, StoredTensor | torch.Tensor) and isinstance(target, torch.Tensor)
    return are_tensors and not nn.parameter.is_lazy(target) and entry.shape != target.shape


def _load_strictly(
    model: nn.Module,
    entries: dict[str, Any],
    file_name: str,
    read_entries: Callable[[dict[str, Any]], dict[str, Any]],
    *,
    prefix: str = "",
    is_in_place: bool = False,
) -> None:
    targets = model.state_dict(keep_vars=True)
    # A format such as safetensors stores a tied weight under only one of its names.
    names = {key: strip_wrappers(key) for key in targets}
    names_by_id = {id(targets[key]): name for key, name in names.items() if name in entries}
    sources = {
        key: name if name in entries else names_by_id.get(id(targets[key])) for key, name in names.items()
    }
    used_names = set(sources.values())
    problems = [f"{name} is not in your model." for name in entries if name not in used_names]
    for key, source in sources.items():
        if source is None:
            problems.append(f"{names[key]} has no weights in the checkpoint.")
        elif has_other_shape(targets[key], entries[source]):
            model_shape, file_shape = list(targets[key].shape), list(entries[source].shape)
            problems.append(f"{source} is {model_shape} in your model, but {file_shape} in the file.")
    meta_keys = [key for key, value in (*model.named_parameters(), *model.named_buffers()) if value.is_meta]
    problems += [
        f"{key} is on the meta device, and the checkpoint cannot fill it. Build the model on a real device."
        for key in meta_keys
        if is_in_place or key not in targets
    ]
    heading = f"The model given as into= does not match {file_name}:\n  "
    if problems:
        raise CheckpointError(
            heading + format_name_list([prefix + line for line in problems], separator="\n  ")
        )

    values_by_name = read_entries(entries)
    values = {key: values_by_name[name] for key, name in sources.items() if name}
    # `assign=True` preserves a tie only if all of its keys receive the same object.
    assigned = {id(targets[key]): _wrap_like(targets[key], values[key]) for key in meta_keys}
    values |= {key: assigned[id(target)] for key, target in targets.items() if id(target) in assigned}
    try:
        model.load_state_dict(values, assign=bool(meta_keys))
    except (LookupError, RuntimeError) as error:
        raise CheckpointError(f"{heading}{error}") from error


def _read_entries(file: CheckpointFile, reader: TensorReader, entries: dict[str, Any]) -> dict[str, Any]:
    """Replace placeholders with tensors and with the extra state of modules."""
    reader.prefetch(value for value in entries.values() if isinstance(value, StoredTensor))
    with file.translate_errors():
        values: dict[str, Any] = ValueRestorer(reader).restore_value(entries, ("state_dict",))
    return values


def _wrap_like(target: torch.Tensor, value: Any) -> Any:
    is_parameter = isinstance(target, nn.Parameter) and isinstance(value, torch.Tensor)
    return nn.Parameter(value, target.requires_grad) if is_parameter else value
