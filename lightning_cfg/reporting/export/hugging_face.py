"""Export a checkpoint's Transformers or PEFT model as a directory that ``from_pretrained`` opens."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from lightning_cfg.checkpoint.record import read_snapshot
from lightning_cfg.errors import CheckpointError, format_name_list
from lightning_cfg.graph.nodes import NAMING_KINDS, Node, NodePath, find_containing_nodes
from lightning_cfg.loading.load_model import load
from lightning_cfg.reporting.export.model_comparison import ModelComparison, ModelState, capture_model_state
from lightning_cfg.utils.filesystem import make_temporary_path, remove_local_path
from lightning_cfg.utils.key_paths import format_path

BASE_MODEL_DIRECTORY = "base_model"

_ADAPTER_NAME = re.compile(r"[\w -]+")
_PREPROCESSOR_CLASS = re.compile(r"transformers\..*(tokenization|processing|feature_extraction)_")


class ExportResult(NamedTuple):
    """What ``export_pretrained`` wrote."""

    #: The paths, in the checkpoint's model, of the exported network and preprocessors.
    exported_paths: list[str]
    #: For a PEFT model, the name or directory of its base model.
    base_model: str | None
    #: For a PEFT model, the directories of the adapters that were active.
    active_adapters: list[str]
    #: The tensors that ``from_pretrained`` creates with another dtype than the trained model had.
    cast_tensors: list[str]


def export_pretrained(
    run_path: str,
    output_directory: str,
    *,
    submodule: str | None = None,
    preprocessors: Sequence[str] | None = None,
    trusted: Sequence[str] = (),
) -> ExportResult:
    """Write a model with ``save_pretrained``, and check that ``from_pretrained`` restores it.

    Args:
        run_path: A checkpoint or a run directory.
        output_directory: A local path that does not exist or is empty. It is filled completely or not at all.
        submodule: The path of the network in the model. Defaults to the only Transformers or PEFT model.
        preprocessors: The paths of the tokenizers and processors to write. Defaults to all of them.
        trusted: The ``trusted`` argument of ``load``.

    Raises:
        CheckpointError: There is not exactly one network, or ``from_pretrained`` would build another model.
    """
    record = read_snapshot(run_path)
    if record.graph is None:
        raise CheckpointError(
            f"{record.name} has no model graph: it was saved without the Snapshot callback. Build the "
            "model, restore it with load(path, into=model), and call save_pretrained() on its network."
        )
    if submodule is None:
        submodule = _find_only_network(record.graph.root, record.name)
    if preprocessors is None:
        preprocessors = list(_find_outermost_paths(record.graph.root, _is_preprocessor_node))

    def load_attribute(path: str) -> Any:
        value = load(run_path, submodule=path or None, trusted=trusted)
        return getattr(value, "_orig_mod", value)  # Removes torch.compile's wrapper.

    network = load_attribute(submodule)
    is_peft_model = _is_library_instance(network, "peft", "PeftModel")
    if not is_peft_model and not _is_library_instance(network, "transformers", "PreTrainedModel"):
        raise CheckpointError(
            f"--submodule {submodule} is a {type(network).__name__}, not a PreTrainedModel or PeftModel."
        )
    output_directory = os.path.realpath(output_directory)
    adapter_names = network.active_adapters if is_peft_model else []
    active_adapters = [_get_adapter_directory(output_directory, name) for name in adapter_names]
    staging_directory = make_temporary_path(output_directory)
    try:
        os.mkdir(staging_directory)
        _save_preprocessors({path: load_attribute(path) for path in preprocessors}, staging_directory)
        if is_peft_model:
            base_model, comparison = _save_peft_model(network, staging_directory, output_directory)
        else:
            base_model, comparison = None, _save_transformers_model(network, staging_directory)
        if comparison.differences:
            differences = format_name_list(comparison.differences, separator="\n  ")
            raise CheckpointError(
                f"from_pretrained would not restore {submodule or 'the model'} of {record.name}, so nothing "
                f"was written. The trained model -> what from_pretrained builds:\n  {differences}\n"
                "Use load(path, submodule=...), or export the weights with --format safetensors."
            )
        os.replace(staging_directory, output_directory)
    finally:
        remove_local_path(staging_directory)
    return ExportResult([submodule, *preprocessors], base_model, active_adapters, comparison.cast_tensors)


def _find_only_network(root: Node, checkpoint_name: str) -> str:
    paths = list(_find_outermost_paths(root, _is_network_node))
    if not paths:
        raise CheckpointError(
            f"{checkpoint_name} holds no Transformers or PEFT model. Use --format safetensors instead."
        )
    if len(paths) > 1:
        raise CheckpointError(
            f"{checkpoint_name} holds {len(paths):,} Transformers or PEFT models: {format_name_list(paths)}. "
            "Select one with --submodule."
        )
    return paths[0]


def _is_network_node(node: Node) -> bool:
    # Every PreTrainedModel has these two attributes, so a user's subclass is found without importing it.
    return node.kind == "module" and (
        node.head.startswith("peft.peft_model.") or bool(node.get("config") and node.get("name_or_path"))
    )


def _is_preprocessor_node(node: Node) -> bool:
    return node.kind in (NAMING_KINDS - {"symbol", "function"}) | {"opaque"} and bool(
        _PREPROCESSOR_CLASS.match(node.head or "")
        and not node.head.endswith((".BatchEncoding", ".BatchFeature"))
    )


def _find_outermost_paths(root: Node, predicate: Callable[[Node], bool]) -> Iterator[str]:
    """Yield the path of each node that satisfies ``predicate`` and is not inside another that does."""
    relevant_nodes = find_containing_nodes(root, predicate)
    pending: list[tuple[NodePath, Node]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if predicate(node):
            yield format_path(path)
        else:
            pending += reversed(
                [((*path, key), child) for key, child in node.items() if child in relevant_nodes]
            )


def _is_library_instance(value: object, module_name: str, class_name: str) -> bool:
    return module_name in sys.modules and isinstance(value, getattr(sys.modules[module_name], class_name))


def _save_preprocessors(preprocessors: dict[str, Any], directory: str) -> None:
    """Save each preprocessor into ``directory``, and fail if two write different files of one name."""
    writers: dict[str, tuple[str, bytes]] = {}
    for path, preprocessor in preprocessors.items():
        if not hasattr(preprocessor, "save_pretrained") or isinstance(preprocessor, nn.Module):
            raise CheckpointError(
                f"--preprocessor {path} is a {type(preprocessor).__name__}, not a tokenizer or processor."
            )
        preprocessor.save_pretrained(directory)
        for entry in filter(os.DirEntry.is_file, list(os.scandir(directory))):
            with open(entry, "rb") as stream:
                content = stream.read()
            first_path, first_content = writers.setdefault(entry.name, (path, content))
            if content != first_content:
                raise CheckpointError(
                    f"{first_path} and {path} both write {entry.name}, but differently. Select the one "
                    "that belongs to the network with --preprocessor."
                )


def _save_transformers_model(network: Any, directory: str) -> ModelComparison:
    expected = capture_model_state(network)
    network.save_pretrained(directory)
    return expected.compare(capture_model_state(_open_network(type(network), directory)))


def _save_peft_model(model: Any, directory: str, final_directory: str) -> tuple[str, ModelComparison]:
    """Save the adapters, and the base model unless a local copy of the one that they name is identical."""
    expected = capture_model_state(model)
    base_class = type(model.get_base_model())
    configs = model.peft_config
    for name in configs:
        if not _ADAPTER_NAME.fullmatch(name) or name == BASE_MODEL_DIRECTORY:
            raise CheckpointError(
                f"The adapter name {name!r:.60} is not a valid directory name. Expected letters, digits, "
                f"spaces, '-' and '_', and not {BASE_MODEL_DIRECTORY!r}."
            )
    for config in configs.values():
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # PiSSA and similar methods would change the base model again.
    # "auto" would query the Hub. Changed embeddings are saved with the base model instead.
    model.save_pretrained(directory, save_embedding_layers=False)
    if base_name := model.active_peft_config.base_model_name_or_path:
        with suppress(OSError, RuntimeError, ValueError):  # It is not on this machine, or has other shapes.
            comparison = _compare_adapters(expected, model, _open_network(base_class, base_name), directory)
            if not comparison.differences:
                return base_name, comparison
    base_name = os.path.join(final_directory, BASE_MODEL_DIRECTORY)
    for config in configs.values():
        config.base_model_name_or_path, config.revision = base_name, None
    model.save_pretrained(directory, save_embedding_layers=False)
    base_directory = os.path.join(directory, BASE_MODEL_DIRECTORY)
    base = model.get_base_model() if model.active_peft_config.is_prompt_learning else model.unload()
    base.save_pretrained(base_directory)
    return base_name, _compare_adapters(expected, model, _open_network(base_class, base_directory), directory)


def _get_adapter_directory(directory: str, adapter_name: str) -> str:
    return directory if adapter_name == "default" else os.path.join(directory, adapter_name)


def _open_network(network_class: Any, name_or_path: str) -> Any:
    return network_class.from_pretrained(
        name_or_path,
        local_files_only=True,
        attn_implementation="eager",  # A stored config could name a kernel to download.
        ignore_mismatched_sizes=True,  # Such a tensor is reinitialized, so that the comparison names it.
    )


def _compare_adapters(expected: ModelState, model: Any, base: nn.Module, directory: str) -> ModelComparison:
    """Open the adapters of ``model`` from ``directory`` on top of ``base``, and compare with ``expected``."""
    from peft import PeftModel

    reopened = None
    for name in model.peft_config:
        adapter_directory = _get_adapter_directory(directory, name)
        if reopened is None:
            reopened = PeftModel.from_pretrained(base, adapter_directory, adapter_name=name)
        else:
            reopened.load_adapter(adapter_directory, adapter_name=name)
    assert reopened is not None
    return expected.compare(capture_model_state(reopened))
