"""Conversion of a graph to Fiddle configs, or to the JSON that Fiddle's ``load_json`` reads."""

import base64
import functools
import inspect
import sys
from typing import Any

from lightning_cfg import make
from lightning_cfg.graph.builder import DataSource, GraphBuilder, ObjectFactory
from lightning_cfg.graph.formats.fiddle_json import InlineJson, JsonWriter
from lightning_cfg.graph.nodes import (
    NEW,
    Node,
    NodePath,
    find_containing_nodes,
    find_nodes,
    resolve_reference,
)
from lightning_cfg.graph.serializer import SerializedGraph
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.handler_results import Call
from lightning_cfg.reflection.stored_names import find_stored_name, get_qualified_name
from lightning_cfg.utils.garbage_collection import defer_garbage_collection


@defer_garbage_collection()
def to_fiddle(serialized: SerializedGraph) -> Any:
    """Return Fiddle configs that build the serialized object."""
    return GraphBuilder(
        serialized.graph.root, serialized.symbols, _make_blob_source(serialized), _ConfigFactory()
    ).build()


@defer_garbage_collection()
def to_fiddle_json(serialized: SerializedGraph) -> str:
    """Write Fiddle's JSON in linear time. Fiddle's ``dump_json`` is quadratic, and its import is slow."""
    writer = JsonWriter()
    return writer.dump_json(_JsonBuilder(serialized, writer).build())


def _make_blob_source(serialized: SerializedGraph) -> DataSource:
    return lambda path, node: serialized.data.get(path) if node.kind == "blob" else None


class _JsonBuilder(GraphBuilder):
    """Writes a node that nothing refers to inline, so that repeated blocks reuse one text."""

    def __init__(self, serialized: SerializedGraph, writer: JsonWriter) -> None:
        root = serialized.graph.root
        super().__init__(root, serialized.symbols, _make_blob_source(serialized), _DeferredFactory())
        self._writer = writer
        self._inline_json: dict[Node, InlineJson] = {}
        self._path_dependent_nodes = find_containing_nodes(
            root, lambda node: node.kind in ("ref", "blob", "opaque") or NEW in node.keys
        )
        targets = {(), *(resolve_reference(path, node.head) for path, node in find_nodes(root, {"ref"}))}
        self._referenced_prefixes = {
            target[:length] for target in targets for length in range(len(target) + 1)
        }

    def _build_node(self, node: Node, path: NodePath) -> Any:
        if node.kind == "value":
            return node.head
        if (
            node in self._path_dependent_nodes
            or path in self._referenced_prefixes
            or self._is_preconstructed(node, path)
        ):
            return super()._build_node(node, path)
        return self._inline_json.get(node) or self._inline_json.setdefault(
            node, self._writer.format_inline(self._create_object(node, path))
        )


class _DeferredFactory(ObjectFactory):
    """Records each call in a form that Fiddle accepts, instead of making it."""

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._defer_call(target, args, kwargs, partial=False)

    def make_partial(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._defer_call(target, args, kwargs, partial=True)

    def make_constant(self, value: Any) -> Any:
        if isinstance(value, Call):  # It reads a large blob from a file.
            return self.call(value.target, *value.args)
        if type(value) is bytes:
            return self.call(make.from_base64, base64.b64encode(value).decode())
        if (
            type(value) in (str, list, tuple, dict)
            or _has_fiddle_name(value)
            or not allowlist.is_allowlisted(value)
        ):
            return value
        return self.call(make.constant, find_stored_name(value))

    def record_call(self, call: Call) -> Any:
        return call

    def _defer_call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], partial: bool) -> Any:
        names = _get_positional_names(target)
        # Fiddle stores arguments by name, which would turn a partial's positional arguments into keywords.
        if names is None or len(args) > len(names) or (partial and args):
            return self.record_call(
                Call(make.partial if partial else make.call, (self.make_constant(target), *args), kwargs)
            )
        return self.record_call(Call(target, (), {**dict(zip(names, args, strict=False)), **kwargs}, partial))


class _ConfigFactory(_DeferredFactory):
    def record_call(self, call: Call) -> Any:
        import fiddle
        from fiddle import history

        with history.suspend_tracking():
            return (fiddle.Partial if call.partial else fiddle.Config)(call.target, *call.args, **call.kwargs)


@functools.lru_cache(maxsize=4096)
def _has_fiddle_name(target: Any) -> bool:
    module = get_qualified_name(target).partition(".")[0]
    return (inspect.isclass(target) or inspect.isfunction(target) or inspect.ismethod(target)) and (
        module not in sys.builtin_module_names or target in (dict, list, tuple)
    )


@functools.lru_cache(maxsize=4096)
def _get_positional_names(target: Any) -> tuple[str, ...] | None:
    """Return the names of the positional parameters, or None if Fiddle cannot call ``target`` directly."""
    if not _has_fiddle_name(target):
        return None
    try:
        parameters = inspect.signature(target).parameters.values()
    except (NameError, TypeError, ValueError):  # Fiddle would also evaluate deferred annotations.
        return None
    # In Fiddle 0.3.0, `fn_or_cls` collides with the first parameter of `Config`.
    if any(
        parameter.kind is parameter.POSITIONAL_ONLY or parameter.name == "fn_or_cls"
        for parameter in parameters
    ):
        return None
    return tuple(
        parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    )
