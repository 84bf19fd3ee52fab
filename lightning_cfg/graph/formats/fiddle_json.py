"""A writer of calls and plain data as the JSON that Fiddle's ``load_json`` reads. Imports no torch."""

import json
from typing import Any

from lightning_cfg.reflection.handler_results import Call
from lightning_cfg.reflection.stored_names import find_stored_name, get_qualified_name, split_module_name
from lightning_cfg.utils.plain_data import SCALAR_TYPES


def format_pyref(module: str, name: str) -> str:
    """Return the JSON of a reference to the attribute ``name`` of ``module``."""
    return f'{{"type":"pyref","module":{json.dumps(module)},"name":{json.dumps(name)}}}'


_CONTAINER_REFERENCES = {cls: format_pyref("builtins", cls.__name__) for cls in (list, tuple, dict)}
_BUILDABLE_REFERENCES = {
    False: format_pyref("fiddle._src.config", "Config"),
    True: format_pyref("fiddle._src.partial", "Partial"),
}
_OBJECT_SEPARATOR = ",\n"
_METADATA_REFERENCE = format_pyref("fiddle._src.config", "BuildableTraverserMetadata")


class InlineJson:
    """The JSON of a value that nothing refers to. Fiddle builds a new object at each occurrence."""

    def __init__(self, text: str) -> None:
        self.text = text


class JsonWriter:
    """Writes one document in linear time. Shared values go to its ``objects`` table."""

    def __init__(self) -> None:
        self._objects: list[str] = []
        self._references_by_id: dict[int, str] = {}
        self._text_cache: dict[Any, str] = {}

    def dump_json(self, value: Any) -> str:
        """Return the document whose root is ``value``."""
        root = self._format_value(value, is_shared=True)
        start = ('{"version":"0.0.1","root":', root, ',"refcounts":{},"objects":{\n')
        return "".join([*start, *self._objects, "\n}}\n"])

    def format_inline(self, value: Any) -> InlineJson:
        """Return the JSON of ``value`` without entering it in the ``objects`` table."""
        return InlineJson(self._format_value(value, is_shared=False))

    def _format_value(self, value: Any, is_shared: bool) -> str:
        if type(value) is InlineJson:
            return value.text
        cls = type(value)
        if cls in SCALAR_TYPES:
            return repr(value) if cls is int else json.dumps(value)
        if cls not in _CONTAINER_REFERENCES and cls is not Call:
            return self._get_reference(value)
        if not is_shared:
            return self._format_container(value, is_shared)
        if id(value) not in self._references_by_id:
            self._references_by_id[id(value)] = self._add_object(self._format_container(value, is_shared))
        return self._references_by_id[id(value)]

    def _format_container(self, value: Any, is_shared: bool) -> str:
        if type(value) is Call:
            arguments: dict[Any, Any] = {**dict(enumerate(value.args)), **value.kwargs}
            kind, metadata = (
                _BUILDABLE_REFERENCES[value.partial],
                self._format_metadata(value.target, tuple(arguments)),
            )
            items = arguments.values()
        elif type(value) is dict:
            kind, items, metadata = (
                _CONTAINER_REFERENCES[dict],
                value.values(),
                self._format_keys(tuple(value)),
            )
        else:
            kind, items, metadata = _CONTAINER_REFERENCES[type(value)], value, "null"
        return _format_object(kind, [self._format_value(item, is_shared) for item in items], metadata)

    def _get_reference(self, target: Any) -> str:
        if target not in self._text_cache:
            self._text_cache[target] = self._format_reference(target)
        return self._text_cache[target]

    def _format_reference(self, target: Any) -> str:
        module, attributes = split_module_name(find_stored_name(target) or get_qualified_name(target))
        return format_pyref(module, ".".join(attributes))

    def _format_keys(self, keys: tuple[Any, ...]) -> str:
        cache_key = repr(keys)  # As dict keys, (1,) and (True,) would be equal.
        if cache_key not in self._text_cache:
            self._text_cache[cache_key] = self._add_object(self._format_container(keys, is_shared=False))
        return self._text_cache[cache_key]

    def _format_metadata(self, target: Any, names: tuple[Any, ...]) -> str:
        if (target, names) not in self._text_cache:
            empty = self._format_container({}, is_shared=False)
            fields = [self._get_reference(target), self._format_keys(names), empty, empty]
            self._text_cache[target, names] = self._add_object(
                _format_object(_METADATA_REFERENCE, fields, _METADATA_REFERENCE)
            )
        return self._text_cache[target, names]

    def _add_object(self, text: str) -> str:
        """Append ``text`` to the ``objects`` table, and return the JSON of a reference to it."""
        key = len(self._objects) // 2
        self._objects += (f'{_OBJECT_SEPARATOR if key else ""}"{key}":', text)
        return f'{{"type":"ref","key":"{key}"}}'


def _format_object(kind: str, items: list[str], metadata: str) -> str:
    """Format a container with a single join, because its text is copied again at each enclosing level."""
    start, end = f'{{"type":{kind},"items":[', f'],"metadata":{metadata}}}'
    if not items:
        return start + end
    chunks = ['],["",'] * (2 * len(items) + 1)  # Fiddle ignores the label of each item.
    chunks[0], chunks[1::2], chunks[-1] = f'{start}["",', items, f"]{end}"
    return "".join(chunks)
