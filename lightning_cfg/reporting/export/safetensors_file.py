"""Stream a checkpoint's weights into a safetensors file."""

import json
from typing import Any

from lightning_cfg.checkpoint.reader.checkpoint_file import StoredTensor
from lightning_cfg.checkpoint.reader.safetensors_file import SAFETENSORS_DTYPES
from lightning_cfg.checkpoint.reader.stored_values import get_item_size
from lightning_cfg.checkpoint.reader.stored_weights import (
    ProgressCallback,
    count_value_bytes,
    get_state_dict_entries,
    iter_value_chunks,
)
from lightning_cfg.checkpoint.record import open_run_record
from lightning_cfg.errors import CheckpointError, format_name_list
from lightning_cfg.params.selector import SelectorLike
from lightning_cfg.reporting.model_tree import build_model_tree
from lightning_cfg.utils.filesystem import PathLike, open_atomic

_DTYPE_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
_PACKED_FLOAT4 = SAFETENSORS_DTYPES["F4"]
_METADATA_KEY = "__metadata__"
_HEADER_ALIGNMENT = 8


def export_safetensors(
    run_path: PathLike,
    output_path: PathLike,
    *,
    match: SelectorLike | None = None,
    progress: ProgressCallback | None = None,
) -> list[str]:
    """Write the ``state_dict``, or the part that ``match`` selects, and return the written keys.

    A tied weight is written under each of its keys, so that a strict ``load_state_dict`` succeeds. The
    safetensors library is not used because it needs all tensors in memory, and a local file.
    """
    with open_run_record(run_path) as (file, record):
        weights = get_state_dict_entries(file.contents)
        if match is not None:
            weights = {
                key: weights[key] for key in sorted(build_model_tree(record).select_keys(match, weights))
            }
        _check_weights(weights, file.name)
        # Descending item size keeps every tensor aligned.
        weights = dict(sorted(weights.items(), key=lambda item: -get_item_size(item[1].dtype)))
        done_bytes, total_bytes = 0, sum(map(count_value_bytes, weights.values()))
        with open_atomic(output_path) as stream:
            stream.write(_encode_header(weights))
            for key, tensor in weights.items():
                for chunk in iter_value_chunks(file, key, tensor):
                    stream.write(chunk)
                    done_bytes += len(chunk)
                    if progress:
                        progress(done_bytes, total_bytes)
    return list(weights)


def _check_weights(weights: dict[str, Any], file_name: str) -> None:
    if not weights:
        raise CheckpointError(f"{file_name} holds no weights to export.")
    if unsupported := [key for key, value in weights.items() if not _is_supported(key, value)]:
        raise CheckpointError(
            f"safetensors stores only plain tensors, so it cannot store {format_name_list(unsupported)} of "
            f"{file_name}. Export only the parameters with --match class:Parameter, or use load()."
        )


def _is_supported(key: str, value: Any) -> bool:
    return (
        key != _METADATA_KEY
        and isinstance(value, StoredTensor)
        and value.dtype in _DTYPE_CODES
        and (value.dtype != _PACKED_FLOAT4 or bool(value.shape))
    )


def _encode_header(weights: dict[str, StoredTensor]) -> bytes:
    entries: dict[str, Any] = {_METADATA_KEY: {"format": "pt"}}
    start = 0
    for key, tensor in weights.items():
        end = start + count_value_bytes(tensor)
        shape = list(tensor.shape)
        if tensor.dtype == _PACKED_FLOAT4:
            shape[-1] *= 2  # torch counts pairs of 4-bit values, and safetensors counts the values.
        entries[key] = {"dtype": _DTYPE_CODES[tensor.dtype], "shape": shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _HEADER_ALIGNMENT)
    return len(header).to_bytes(8, "little") + header
