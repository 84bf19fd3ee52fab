"""Rebuild a model from its checkpoint."""

from collections.abc import Mapping
from typing import Any, overload

import torch
from torch import nn

from lightning_cfg.checkpoint.reader.checkpoint_file import CheckpointFile
from lightning_cfg.checkpoint.reader.stored_values import StoredTensor
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.checkpoint.record import RunRecord, open_run_record
from lightning_cfg.checkpoint.schema import DATA_SECTION, FREEZE_SECTION, KEYS_SECTION
from lightning_cfg.errors import CheckpointError, emit_warning, format_name_list
from lightning_cfg.freezing.freeze_state import record_loaded_state
from lightning_cfg.graph.builder import DataSource, GraphBuilder
from lightning_cfg.graph.nodes import (
    NAMING_KINDS,
    Graph,
    Node,
    NodePath,
    find_nodes,
    format_node_path,
    list_omitted_values,
)
from lightning_cfg.graph.trust.audit import AuditResult, TrustedEntries, TrustPolicy
from lightning_cfg.graph.trust.bounded_builder import BoundedFactory
from lightning_cfg.loading.added_attributes import initialize_added_attributes
from lightning_cfg.loading.load_hook import (
    StructureChangedError,
    call_load_hook,
    has_load_hook,
    run_load_hook,
)
from lightning_cfg.loading.load_into import adapt_graph, make_in_place_source
from lightning_cfg.loading.renaming import Renaming
from lightning_cfg.loading.state_dict_loading import get_entries, load_entries, load_kept_values
from lightning_cfg.loading.subgraph import extract_subgraph, get_built_value, resolve_submodule_path
from lightning_cfg.params.wrappers import unwrap_module
from lightning_cfg.reflection.tensor_spec import TensorSpec
from lightning_cfg.utils.filesystem import PathLike
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path

type Device = torch.device | str | int

_MAX_LISTED_CHANGES = 40


@overload
def load[M: nn.Module](
    path: PathLike,
    *,
    trusted: TrustedEntries = (),
    into: M,
    rename: Mapping[str, Any] | None = None,
    map_location: Device | None = None,
    mmap: bool = False,
) -> M: ...
@overload
def load(
    path: PathLike,
    *,
    trusted: TrustedEntries = (),
    into: None = None,
    submodule: str | None = None,
    rename: Mapping[str, Any] | None = None,
    map_location: Device | None = None,
    mmap: bool = False,
) -> Any: ...
def load(
    path: PathLike,
    *,
    trusted: TrustedEntries = (),
    into: nn.Module | None = None,
    submodule: str | None = None,
    rename: Mapping[str, Any] | None = None,
    map_location: Device | None = None,
    mmap: bool = False,
) -> Any:
    """Rebuild the model that a checkpoint was saved from, and run its ``on_load_checkpoint``.

    Args:
        path: A checkpoint, or a run directory for its last checkpoint. It can be any fsspec URL.
        trusted: Classes, functions and package names that the file may use in addition to the default.
        into: A model to apply the recorded state to. A checkpoint that has no model graph requires it.
        submodule: The dotted path of one attribute, such as ``"net"``. Only that attribute and what it refers
            to are read, audited and built.
        rename: Maps the stored name of a class, function, module or package to its new object or name.
        map_location: The device for every tensor. By default the CPU, or the devices of ``into``.
        mmap: Map the weights instead of reading them. Their checksums are then not verified, and they change
            if the file is overwritten in place.

    Returns:
        The model, ``into`` or the attribute ``submodule``. Each module is in the mode that it trained in.

    Raises:
        CorruptCheckpointError: If a tensor that is read does not match its checksum.
        CheckpointError: If the file cannot be read, has no graph, or does not match ``into``.
        TrustError: If the file names code that ``trusted`` does not allow.
        GraphError: If an object cannot be rebuilt exactly.

    Example:
        >>> model = load("runs/base").eval()
        >>> network = load("runs/base", submodule="net", rename={"old_package.layers": "new_package.layers"})
    """
    _validate_arguments(into, submodule)
    device, trust, renaming = _resolve_device(map_location), TrustPolicy(trusted), Renaming(rename)
    with open_run_record(path) as (file, record):
        loader = _ModelLoader(file, record, trust, renaming, device, mmap=mmap)
        model = loader.load_model(into, submodule or "")
    if loader.notes:
        emit_warning(f"Loaded {record.name}. " + "\n".join(loader.notes))
    # Lightning and torchmetrics store their device in an attribute, which `to` updates.
    return model.to(device) if device is not None and isinstance(model, nn.Module) else model


