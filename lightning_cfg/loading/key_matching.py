"""Match the keys of a file to those of a model, when one side has a prefix that the other lacks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple

MAX_PREFIX_DEPTH = 8


class MatchError(Exception):
    """The cause of a failed warm start, and its remedy. ``warm_start`` adds the file name."""


class KeyAlignment(NamedTuple):
    """``pairs`` maps model keys to the file keys that equal them after adding or removing the prefix."""

    pairs: dict[str, str]
    prefix_added: str = ""
    prefix_removed: str = ""


def align_keys(
    model_keys: Collection[str],
    file_keys: Collection[str],
    is_compatible: Callable[[str, str], bool],
    get_identity: Callable[[str], Hashable],
) -> KeyAlignment:
    """Match equal keys, unless exactly one prefix gives more compatible pairs.

    Args:
        model_keys: The keys of the model's state dict.
        file_keys: The keys of the file's state dict.
        is_compatible: Returns whether the entry of a model key can be loaded from a file key.
        get_identity: Returns equal values for the model keys of one tensor.

    Raises:
        MatchError: If several prefixes match equally well.
    """
    unprefixed = KeyAlignment({name: name for name in model_keys if name in file_keys})
    if len(unprefixed.pairs) == len(model_keys) == len(file_keys):
        return unprefixed
    # A prefix must cover most keys of one side, or any `0.weight` would count as a match.
    candidates = [
        KeyAlignment(pairs, prefix_added=prefix)
        for prefix, pairs in _group_by_prefix(model_keys, file_keys).items()
        if 2 * len(pairs) > len(file_keys)
    ] + [
        KeyAlignment(
            {short_name: long_name for long_name, short_name in pairs.items()}, prefix_removed=prefix
        )
        for prefix, pairs in _group_by_prefix(file_keys, model_keys).items()
        if 2 * len(pairs) > len(model_keys)
    ]

    def count_compatible_pairs(alignment: KeyAlignment) -> int:
        return sum(is_compatible(*pair) for pair in alignment.pairs.items())

    best_count = max(map(count_compatible_pairs, candidates), default=0)
    if best_count <= count_compatible_pairs(unprefixed):
        return unprefixed
    best_alignments = [
        candidate for candidate in candidates if count_compatible_pairs(candidate) == best_count
    ]
    assignments = {
        frozenset((get_identity(model_key), file_key) for model_key, file_key in alignment.pairs.items())
        for alignment in best_alignments
    }
    if len(assignments) > 1:
        prefixes = ", ".join(
            repr(alignment.prefix_added or alignment.prefix_removed) for alignment in best_alignments[:6]
        )
        raise MatchError(
            f"its keys match equally well under several prefixes ({prefixes}). Save the weights under the "
            "model's full keys, or call warm_start on the submodule that they belong to."
        )
    return best_alignments[0]


def _group_by_prefix(long_names: Collection[str], short_names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each prefix, map the long names to the short names that remain without it."""
    groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in long_names:
        for prefix, suffix in _iter_prefix_splits(name):
            if suffix in short_names:
                groups[prefix][name] = suffix
    return groups


def _iter_prefix_splits(name: str) -> Iterator[tuple[str, str]]:
    length = 0
    for segment in name.split(".", MAX_PREFIX_DEPTH)[:-1]:
        length += len(segment) + 1
        yield name[:length], name[length:]
