"""Parse one term of a selector, match it against a tree, and explain an empty match. Imports no torch."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from itertools import compress
from typing import Protocol

from lightning_cfg.errors import ConfigError, SelectorError, format_name_list, format_suggestions
from lightning_cfg.params.patterns import match_paths
from lightning_cfg.params.tree import ModelNode
from lightning_cfg.params.wrappers import WRAPPER_SEGMENTS
from lightning_cfg.utils.key_paths import format_path, parse_path

_EXCLUSION_PREFIX = re.compile(r"!\s*|not\s+")
_QUOTED_OR_INDEX = re.compile(r'\["(?:[^"\\]|\\.)*"\]|\[(-?\d{1,9}|(?:-?\d{1,9})?(?::(?:-?\d{1,9})?){1,2})\]')
_MAX_SUGGESTION_CANDIDATES = 2000  # A comparison with every name of a large model would take seconds.


class _Matcher(Protocol):
    """One segment of a term, applied to each node that the preceding segments matched."""

    def find_nodes(self, start: ModelNode) -> list[ModelNode]: ...

    def format_hint(self, start: ModelNode) -> str:
        """Return sentences, with a leading space, that explain why nothing was found."""


class Term:
    """An optional exclusion prefix, followed by operands that are joined with ``&``."""

    def __init__(self, text: str) -> None:
        self.text = text
        prefix = _EXCLUSION_PREFIX.match(text)
        self.is_exclusion = prefix is not None
        operands = text[prefix.end() if prefix else 0 :].split(" & ")
        try:
            self._operands = [_parse_operand(operand.strip()) for operand in operands]
        except ConfigError:
            raise SelectorError(
                f"The selector {text!r} is malformed. Write a path such as backbone.layers[-2:], a glob such "
                "as *.bias, re:PATTERN or class:NAME, and put several selectors in a list."
            ) from None
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise SelectorError(f"The selector {text!r} is malformed: {error}") from None

    def find_nodes(self, root: ModelNode) -> set[ModelNode]:
        """Return the nodes that are in a matched subtree of every operand, or raise ``SelectorError``."""
        nodes, *others = [self._match_operand(matchers, root) for matchers in self._operands]
        nodes.intersection_update(*others)
        if not nodes:
            raise SelectorError(f"The selector {self.text!r} matches nothing: its operands do not overlap.")
        return nodes

    def _match_operand(self, matchers: list[_Matcher], root: ModelNode) -> set[ModelNode]:
        starts = [root]
        for matcher in matchers:
            matches = list(dict.fromkeys(node for start in starts for node in matcher.find_nodes(start)))
            if not matches:
                hint = matcher.format_hint(starts[0])
                raise SelectorError(f"The selector {self.text!r} matches nothing.{hint}")
            starts = matches
        nodes: set[ModelNode] = set()
        for start in starts:
            if start not in nodes:
                nodes.update(start.list_breadth_first())
        return nodes


@dataclass
class _NameMatcher:
    name: str

    def find_nodes(self, start: ModelNode) -> list[ModelNode]:
        return [child for child in start.children if child.name == self.name]

    def format_hint(self, start: ModelNode) -> str:
        return _suggest_names(self.name, start)


@dataclass
class _IndexMatcher:
    index: int | slice

    def find_nodes(self, start: ModelNode) -> list[ModelNode]:
        index = self.index if isinstance(self.index, slice) else slice(self.index, self.index + 1 or None)
        return [item for item in _list_items(start)[index] if item is not None]

    def format_hint(self, start: ModelNode) -> str:
        return f" {_format_subject(start)} has {len(_list_items(start))} items."


@dataclass
class _GlobMatcher:
    glob: str

    def find_nodes(self, start: ModelNode) -> list[ModelNode]:
        # `translate` produces atomic groups, so this pattern needs no timeout.
        pattern = re.compile(fnmatch.translate(self.glob.replace("[", "[[]")))
        return _filter_by_path(start, partial(map, pattern.fullmatch))

    def format_hint(self, start: ModelNode) -> str:
        return _suggest_names(self.glob, start)


@dataclass
class _RegexMatcher:
    pattern: str

    def find_nodes(self, start: ModelNode) -> list[ModelNode]:
        return _filter_by_path(start, partial(match_paths, self.pattern))

    def format_hint(self, start: ModelNode) -> str:
        if partial_matches := _filter_by_path(start, partial(match_paths, self.pattern, full_match=False)):
            return f" It must match a whole path, and matches only part of {partial_matches[0].path!r}."
        return _suggest_names(max(re.findall(r"\w+", self.pattern), key=len, default=""), start)


@dataclass
class _ClassMatcher:
    dotted_name: str

    def find_nodes(self, start: ModelNode) -> list[ModelNode]:
        is_match = cache(lambda class_names: any(map(self._matches_class, class_names)))
        return [node for node in start.list_breadth_first() if is_match(node.classes)]

    def format_hint(self, start: ModelNode) -> str:
        modules = (node for node in start.list_depth_first() if not node.is_parameter)
        names = list(dict.fromkeys(node.class_name for node in modules))
        suggestions = format_suggestions(self.dotted_name.rpartition(".")[2], names)
        return suggestions or f" The model's classes are {format_name_list(names)}."

    def _matches_class(self, class_name: str) -> bool:
        *expected_packages, expected_name = self.dotted_name.split(".")
        *packages, name = class_name.split(".")
        # A subsequence suffices, so that `torch.nn.Linear` matches `torch.nn.modules.linear.Linear`.
        remaining = iter(packages)
        return fnmatch.fnmatchcase(name, expected_name) and all(
            part in remaining for part in expected_packages
        )


def _parse_operand(text: str) -> list[_Matcher]:
    prefix, colon, argument = text.partition(":")
    if not (argument if colon else text):
        raise ValueError("it is empty. Name a module, or write '*' for everything.")
    if colon and prefix == "re":
        return [_RegexMatcher(re.compile(argument.strip()).pattern)]
    if colon and prefix == "class":
        return [_ClassMatcher(argument.strip())]
    matchers: list[_Matcher] = []
    offset = 0
    for bracket in _QUOTED_OR_INDEX.finditer(text):
        if bracket[1] is not None:
            matchers += _parse_names(text[offset : bracket.start()], follows_index=offset > 0)
            matchers.append(_IndexMatcher(_parse_index(bracket[1])))
            offset = bracket.end()
    return matchers + _parse_names(text[offset:], follows_index=offset > 0)


def _parse_names(text: str, follows_index: bool) -> list[_Matcher]:
    keys = parse_path(f"_{text}")[1:] if follows_index and text[:1] in ".[" else parse_path(text)
    names = [key for key in keys if key not in WRAPPER_SEGMENTS]
    glob_start = next((index for index, name in enumerate(names) if "*" in name or "?" in name), len(names))
    matchers: list[_Matcher] = [_NameMatcher(name) for name in names[:glob_start]]
    if names[glob_start:]:
        matchers.append(_GlobMatcher(format_path(names[glob_start:])))
    return matchers


def _parse_index(text: str) -> int | slice:
    if ":" not in text:
        return int(text)
    index = slice(*(int(bound) if bound else None for bound in text.split(":")))
    if index.step == 0:
        raise ValueError("the step of a slice cannot be zero.")
    return index


def _list_items(node: ModelNode) -> Sequence[ModelNode | None]:
    """Return the children that an index refers to, with None for a list item that holds no parameter."""
    if node.length is not None:
        children_by_name = {child.name: child for child in node.children}
        return [children_by_name.get(str(index)) for index in range(node.length)]
    # In a subclass of Sequential, only the numbered children are items.
    numbered = [child for child in node.children if child.name.isdecimal()]
    modules = [child for child in node.children if not child.is_parameter and child.length is None]
    return numbered if len(numbered) >= len(modules) and numbered else modules or node.children


def _filter_by_path(start: ModelNode, match_all: Callable[[list[str]], Iterable[object]]) -> list[ModelNode]:
    paths = {node: path for path, node in start.iter_paths()}
    return list(compress(paths, match_all(list(paths.values()))))


def _suggest_names(name: str, start: ModelNode) -> str:
    name = name.strip("*?.")
    descendants = start.list_depth_first()[1:]
    if same_name_nodes := [node for node in descendants if node.name == name][:3]:
        paths = " or ".join(repr(node.path) for node in same_name_nodes)
        return f" Paths start at the model's root. Did you mean {paths}?"
    nodes_by_name = {node.name: node for node in [*reversed(descendants), *start.children]}
    candidates = list(nodes_by_name)[-_MAX_SUGGESTION_CANDIDATES:]
    if similar_names := get_close_matches(name.rpartition(".")[2], candidates):
        return f" Did you mean {' or '.join(repr(nodes_by_name[similar].path) for similar in similar_names)}?"
    child_names = format_name_list([child.name for child in start.children])
    return f" {_format_subject(start)} contains {child_names or 'nothing'}."


def _format_subject(node: ModelNode) -> str:
    return repr(node.path) if node.parent else "The model"