def _validate_arguments(into: Any, submodule: Any) -> None:
    if not isinstance(into, nn.Module | None):
        raise CheckpointError(f"into= must be an instance of nn.Module, but got {into!r:.80}.")
    if not isinstance(submodule, str | None):
        raise CheckpointError(f"submodule= must be a dotted path, such as 'net', but got {submodule!r:.80}.")
    if into is not None and submodule:
        raise CheckpointError(
            f"into= cannot be combined with submodule={submodule!r}. To load weights into a part of the "
            "saved model, use warm_start(part, path)."
        )


def _resolve_device(map_location: Device | None) -> torch.device | None:
    try:
        return None if map_location is None else torch.empty(0, device=map_location).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise CheckpointError(
            f"map_location={map_location!r} is not a device of this machine: {error}"
        ) from None


class _ModelLoader:
    """One call of ``load``. ``notes`` collects the lines of its warning."""

    def __init__(
        self,
        file: CheckpointFile,
        record: RunRecord,
        trust: TrustPolicy,
        renaming: Renaming,
        device: torch.device | None,
        *,
        mmap: bool,
    ) -> None:
        self._file = file
        self._record = record
        self._trust = trust
        self._renaming = renaming
        self._device = device
        self._mmap = mmap
        self.notes: list[str] = []

    def load_model(self, into: nn.Module | None, submodule: str) -> Any:
        graph = self._record.graph and self._renaming.apply(self._record.graph)
        path: NodePath = ()
        if into is not None and (graph is None or graph.root.kind != "module"):
            model = self._load_state_dict(into)
        elif graph is None or graph.root.kind not in ("module", "opaque"):
            raise CheckpointError(
                f"{self._record.name} has no model graph: it was saved without the Snapshot callback. "
                "Build the model yourself, and pass it as into=."
            )
        else:
            path = resolve_submodule_path(graph.root, submodule, self._record.name) if submodule else ()
            model = self._restore_model(graph, path, into)
        if unused_keys := self._renaming.unused_keys:
            self.notes.append(f"No stored name matches the rename= keys {format_name_list(unused_keys)}.")
        if isinstance(model, nn.Module):
            prefix = "".join(f"{segment}." for segment in path)
            settings = self._record.section(FREEZE_SECTION).items()
            record_loaded_state(
                model,
                {
                    str(key).removeprefix(prefix): value
                    for key, value in settings
                    if str(key).startswith(prefix)
                },
            )
        return model

    def _load_state_dict(self, model: nn.Module) -> nn.Module:
        module = unwrap_module(model)
        if "state_dict" in self._file.contents and has_load_hook(module):
            entries = call_load_hook(module, self._file)
        else:
            entries = get_entries(self._file.contents)
        load_entries(model, entries, self._file, self._make_reader())
        return model

    def _restore_model(self, graph: Graph, path: NodePath, into: nn.Module | None) -> Any:
        model, self.notes = self._build_graph(graph, path) if into is None else self._apply_graph(graph, into)
        if path or not has_load_hook(unwrap_module(model)):
            return model
        try:
            run_load_hook(unwrap_module(model), self._file)
        except StructureChangedError as error:  # The hook repeated a change that the graph already has.
            model, _ = self._build_graph(graph, path) if into is None else self._apply_graph(graph, into)
            self.notes.append(
                f"on_load_checkpoint changed the recorded structure at {error}, so the recorded state "
                "was restored."
            )
        return model

    @defer_garbage_collection()
    def _build_graph(self, graph: Graph, path: NodePath) -> tuple[Any, list[str]]:
        """Return the object at ``path``, and the notes for the caller."""
        graph = extract_subgraph(graph, path) if path else graph
        audit = self._trust.audit_graph(graph, self._renaming.symbols)
        subject = format_node_path(path) if path else "the model"
        audit.raise_for_problems(f"{subject} in {self._record.name}", _suggest_remedies(audit))
        source = self._make_data_source(graph.root, self._find_stored_values(graph.root), self._device)
        builder = GraphBuilder(graph.root, audit.symbols, source, BoundedFactory(self._trust))
        root_value = builder.build()
        notes = initialize_added_attributes(graph, builder.built, self._trust)
        if omitted_values := list_omitted_values(graph.root):
            notes.append(f"It was saved without {format_name_list(omitted_values)}.")
        return get_built_value(root_value, builder.built, graph.root, path), notes

    @defer_garbage_collection()
    def _apply_graph(self, graph: Graph, model: nn.Module) -> tuple[nn.Module, list[str]]:
        """Apply the recorded state to the caller's model, and return it with the notes for the caller."""
        stored_values = self._find_stored_values(graph.root)
        graph, audit, changes, kept_values = adapt_graph(
            graph, model, self._trust, self._renaming.symbols, stored_values, self._record
        )
        audit.raise_for_problems(f"the model in {self._record.name}")
        source = make_in_place_source(self._make_data_source(graph.root, stored_values), model, self._device)
        unchanged_paths = load_kept_values(kept_values, self._file, self._make_reader())
        GraphBuilder(
            graph.root, audit.symbols, source, BoundedFactory(self._trust), unwrap_module(model)
        ).build()
        notes = []
        if changes:
            lines = format_name_list(list(map(str, changes)), _MAX_LISTED_CHANGES, separator="\n  ")
            notes.append(f"Your model -> the checkpoint:\n  {lines}")
        if unchanged_paths:
            names = format_name_list(list(map(format_node_path, unchanged_paths)))
            notes.append(f"Your model's own values stay for {names}.")
        if loaded_paths := sorted(kept_values.keys() - unchanged_paths):
            names = format_name_list(list(map(format_node_path, loaded_paths)))
            notes.append(f"Only the weights were loaded for {names}.")
        return model, notes

    def _make_reader(self, device: torch.device | None = None) -> TensorReader:
        return TensorReader(self._file, mmap=self._mmap, verify_mapped=False, device=device)

    def _make_data_source(
        self, root: Node, stored_values: Mapping[NodePath, Any], device: torch.device | None = None
    ) -> DataSource:
        data_paths = (path for path, _ in find_nodes(root, {"tensor", "blob"}))
        if missing_names := [format_path(path) for path in data_paths if path not in stored_values]:
            raise CheckpointError(
                f"{self._record.name} has no values for {format_name_list(missing_names)}: the model removed "
                "them from its state_dict when it was saved. Build the model with those weights, and pass it "
                "as into=."
            )
        # The bytes of a large blob are decoded on the CPU.
        readers = {"tensor": self._make_reader(device), "blob": self._make_reader(None)}
        for kind, reader in readers.items():
            values = (stored_values[path] for path, _ in find_nodes(root, {kind}))
            reader.prefetch(value for value in values if isinstance(value, StoredTensor))

        def read_value(path: NodePath, node: Node) -> Any:
            value = stored_values[path]
            return readers[node.kind].read(value) if isinstance(value, StoredTensor) else value

        return read_value

    def _find_stored_values(self, root: Node) -> dict[NodePath, Any]:
        """Return the placeholder or the value of each tensor node and blob node that the file has one for."""
        record = self._record
        sections = (
            record.get_raw_section(DATA_SECTION),
            record.section(KEYS_SECTION),
            record.contents.get("state_dict"),
        )
        data, keys, state_dict = (section if isinstance(section, Mapping) else {} for section in sections)
        stored_values: dict[NodePath, Any] = {}
        for path, node in find_nodes(root, {"tensor", "blob"}):
            name = format_path(path)
            value = data[name] if name in data else state_dict.get(str(keys.get(name, name)))
            if node.kind == "tensor" and TensorSpec.parse(node.head).shape is None:
                stored_values[path] = None
            elif isinstance(value, StoredTensor) or (
                node.kind == "blob" and isinstance(value, bytes | dict | list | str | tuple)
            ):
                stored_values[path] = value
        return stored_values


def _suggest_remedies(audit: AuditResult) -> str:
    remedy = "You can also build the model yourself, and pass it as into=."
    missing_names = [
        node.head
        for node in audit.problems
        if node.kind in NAMING_KINDS and audit.symbols.get(node.head) is None
    ]
    if not missing_names:
        return remedy
    name = min(missing_names, key=len)  # A class, rather than a method of it.
    return f"If a class has moved or was renamed, pass rename={{{name!r}: NewClass}}. {remedy}"
