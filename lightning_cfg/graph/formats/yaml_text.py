"""The layout of the YAML form, which takes one to three lines for each layer."""

import io
import itertools
import math
import re
from collections import Counter
from typing import Any

import yaml

from lightning_cfg.config.dialect import Dumper
from lightning_cfg.errors import GraphError
from lightning_cfg.utils.garbage_collection import defer_garbage_collection

_LINE_WIDTH = 120
_MAX_FLOW_OBJECT_LENGTH = 100
_SEQUENCE_END, _MAPPING_END = yaml.SequenceEndEvent(), yaml.MappingEndEvent()
_SEQUENCE_START = {flow: yaml.SequenceStartEvent(None, None, True, flow_style=flow) for flow in (True, False)}
_MAPPING_START = {flow: yaml.MappingStartEvent(None, None, True, flow_style=flow) for flow in (True, False)}
_TEXT_TAG = yaml.resolver.BaseResolver.DEFAULT_SCALAR_TAG
#: By key, the length above which the mapping under that key is written in block style.
_MAX_FLOW_LENGTHS: dict[Any, float] = {
    "_modules_": 0,
    "_parameters_": _MAX_FLOW_OBJECT_LENGTH,
    "_buffers_": _MAX_FLOW_OBJECT_LENGTH,
}


def format_yaml(data: Any) -> str:
    """Format plain data as YAML text. A dict that occurs again becomes an alias.

    Events go directly to libyaml's emitter, because PyYAML's representer takes ten times as long as the rest.
    """
    stream = io.StringIO()
    dumper: Any = Dumper(stream, allow_unicode=True, width=_LINE_WIDTH)
    try:
        with defer_garbage_collection():
            for event in _EventBuilder(dumper).build_events(data):
                dumper.emit(event)
    except UnicodeEncodeError as error:
        raise GraphError(
            f"Cannot write YAML: {error}. Remove the surrogate character from the string."
        ) from None
    return stream.getvalue()


class _EventBuilder:
    """Converts data to YAML events. A start event is set after the content, which determines its style."""

    def __init__(self, dumper: Any) -> None:
        self._dumper = dumper
        self._events: list[Any] = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()]
        self._string_events: dict[str, yaml.ScalarEvent] = {}
        self._scalar_events: dict[str, yaml.ScalarEvent] = {}
        # By the id of a dict: the index of its start event, its length, and whether it is in flow style.
        self._dict_layouts: dict[int, tuple[int, int, bool]] = {}
        # By the index of a dict's start event: the dict, and the indices of its aliases.
        self._aliases: dict[int, tuple[dict[Any, Any], list[int]]] = {}

    def build_events(self, data: Any) -> list[Any]:
        if type(data) in (dict, list):
            self._add_collection(data, max_flow_length=0)
        else:
            self._events.append(self._make_scalar_event(data))
        self._add_anchors()
        return [*self._events, yaml.DocumentEndEvent(), yaml.StreamEndEvent()]

    def _add_collection(self, data: Any, max_flow_length: float) -> tuple[int, bool]:
        """Append the events of a list or dict. Return its one-line length and whether it is in flow style.

        A collection that contains a submodule or a long object is in block style.
        """
        events, string_events = self._events, self._string_events
        start = len(events)
        events.append(None)
        if id(data) in self._dict_layouts:
            first, length, is_flow = self._dict_layouts[id(data)]
            self._aliases.setdefault(first, (data, []))[1].append(start)
            return length, is_flow
        is_dict = type(data) is dict
        length, is_flow, key = 2, True, None
        for item in itertools.chain.from_iterable(data.items()) if is_dict else data:
            cls = type(item)
            if cls is str:
                events.append(
                    string_events.get(item) or string_events.setdefault(item, self._make_scalar_event(item))
                )
                length += len(item) + 2
            elif cls is dict or cls is list:
                limit = _MAX_FLOW_LENGTHS.get(key, math.inf) if is_dict else math.inf
                inner_length, is_inner_flow = self._add_collection(item, limit)
                length += inner_length
                is_flow &= is_inner_flow
            else:
                cache_key = repr(item)
                events.append(
                    self._scalar_events.get(cache_key)
                    or self._scalar_events.setdefault(cache_key, self._make_scalar_event(item))
                )
                length += 6
            key = item
        if length > max_flow_length or (
            length > _MAX_FLOW_OBJECT_LENGTH and is_dict and ("_module_" in data or "_target_" in data)
        ):
            is_flow = False
        events[start] = (_MAPPING_START if is_dict else _SEQUENCE_START)[is_flow]
        events.append(_MAPPING_END if is_dict else _SEQUENCE_END)
        if is_dict:
            self._dict_layouts[id(data)] = (start, length, is_flow)
        return length, is_flow

    def _make_scalar_event(self, value: Any) -> yaml.ScalarEvent:
        if type(value) is int:
            return yaml.ScalarEvent(None, None, (True, False), str(value))
        node = self._dumper.represent_data(value)
        # Whether the tag can be omitted in plain style, and in quoted style.
        plain_tag = self._dumper.resolve(yaml.ScalarNode, node.value, (True, False))
        implicit = (node.tag == plain_tag, node.tag == _TEXT_TAG)
        return yaml.ScalarEvent(None, node.tag, implicit, node.value, style=node.style)

    def _add_anchors(self) -> None:
        name_counts: Counter[str] = Counter()
        for start, (data, alias_indices) in sorted(self._aliases.items()):
            name = re.sub(r"[^A-Za-z0-9_]", "", str(data.get("_module_", "")).rpartition(".")[2]) or "same"
            name_counts[name] += 1
            anchor = name if name_counts[name] == 1 else f"{name}-{name_counts[name]}"
            is_flow = self._events[start].flow_style
            self._events[start] = yaml.MappingStartEvent(anchor, None, True, flow_style=is_flow)
            for index in alias_indices:
                self._events[index] = yaml.AliasEvent(anchor)
