"""Compare runs, configs and model graphs. Imports no torch."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lightning_cfg.checkpoint.reader.stored_weights import get_stored_weights
from lightning_cfg.checkpoint.record import RunRecord, read_snapshot
from lightning_cfg.config.files import is_config_file
from lightning_cfg.config.run_config import ConfigLike, to_run_config
from lightning_cfg.graph.nodes import Node, NodePath, format_node_path
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.reflection.tensor_spec import TensorSpec


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


class UnquotedName(str):
    """The name of a class, function or tensor type, which ``format_value`` does not quote."""


ABSENT: Any = _Absent()
_Difference = tuple[NodePath, Any, Any]
_ChangeKey = tuple[str, str, str]
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=repr, skipkeys=True)
_INDEX_PATTERN = re.compile(r"0|[1-9][0-9]{0,17}")
_COMPARABLE_TYPES = (int, float, str, set)
_HOOK_HANDLE = "torch.utils.hooks.RemovableHandle"
_HOOK_ATTRIBUTE_PATTERN = re.compile(r"_(forward|backward|(load_)?state_dict)_\w*hooks\w*")


class Change(NamedTuple):
    """One difference between two runs, configs or models.

    Attributes:
        section: ``config``, ``hyper_parameters``, ``recipe``, ``structure``, ``attributes``, ``frozen`` or
            ``environment``.
        path: The dotted path of the value. A segment such as ``{0-47}`` means each of those indices.
        old: The first value, or a marker that prints as ``(absent)``.
        new: The second value, or that marker.
    """

    section: str
    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.path}: {format_value(self.old)} -> {format_value(self.new)}"


def format_value(value: Any) -> str:
    """Return the value of a ``Change`` as JSON text, or unquoted if it is a name or absent."""
    return str(value) if value is ABSENT or isinstance(value, UnquotedName) else _JSON_ENCODER.encode(value)


def diff(a: RunRecord | ConfigLike, b: RunRecord | ConfigLike) -> list[Change]:
    """List the differences between two runs or configs, without reading weights.

    Two runs are compared in everything that they recorded. If an operand is a config, only configs are
    compared. A changed secret is not a difference.

    Args:
        a: A checkpoint, a run directory, a ``RunRecord``, a config file or a mapping.
        b: The operand to compare with ``a``, in any of the same forms.

    Returns:
        The changes from ``a`` to ``b``.

    Raises:
        CheckpointError: If a checkpoint cannot be read.
        ConfigError: If a config is invalid.

    Example:
        >>> [str(change) for change in diff({"lr": 0.1}, {"lr": 0.2})]
        ['lr: 0.1 -> 0.2']
    """
    old, new = _load_operand(a), _load_operand(b)
    configs = [operand.config if isinstance(operand, RunRecord) else operand for operand in (old, new)]
    changes = compare_data("config", *configs)
    if isinstance(old, RunRecord) and isinstance(new, RunRecord):
        changes += _compare_runs(old, new, reported_keys=set(map(_get_change_key, changes)))
    return changes


def _compare_runs(old: RunRecord, new: RunRecord, reported_keys: set[_ChangeKey]) -> list[Change]:
    """Return the changes outside the config, without those that duplicate one in ``reported_keys``."""
    arguments = [
        *compare_data("hyper_parameters", old.hyper_parameters, new.hyper_parameters),
        *compare_data("hyper_parameters", old.data_hyper_parameters, new.data_hyper_parameters),
    ]
    changes = [change for change in arguments if _get_change_key(change) not in reported_keys]
    reported_keys = reported_keys | set(map(_get_change_key, arguments))
    if old.graph and new.graph:
        graph_changes = compare_graphs(old.graph.root, new.graph.root)
        changes += [
            c
            for c in graph_changes
            if not (c.path.startswith("_hparams") and _get_change_key(c) in reported_keys)
        ]
    else:
        changes += _compare_weight_layouts(old, new)
    if old.recipe and new.recipe:
        recipes = (
            _normalize_recipe(operand.recipe, has_config=bool(old.config and new.config))
            for operand in (old, new)
        )
        changes += [
            change
            for change in compare_data("recipe", *recipes)
            if _get_change_key(change) not in reported_keys
        ]
    return changes + compare_data("environment", old.environment, new.environment)


def _normalize_recipe(recipe: dict[str, Any], *, has_config: bool) -> dict[str, Any]:
    """Key callbacks by class, so that an insertion shifts no other, and remove duplicates of the config."""
    recipe = {**recipe, "model": None} if has_config else dict(recipe)  # The config and the graph cover it.
    trainer = recipe.get("trainer")
    if isinstance(trainer, dict) and isinstance(callback_list := trainer.get("callbacks"), list):
        callbacks: dict[str, Any] = {}
        for index, callback in enumerate(callback_list):
            arguments = callback if isinstance(callback, dict) else {"_target_": callback}
            name = str(arguments.get("_target_")).rpartition(".")[2]
            callbacks[f"{name}#{index}" if name in callbacks else name] = {
                key: value for key, value in arguments.items() if not (has_config and key == "cfg")
            }
        recipe["trainer"] = {**trainer, "callbacks": callbacks}
    return recipe


def _get_change_key(change: Change) -> _ChangeKey:
    return change.path.rpartition(".")[2], format_value(change.old), format_value(change.new)


def _load_operand(operand: RunRecord | ConfigLike) -> RunRecord | dict[Any, Any]:
    if isinstance(operand, RunRecord):
        return operand
    if isinstance(operand, str | os.PathLike) and not is_config_file(operand):
        return read_snapshot(operand)
    return to_run_config(operand).values


def _compare_weight_layouts(old: RunRecord, new: RunRecord) -> list[Change]:
    """Compare the names, shapes and dtypes of the weights, for checkpoints that have no graph."""
    before, after = (
        {
            name: UnquotedName(TensorSpec(t.dtype, t.shape, ""))
            for name, t in get_stored_weights(operand.contents).items()
        }
        for operand in (old, new)
    )
    pairs = ((name, before.get(name, ABSENT), after.get(name, ABSENT)) for name in {**before, **after})
    return group_repeated_blocks(
        "structure",
        (
            (tuple(name.split(".")), old_value, new_value)
            for name, old_value, new_value in pairs
            if old_value != new_value
        ),
    )


def compare_data(section: str, old: Any, new: Any) -> list[Change]:
    """Return the differences between plain data. Secrets are redacted first, so they never differ."""
    redactor = Redactor()
    redactor.collect_secrets([old, new])
    differences = _iter_data_differences(redactor.redact_data(old), redactor.redact_data(new), ())
    return [Change(section, format_node_path(path), before, after) for path, before, after in differences]


def _iter_data_differences(old: Any, new: Any, path: NodePath) -> Iterator[_Difference]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _iter_data_differences(old.get(key, ABSENT), new.get(key, ABSENT), (*path, str(key)))
    elif _is_list_of_mappings(old) and _is_list_of_mappings(new):
        yield from _iter_data_differences(dict(enumerate(old)), dict(enumerate(new)), path)
    elif not are_settings_equal(old, new):
        yield path, old, new


def are_settings_equal(old: Any, new: Any) -> bool:
    """Compare nested values: 1 equals 1.0 but not True, NaN equals NaN, a tuple a list, a path its string."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(are_settings_equal(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(are_settings_equal, old, new))
    old, new = (os.fspath(operand) if isinstance(operand, os.PathLike) else operand for operand in (old, new))
    if type(old) in _COMPARABLE_TYPES and type(new) in _COMPARABLE_TYPES:
        return bool(old == new or (old != old and new != new))
    return format_value(old) == format_value(new)


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def compare_graphs(old: Node, new: Node, *, across_classes: bool = False) -> list[Change]:
    """Return the differences between two graphs in structure, frozen parameters and attributes.

    With ``across_classes``, the members of two modules are compared even if their classes differ.
    """
    differences = _GraphComparison(across_classes).compare_nodes(old, new)
    return [
        change
        for section in ("structure", "frozen", "attributes")
        for change in group_repeated_blocks(
            section, (difference for kind, difference in differences if kind == section)
        )
    ]


