"""The public functions that convert any object to Fiddle configs or YAML, and build it again."""

import copy
import os
from collections.abc import Mapping, MutableMapping
from typing import Any

from lightning_cfg.config.dialect import parse_yaml
from lightning_cfg.errors import GraphError, emit_warning, format_name_list
from lightning_cfg.graph.builder import GraphBuilder
from lightning_cfg.graph.formats.data_file import (
    get_data_path,
    read_data_file,
    to_stored_values,
    write_data_file,
)
from lightning_cfg.graph.formats.fiddle_objects import to_fiddle
from lightning_cfg.graph.formats.from_data import from_data
from lightning_cfg.graph.formats.to_data import to_data
from lightning_cfg.graph.formats.yaml_text import format_yaml
from lightning_cfg.graph.nodes import Graph, Node, NodePath, get_distinct_nodes, list_omitted_values
from lightning_cfg.graph.serializer import serialize
from lightning_cfg.graph.trust.audit import TrustedEntries, TrustPolicy
from lightning_cfg.graph.trust.bounded_builder import BoundedFactory
from lightning_cfg.reflection.registry import Decomposer, registry
from lightning_cfg.reflection.stored_names import get_mro_names
from lightning_cfg.utils.filesystem import PathLike, open_atomic, resolve_filesystem
from lightning_cfg.utils.garbage_collection import defer_garbage_collection
from lightning_cfg.utils.key_paths import format_path

_PLAIN_KINDS = ("value", "list", "tuple", "dict", "ref")
# The calls that represent a dict with keys other than `str` and `int`, and a very large integer.
_PLAIN_CALLS = (("call", "builtins.dict"), ("call", "builtins.int"))


def _convert_to_fiddle(target: Any) -> Any:
    serialized = serialize(target)
    root = serialized.graph.root
    if all(
        node.kind in _PLAIN_KINDS or (node.kind, node.head) in _PLAIN_CALLS
        for node in get_distinct_nodes(root)
    ):
        return target
    _warn_about_omissions(root, "The config is written")
    return to_fiddle(serialized)


to_config = registry
"""Convert any object to Fiddle configs that ``fiddle.build`` builds. Also the registry of handlers.

Args:
    target: The object. Shared references and cycles are preserved.

Returns:
    The configs, or ``target`` itself if it is plain data.

Example:
    >>> to_config(functools.partial(torch.optim.SGD, lr=0.1))
    <Partial[SGD(lr=0.1)]>
"""
to_config.default = _convert_to_fiddle


def register_decomposer[D: Decomposer | type[Decomposer]](decomposer: D) -> D:
    """Register a ``Decomposer`` for serializing and rebuilding the instances of one type.

    Args:
        decomposer: An instance, or a class that takes no arguments.

    Returns:
        ``decomposer``, so that the function can decorate a class.

    Example:
        >>> @register_decomposer
        ... class FractionDecomposer(Decomposer):
        ...     supported_type = Fraction
        ...     def decompose(self, target): return target.as_integer_ratio()
        ...     def recompose(self, data): return Fraction(*data)
    """
    instance: Any = decomposer() if isinstance(decomposer, type) else decomposer
    to_config.register_decomposer(instance)
    return decomposer


@defer_garbage_collection()
def to_yaml(
    target: Any, path: PathLike | None = None, *, data: MutableMapping[str, Any] | None = None
) -> str:
    """Serialize any object as YAML that ``from_yaml`` builds again.

    Without ``path`` and ``data``, the dtypes and shapes of weights are written, but not their values.

    Args:
        target: The object. A value that cannot be serialized is marked ``_opaque_``.
        path: A file or URL for the text. Weights and other large values go to ``<stem>.data.pt`` beside it.
        data: A mapping that receives the weights and other large values, by path.

    Returns:
        The YAML text.

    Raises:
        GraphError: If a string in ``target`` is not valid Unicode.

    Example:
        >>> to_yaml({"dtype": torch.bfloat16})
        'dtype: {_target_: torch.bfloat16, _call_: false}\\n'
    """
    has_data_store = path is not None or data is not None
    serialized = serialize(target, external=has_data_store, weights=has_data_store)
    text = format_yaml(to_data(serialized.graph.root))
    stored_values = to_stored_values(serialized.data)
    if data is not None:
        data.update(stored_values)
    if path is not None:
        write_data_file(get_data_path(path), stored_values)
        with open_atomic(path) as stream:
            stream.write(text.encode())
    return text


