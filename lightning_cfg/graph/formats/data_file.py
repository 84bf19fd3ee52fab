"""The data file: the tensors and other large values that a document refers to by path."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_cfg.errors import GraphError
from lightning_cfg.graph.handlers.tensors import is_sharded
from lightning_cfg.graph.nodes import NodePath
from lightning_cfg.reflection.blobs import wrap_buffer
from lightning_cfg.utils.filesystem import PathLike, open_atomic, resolve_filesystem
from lightning_cfg.utils.key_paths import format_path

#: In the data file of a snapshot, ``{SHARED_VALUE_KEY: name}`` refers to a file in this sibling directory.
SHARED_VALUES_DIRECTORY, SHARED_VALUE_KEY = "values", "_file_"

_SHARED_VALUE_NAME = re.compile(r"[0-9a-f]{64}\.bin")


def get_storage_id(tensor: torch.Tensor) -> int | None:
    """Return the address of the tensor's storage, or None for a subclass, sparse, meta or empty tensor."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (tensor.untyped_storage().data_ptr() or None) if is_dense else None


def to_stored_values(
    data: Mapping[NodePath, Any], other_tensors: Iterable[torch.Tensor] = ()
) -> dict[str, Any]:
    """Convert ``data`` to values that ``torch.save`` can write, keyed by formatted path.

    ``other_tensors`` holds the tensors that the same file contains already, whose storages cost nothing.
    """
    reference_counts = Counter(
        get_storage_id(value) for value in data.values() if isinstance(value, torch.Tensor)
    )
    dtypes = {get_storage_id(tensor): tensor.dtype for tensor in other_tensors} if reference_counts else {}
    stored_values = {}
    for path, value in data.items():
        if torch.nn.parameter.is_lazy(value):
            continue
        if isinstance(value, torch.Tensor):
            value = value.full_tensor().detach() if is_sharded(value) else value.detach()  # type: ignore[attr-defined]
            if (storage := get_storage_id(value)) is not None:
                # `torch.save` writes the entire storage of a slice, which may be a dataset.
                is_unshared = reference_counts[storage] == 1 and storage not in dtypes
                is_slice = is_unshared and value.untyped_storage().nbytes() > value.nbytes
                # `torch.save` fails on one storage under two dtypes.
                if is_slice or dtypes.setdefault(storage, value.dtype) is not value.dtype:
                    value = value.clone()
        stored_values[format_path(path)] = value
    return stored_values


def get_data_path(document_path: PathLike) -> str:
    """Return the path of the data file that belongs to ``document_path``."""
    return f"{os.path.splitext(document_path)[0]}.data.pt"


def write_data_file(path: str, stored_values: Mapping[str, Any]) -> None:
    """Write ``stored_values`` atomically. No file is created if there are none."""
    filesystem, filesystem_path = resolve_filesystem(path)
    # Overwrite the data file of an earlier document even if this one has no data.
    if stored_values or filesystem.exists(filesystem_path):
        with open_atomic(path) as stream:
            torch.save(stored_values, stream)


def read_data_file(path: str) -> dict[str, Any]:
    """Read a data file with torch's restricted unpickler. A missing file gives an empty dict."""
    filesystem, filesystem_path = resolve_filesystem(path)
    if not filesystem.exists(filesystem_path):
        return {}
    try:
        with filesystem.open(filesystem_path, "rb") as stream:
            values = dict(torch.load(stream, map_location="cpu", weights_only=True))
        shared_directory = posixpath.join(
            posixpath.dirname(posixpath.dirname(filesystem_path)), SHARED_VALUES_DIRECTORY
        )
        for key, value in values.items():
            if (
                type(value) is dict
                and value.keys() == {SHARED_VALUE_KEY}
                and _SHARED_VALUE_NAME.fullmatch(value[SHARED_VALUE_KEY])
            ):
                content = filesystem.cat_file(f"{shared_directory}/{value[SHARED_VALUE_KEY]}")
                values[key] = wrap_buffer(bytearray(content))
        return values
    except Exception as error:
        raise GraphError(
            f"Cannot read the data file {path}: {error}. Restore the file that was written with the document."
        ) from None