class _GraphComparison:
    def __init__(self, across_classes: bool) -> None:
        self._across_classes = across_classes
        self._memo: dict[tuple[Node, Node], list[tuple[str, _Difference]]] = {}

    def compare_nodes(self, old: Node | None, new: Node | None) -> list[tuple[str, _Difference]]:
        """Return sections and differences by relative path, so that repeated blocks are compared once."""
        if old is None or new is None:
            return [_make_replacement(old, new)]
        if (old, new) not in self._memo:
            self._memo[old, new] = list(self._iter_differences(old, new))
        return self._memo[old, new]

    def _iter_differences(self, old: Node, new: Node) -> Iterator[tuple[str, _Difference]]:
        if old.kind == new.kind == "tensor":
            before, after = TensorSpec.parse(old.head), TensorSpec.parse(new.head)
            if (before[:2], before.is_parameter) != (after[:2], after.is_parameter):
                yield _make_replacement(old, new)
            elif before.mode != after.mode:
                yield (
                    "frozen",
                    ((), UnquotedName(before.mode or "frozen"), UnquotedName(after.mode or "frozen")),
                )
        elif self._across_classes and old.kind == new.kind == "module":
            if old.head != new.head:
                yield _make_replacement(old, new)
            yield from self._iter_child_differences(old, new)
        elif _is_flat(old) or _is_flat(new) or (old.kind, old.head) != (new.kind, new.head):
            if format_value(_summarize_node(old)) != format_value(_summarize_node(new)):
                yield _make_replacement(old, new)
        elif old.head != _HOOK_HANDLE:
            yield from self._iter_child_differences(old, new)

    def _iter_child_differences(self, old: Node, new: Node) -> Iterator[tuple[str, _Difference]]:
        for key in {**dict(old.items()), **dict(new.items())}:
            # A module's mode and the keys of its hooks depend on the time of the save, not on the model.
            if old.kind == "module" and (key == "training" or _HOOK_ATTRIBUTE_PATTERN.fullmatch(key)):
                continue
            for section, (path, old_value, new_value) in self.compare_nodes(old.get(key), new.get(key)):
                yield section, ((key, *path), old_value, new_value)


