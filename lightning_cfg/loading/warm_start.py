"""Load the weights of a file that match a model by name and shape, and report the rest."""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn

from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile, StoredTensor, open_checkpoint
from lightning_cfg.checkpoint.reader.materialization import ValueRestorer
from lightning_cfg.checkpoint.reader.stored_weights import get_state_dict_entries
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.errors import CheckpointError
from lightning_cfg.loading.key_matching import KeyAlignment, MatchError, align_keys
from lightning_cfg.params.wrappers import strip_wrappers
from lightning_cfg.utils.filesystem import PathLike


@dataclass(frozen=True)
class WarmStartReport:
    """The result of a warm start, as state dict keys without wrapper names.

    Attributes:
        path: The file, without a URL's credentials.
        matched: The model's entries that now hold the file's values, tied entries included.
        missing: The model's entries that the file lacks. They keep their values.
        unexpected: The file's entries that the model lacks.
        mismatched: The model's entries that are incompatible with the file's, each with the reason.
        prefix_added: The prefix that was added to the file's keys.
        prefix_removed: The prefix that was removed from the file's keys.
    """

    path: str
    matched: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]
    prefix_added: str = ""
    prefix_removed: str = ""


def warm_start(model: nn.Module, path: PathLike) -> WarmStartReport:
    """Copy the weights that match by name and shape from a checkpoint, a state dict or a safetensors file.

    Parameters keep their identity, dtype, device and sharding. Under a sharding strategy, call it on
    every rank.

    Args:
        model: The model to load into.
        path: The file, or a sharded checkpoint. It can be any fsspec URL.

    Returns:
        The matched, missing, unexpected and mismatched entries.

    Raises:
        CorruptCheckpointError: If a checksum does not match. The model is then unchanged.
        CheckpointError: If the file cannot be read, nothing matches, or the match is ambiguous.

    Example:
        >>> warm_start(model, "backbone.safetensors").missing
        ['head.weight', 'head.bias']
    """
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"warm_start(model=...) must be an nn.Module, but got {model!r:.60}.")
    with open_checkpoint(path) as file:
        try:
            return _WeightLoader(model, file).load_weights()
        except MatchError as error:
            raise CheckpointError(f"Cannot warm-start from {file.name}: {error}") from error.__cause__


class _WeightLoader:
    def __init__(self, model: nn.Module, file: CheckpointFile) -> None:
        self.model = model
        self.file = file
        self.state = model.state_dict(keep_vars=True)
        self.keys = {strip_wrappers(key): key for key in self.state}
        self.targets = {name: self.state[key] for name, key in self.keys.items()}
        self.sources = get_state_dict_entries(file.contents)
        # Mapped pages belong to the page cache, so no second copy of the weights is held.
        self.reader = TensorReader(file, mmap=file.is_local)

    def load_weights(self) -> WarmStartReport:
        alignment = align_keys(
            self.targets, self.sources, lambda *pair: not self._find_mismatch(*pair), self._get_identity
        )
        mismatched = {}
        loaded_names: dict[int | str, str] = {}
        for name, source in alignment.pairs.items():
            if reason := self._find_mismatch(name, source):
                mismatched[name] = reason
                continue
            first = loaded_names.setdefault(self._get_identity(name), name)
            if first != name and not self._are_sources_equal(alignment.pairs[first], source):
                mismatched[name] = f"tied to {first} in the model, but different in the file"
        if not loaded_names:
            raise MatchError(self._explain_no_match(mismatched))
        self._load_values(
            {name: self._read_value(name, alignment.pairs[name]) for name in loaded_names.values()}
        )
        return self._make_report(alignment, set(loaded_names), mismatched)

    def _get_identity(self, name: str) -> int | str:
        return id(self.targets[name]) if self._is_weight(name) else name

    def _is_weight(self, name: str) -> bool:
        return isinstance(self.targets[name], torch.Tensor) and not name.endswith("_extra_state")

    def _find_mismatch(self, name: str, source: str) -> str | None:
        target, stored = self.targets[name], self.sources[source]
        if not self._is_weight(name):
            return None
        if not isinstance(stored, StoredTensor) or stored.kind == "meta":
            return "the file holds no values for it"
        if not nn.parameter.is_lazy(target) and stored.shape != target.shape:
            return f"{list(stored.shape)} in the file, {list(target.shape)} in the model"
        return None

    def _are_sources_equal(self, first: str, second: str) -> bool:
        first_tensor, second_tensor = self.sources[first], self.sources[second]
        return bool(
            first_tensor == second_tensor
            or torch.equal(self.reader.read_uncached(first_tensor), self.reader.read_uncached(second_tensor))
        )

    def _read_value(self, name: str, source: str) -> Any:
        target, stored = self.targets[name], self.sources[source]
        if not self._is_weight(name):
            with self.file.translate_errors():  # The module may keep this value, so it must own its memory.
                return ValueRestorer(TensorReader(self.file)).restore_value(stored, (source,))
        if target.is_meta:
            raise MatchError(f"{name} is on the meta device, which stores no values. Call to_empty() first.")
        # A model can hold a DTensor only once this slow module is imported.
        dtensor_module = sys.modules.get("torch.distributed.tensor")
        if dtensor_module is None or not isinstance(target, dtensor_module.DTensor):
            return self.reader.read(stored)
        # Every rank reads the file, so none has to wait for another.
        full_tensor = self.reader.read_uncached(stored).detach()
        return dtensor_module.distribute_tensor(
            full_tensor, target.device_mesh, target.placements, src_data_rank=None
        )

    def _load_values(self, values: dict[str, Any]) -> None:
        state = OrderedDict((self.keys[name], value) for name, value in values.items())
        # The keys match the model's current layout, so its version metadata prevents any conversion.
        vars(state).update(getattr(self.state, "__dict__", {}))
        try:
            self.model.load_state_dict(state, strict=False)
        except (RuntimeError, KeyError) as error:
            raise MatchError(
                f"load_state_dict failed ({error}). Check that the file is for this model."
            ) from error

    def _make_report(
        self, alignment: KeyAlignment, loaded_identities: set[int | str], mismatched: dict[str, str]
    ) -> WarmStartReport:
        used_sources = set(alignment.pairs.values())
        names = [name for name in self.targets if name not in mismatched]
        return WarmStartReport(
            path=self.file.name,
            matched=[name for name in names if self._get_identity(name) in loaded_identities],
            missing=[name for name in names if self._get_identity(name) not in loaded_identities],
            unexpected=[name for name in self.sources if name not in used_sources],
            mismatched=mismatched,
            prefix_added=alignment.prefix_added,
            prefix_removed=alignment.prefix_removed,
        )

    def _explain_no_match(self, mismatched: dict[str, str]) -> str:
        if mismatched:
            details = "The keys match, but " + _format_examples(
                f"{name}: {reason}" for name, reason in mismatched.items()
            )
        else:
            file_keys, model_keys = _format_examples(self.sources), _format_examples(self.targets)
            details = f"The file has {file_keys}. The model has {model_keys}"
        return f"nothing in it matches the model. {details}. Check that the file is for this model."


def _format_examples(names: Iterable[str]) -> str:
    first = [repr(name[:200]) for name in islice(names, 5)]
    return ", ".join([*first[:4], "..."] if len(first) > 4 else first) or "no weights"
