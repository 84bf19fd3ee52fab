"""Record what this package froze, to distinguish it from what the model froze itself.

``freeze`` stores its records on the modules, so that they follow ``pickle`` and ``deepcopy``. The ``Freeze``
callback attaches nothing to the model, so its records are stored in the process and in checkpoints.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from itertools import groupby
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_cfg.freezing.targets import FreezeTargets, SavedSettings, collect_targets
from lightning_cfg.params.frozen_method import FROZEN_ATTRIBUTE
from lightning_cfg.params.scan import scan_model

#: By module and then by name, the targets that a finished fit left frozen.
_FIT_RECORDS: MutableMapping[nn.Module, dict[str, SavedSettings]] = WeakIdKeyDictionary()


def record_on_modules(targets: FreezeTargets, saved_settings: Mapping[str, SavedSettings]) -> None:
    """Record ``targets`` on every owner, because a later call may receive only one owner of a tied weight."""
    for owner, paths_by_name in _group_by_owner(targets):
        # A new dict, because a shallow copy of the module shares the old one.
        records = owner.__dict__[FROZEN_ATTRIBUTE] = {**owner.__dict__.get(FROZEN_ATTRIBUTE, {})}
        records.update({name: saved_settings[path] for name, path in paths_by_name.items()})


def record_in_process(targets: FreezeTargets, saved_settings: Mapping[str, SavedSettings]) -> None:
    """Record that a fit left ``targets`` frozen."""
    for owner, paths_by_name in _group_by_owner(targets):
        records = _FIT_RECORDS.setdefault(owner, {})
        records.update({name: saved_settings[path] for name, path in paths_by_name.items()})


def record_loaded_state(model: nn.Module, section: Mapping[str, Any]) -> None:
    """Record for a loaded model what its fit had frozen, given the checkpoint's section."""
    if saved_settings := {path: settings for path, settings in section.items() if isinstance(settings, dict)}:
        with scan_model(model) as scan:
            targets = collect_targets(scan.root).filter_by_path(saved_settings)
            record_in_process(targets.filter_by_state(frozen=True), saved_settings)


def get_module_records(targets: FreezeTargets) -> dict[str, SavedSettings]:
    """Return, by path, the saved settings of those ``targets`` that ``freeze`` froze."""
    return {
        target.path: records[target.name]
        for target in targets
        if target.name in (records := target.owner.__dict__.get(FROZEN_ATTRIBUTE, ()))
    }


def get_fit_records(targets: FreezeTargets) -> dict[str, SavedSettings]:
    """Return, by path, the saved settings of those ``targets`` that an earlier fit left frozen."""
    records_by_id = _index_fit_records()
    return {
        target.path: records[target.name]
        for target in targets
        if target.name in (records := records_by_id.get(id(target.owner), {}))
    }


def delete_records(targets: FreezeTargets) -> None:
    """Delete both kinds of record for ``targets``."""
    fit_records_by_id = _index_fit_records()
    for owner, paths_by_name in _group_by_owner(targets):
        records = owner.__dict__.pop(FROZEN_ATTRIBUTE, {})
        if remaining := {name: settings for name, settings in records.items() if name not in paths_by_name}:
            owner.__dict__[FROZEN_ATTRIBUTE] = remaining
        if fit_records := fit_records_by_id.get(id(owner)):
            for name in paths_by_name:
                fit_records.pop(name, None)


def _group_by_owner(targets: FreezeTargets) -> Iterator[tuple[nn.Module, dict[str, str]]]:
    for _, group in groupby(targets, key=lambda target: id(target.owner)):
        siblings = list(group)
        yield siblings[0].owner, {target.name: target.path for target in siblings}


def _index_fit_records() -> dict[int, dict[str, SavedSettings]]:
    """Return the fit records by module id, because a lookup in the weak dictionary is slow."""
    return {id(owner): records for owner, records in _FIT_RECORDS.items() if records}