def from_yaml(
    source: PathLike, *, trusted: TrustedEntries = (), data: Mapping[str, Any] | None = None
) -> Any:
    """Build the object that a YAML document describes.

    Args:
        source: The YAML text, or the path or URL of a ``.yaml`` or ``.yml`` file.
        trusted: Classes, functions, modules and dotted names that the document may use beyond the allowlist.
        data: The large values that ``to_yaml(data=...)`` collected. By default, the file's ``.data.pt``.

    Returns:
        The built object.

    Raises:
        ConfigError: If the text is not valid YAML.
        TrustError: If the document names code that is neither allowlisted nor in ``trusted``.
        GraphError: If the file cannot be read, the document is malformed, or building exceeds a limit.

    Example:
        >>> from_yaml("{_target_: torch.nn.Dropout, p: 0.25}")
        Dropout(p=0.25, inplace=False)
    """
    if not isinstance(source, str | os.PathLike):
        raise GraphError(
            f"source must be YAML text or a path, got {source!r:.60}. To build a dict, call instantiate."
        )
    name = os.fspath(source)
    # The built object must share no memory with `data`. `deepcopy` preserves views of one storage.
    data = None if data is None else copy.deepcopy(dict(data))
    if isinstance(source, str) and ("\n" in name or ": " in name or not name.endswith((".yaml", ".yml"))):
        return _build_config(parse_yaml(name, "the YAML text"), trusted, data or {}, "the YAML text")
    try:
        filesystem, filesystem_path = resolve_filesystem(source)
        content = filesystem.cat_file(filesystem_path)
    except FileNotFoundError:
        raise GraphError(f"Cannot read {name}: no such file. Check the path given as source.") from None
    except (ImportError, OSError, ValueError) as error:
        raise GraphError(f"Cannot read {name}: {error}. Check the path given as source.") from None
    return _build_config(
        parse_yaml(content, name),
        trusted,
        read_data_file(get_data_path(source)) if data is None else data,
        name,
    )


def instantiate(config: Any, *, trusted: TrustedEntries = ()) -> Any:
    """Build every ``_target_`` and ``class_path`` mapping in a config.

    Args:
        config: A mapping, list or OmegaConf container. Other values in it are passed through unchanged.
        trusted: Classes, functions, modules and dotted names that the config may use beyond the allowlist.

    Returns:
        The config with each such mapping replaced by its object.

    Raises:
        TrustError: If the config names code that is neither allowlisted nor in ``trusted``.
        GraphError: If a mapping is malformed, a call fails, or building exceeds a limit.

    Example:
        >>> instantiate({"class_path": "torch.nn.Dropout", "init_args": {"p": 0.25}})
        Dropout(p=0.25, inplace=False)
    """
    if "omegaconf.basecontainer.BaseContainer" in get_mro_names(type(config)):
        from omegaconf import OmegaConf, errors

        try:
            config = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except errors.OmegaConfBaseException as error:
            raise GraphError(f"OmegaConf cannot resolve the config: {error}") from error
    elif isinstance(config, Mapping):
        config = dict(config)
    return _build_config(config, trusted, {}, "the config")


def _build_config(config: Any, trusted: TrustedEntries, data: Mapping[str, Any], subject: str) -> Any:
    """Parse, audit and build ``config``. ``subject`` names it in errors."""
    root, objects = from_data(config)
    trust = TrustPolicy(trusted)
    audit = trust.audit_graph(Graph(root))
    audit.raise_for_problems(subject)

    def get_stored_value(path: NodePath, node: Node) -> Any:
        return objects[node.head] if node.head in objects else data.get(format_path(path))

    _warn_about_omissions(root, f"The object in {subject} is built")
    return GraphBuilder(root, audit.symbols, get_stored_value, BoundedFactory(trust)).build()


def _warn_about_omissions(root: Node, subject: str) -> None:
    if omissions := list_omitted_values(root):
        emit_warning(f"{subject} without {format_name_list(omissions)}.")
