"""Compare the tensors of two checkpoints, one chunk at a time."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from lightning_cfg.checkpoint.reader.byte_source import translate_read_errors
from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile, StoredTensor
from lightning_cfg.checkpoint.reader.stored_weights import (
    ProgressCallback,
    count_value_bytes,
    find_aliases,
    get_stored_weights,
    get_value_dtype,
    iter_value_chunks,
)
from lightning_cfg.checkpoint.record import open_run_record
from lightning_cfg.errors import CheckpointError
from lightning_cfg.params.selector import SelectorLike
from lightning_cfg.reporting.model_tree import build_model_tree
from lightning_cfg.utils.filesystem import PathLike


class TensorChange(NamedTuple):
    """The change of one tensor. Both values are NaN or infinite if a changed element is."""

    name: str
    #: ``norm(new - old) / norm(old)``
    relative: float
    #: ``max(abs(new - old))``
    largest: float


class WeightDiff(NamedTuple):
    """The comparison of two state dicts, in which a tied weight appears once. The fields are JSON keys."""

    moved: list[TensorChange]
    unchanged: list[str]
    #: The tensors that only one checkpoint has, or whose shapes differ.
    unmatched: list[str]


def diff_weights(
    old_path: PathLike,
    new_path: PathLike,
    *,
    match: SelectorLike | None = None,
    progress: ProgressCallback | None = None,
) -> WeightDiff:
    """Compare the weights of two checkpoints or run directories. ``match`` selects from the new model."""
    with open_run_record(old_path) as (old_file, _), open_run_record(new_path) as (new_file, new_record):
        old, new = _require_weights(old_file), _require_weights(new_file)
        names = list({**old, **new})
        if match is not None:
            selected = build_model_tree(new_record).select_keys(match, names)
            names = [name for name in names if name in selected]
        matched = dict.fromkeys(
            name for name in names if name in old and name in new and old[name].shape == new[name].shape
        )
        old_aliases, new_aliases = (
            find_aliases({name: side[name] for name in matched}) for side in (old, new)
        )
        common_aliases = dict(old_aliases.items() & new_aliases.items())
        compared = [name for name in matched if name not in common_aliases]
        result = WeightDiff([], [], [name for name in names if name not in matched])
        done_bytes, total_bytes = 0, sum(count_value_bytes(new[name]) for name in compared)
        for name in compared:
            if change := _compare_tensors(name, (old_file, old[name]), (new_file, new[name])):
                result.moved.append(change)
            else:
                result.unchanged.append(name)
            done_bytes += count_value_bytes(new[name])
            if progress:
                progress(done_bytes, total_bytes)
        return result


def _require_weights(file: CheckpointFile) -> dict[str, StoredTensor]:
    if weights := get_stored_weights(file.contents):
        return weights
    raise CheckpointError(
        f"{file.name} holds no weights to compare, at its top level or under 'state_dict'. "
        "Pass a checkpoint or a saved state_dict()."
    )


def _compare_tensors(name: str, *sides: tuple[CheckpointFile, StoredTensor]) -> TensorChange | None:
    def iter_chunk_pairs() -> Iterator[tuple[bytearray, ...]]:
        return zip(*(iter_value_chunks(file, name, tensor) for file, tensor in sides), strict=True)

    old_dtype, new_dtype = (get_value_dtype(tensor) for _, tensor in sides)
    chunk_pairs = iter_chunk_pairs()
    if old_dtype == new_dtype:
        differences = ((index, pair) for index, pair in enumerate(chunk_pairs) if pair[0] != pair[1])
        if (first_difference := next(differences, None)) is None:
            return None
        index, pair = first_difference
        # Equal chunks contribute to the norm, so any that were skipped are read again.
        chunk_pairs = iter_chunk_pairs() if index else chain([pair], chunk_pairs)
    from lightning_cfg.reporting.tensor_distance import compute_distance  # Imported on use: it needs NumPy.

    with translate_read_errors(sides[1][0].name):
        relative, largest = compute_distance(chunk_pairs, old_dtype, new_dtype)
    return None if largest == 0 else TensorChange(name, relative, largest)