def _make_replacement(old: Node | None, new: Node | None) -> tuple[str, _Difference]:
    kinds = {node.kind for node in (old, new) if node is not None}
    return "structure" if kinds & {"module", "tensor"} else "attributes", (
        (),
        _summarize_node(old),
        _summarize_node(new),
    )


def _is_flat(node: Node) -> bool:
    return node.kind == "value" or (
        node.kind in ("list", "tuple") and all(c.kind == "value" for c in node.children)
    )


def _summarize_node(node: Node | None) -> Any:
    if node is None:
        return ABSENT
    if _is_flat(node):
        return node.head if node.kind == "value" else [child.head for child in node.children]
    if node.kind == "ref":
        return UnquotedName(f"shared with {node.head}")
    return UnquotedName(node.head or f"{node.kind} of {len(node.children)}")


def group_repeated_blocks(section: str, differences: Iterable[_Difference]) -> list[Change]:
    """Merge equal differences whose paths differ only in an index, from the innermost index outwards."""
    entries = list(differences)
    for index in reversed(range(max((len(path) for path, _, _ in entries), default=0))):
        groups: dict[Any, list[_Difference]] = {}
        for path, old, new in entries:
            is_index = index < len(path) and _INDEX_PATTERN.fullmatch(path[index])
            pattern = (*path[:index], None, *path[index + 1 :]) if is_index else path
            groups.setdefault((pattern, format_value(old), format_value(new)), []).append((path, old, new))
        entries = [_merge_group(group, index) for group in groups.values()]
    return [Change(section, format_node_path(path), old, new) for path, old, new in entries]


def _merge_group(group: list[_Difference], index: int) -> _Difference:
    path, old, new = group[0]
    if len(group) == 1:
        return group[0]
    ranges: list[list[int]] = []
    for number in sorted(int(member[index]) for member, _, _ in group):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    index_ranges = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
    return (*path[:index], f"{{{index_ranges}}}", *path[index + 1 :]), old, new
