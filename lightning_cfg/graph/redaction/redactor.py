"""Removal of secrets from text, plain data, command lines and graphs. Imports no torch."""

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from lightning_cfg.graph.nodes import Node, NodeInterner, NodePath, find_nodes, get_distinct_nodes
from lightning_cfg.graph.redaction.names import (
    Sensitivity,
    classify_items,
    classify_members,
    classify_name,
    has_sensitive_key,
)
from lightning_cfg.graph.redaction.text_patterns import Span, find_secret_spans
from lightning_cfg.graph.redaction.values import (
    LONG_SECRET_LENGTH,
    is_certain_secret,
    is_distinctive,
    is_secret,
)

REDACTED = "<redacted>"
#: The head of the omitted node that stands for a redacted value. It is part of the format.
SECRET = "a secret"

_BYTES_CALL = "lightning_cfg.make.from_base64"
# A string without a separator holds a secret only if it is long.
_BLOB_CANDIDATE = re.compile(rf"[=:@ ]|\A.{{{LONG_SECRET_LENGTH}}}", re.DOTALL)
_SEARCHED_BLOB_TYPES = (str, list, tuple, dict)


def redact_secrets(data: Any) -> Any:
    """Return a copy of plain data in which each secret is replaced by ``REDACTED``."""
    redactor = Redactor()
    redactor.collect_secrets(data)
    return redactor.redact_data(data)


def differs_only_by_redaction(first: Any, second: Any) -> bool:
    """Return whether one value can be the redacted form of the other.

    Two records of one value differ in this way if releases with different rules wrote them.
    """
    for redacted, other in ((first, second), (second, first)):
        if not (isinstance(redacted, str) and isinstance(other, str | int)):
            continue
        pattern = glob.escape(redacted).replace(REDACTED, "*")
        if redacted == SECRET or (REDACTED in redacted and fnmatch.fnmatchcase(str(other), pattern)):
            return True
    return False


class Redactor:
    """Redacts each secret where its name or format identifies it, and wherever a collected one occurs again.

    Only distinctive secrets are collected, so the password ``test`` does not change ``data/test.csv``. The
    secrets in environment variables are collected on construction.
    """

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self._add_secrets(value for value in _get_secret_variables() if len(value) >= LONG_SECRET_LENGTH)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new instance, so that no pickle contains the collected secrets."""
        return type(self), ()

    def collect_secrets(self, data: Any, sensitivity: Sensitivity = Sensitivity.NONE) -> None:
        """Collect the secrets in plain data."""
        _map_scalars(data, sensitivity, self._collect_scalar)

    def collect_command_secrets(self, arguments: Sequence[str]) -> None:
        """Collect the secrets in the arguments of a command line."""
        self.collect_secrets([list(arguments), _parse_assignments(arguments)])

    def collect_graph_secrets(self, root: Node) -> None:
        """Collect the secrets in a graph."""

        def collect_node(node: Node) -> Node:
            if node.kind == "value":
                self._add_secrets([str(node.head)])
            return node

        interner = NodeInterner()
        for node in get_distinct_nodes(root):
            if node.kind == "value":
                self._collect_scalar(Sensitivity.NONE, node.head)
            else:
                _map_named_secrets(node, Sensitivity.NONE, collect_node, interner)

    def redact_text(self, text: str, variable_names: Mapping[str, str] | None = None) -> str:
        """Redact the secrets in ``text``. One in ``variable_names`` becomes the variable's placeholder."""
        return self._replace_spans(text, find_secret_spans(text), variable_names or {})

    def redact_scalar(self, sensitivity: Sensitivity, value: Any) -> Any:
        """Redact a value that a program is rebuilt from, and so only where it is certainly a secret."""
        if is_certain_secret(sensitivity, value):
            return REDACTED
        return self.redact_text(value) if isinstance(value, str) else value

    def redact_data(self, data: Any, *, from_environment: bool = False) -> Any:
        """Return a redacted copy of plain data.

        With ``from_environment``, a secret that an environment variable holds becomes ``${oc.env:NAME}``.
        """
        variable_names = {}
        if from_environment:
            variable_names = {value: name for name, value in os.environ.items() if value in self._secrets}
            variable_names |= _get_secret_variables()

        def redact_value(sensitivity: Sensitivity, value: Any) -> Any:
            if is_secret(sensitivity, value):
                return _get_replacement(str(value), variable_names)
            return self.redact_text(value, variable_names) if isinstance(value, str) else value

        return _map_scalars(data, Sensitivity.NONE, redact_value)

    def redact_command(self, arguments: Sequence[str]) -> list[str]:
        """Return the arguments of a command line with the values of secret options redacted."""
        assignments = self.redact_data(_parse_assignments(arguments))
        return [
            "=".join(assignment.popitem()) if assignment and argument != REDACTED else argument
            for argument, assignment in zip(self.redact_data(list(arguments)), assignments, strict=True)
        ]

    def redact_graph(self, root: Node, data: dict[NodePath, Any]) -> Node:
        """Return the redacted graph, and update its blobs in ``data``.

        Each changed value is wrapped in an omitted node, so that loading can report its path.
        """
        interner = NodeInterner()

        def make_marker(replacement: str = REDACTED) -> Node:
            return interner.make_node("omitted", SECRET, (), (interner.make_value(replacement),))

        def redact_node(node: Node) -> Node:
            if node.kind == "value":
                text = self.redact_text(node.head) if type(node.head) is str else node.head
                return node if type(text) is not str or text == node.head else make_marker(text)
            if node.kind == "dict" and any(map(self._is_secret_key, node.keys)):
                return make_marker()
            return _map_named_secrets(node, Sensitivity.NONE, lambda _: make_marker(), interner)

        redacted_root = interner.rewrite_nodes(root, redact_node)
        if redacted_root is not root:
            for path, _ in find_nodes(root, {"blob"}):
                if (node := redacted_root.get(*path)) is None or node.kind != "blob":
                    data.pop(path, None)
        return self._redact_blobs(redacted_root, data, interner)

    def _redact_blobs(self, root: Node, data: dict[NodePath, Any], interner: NodeInterner) -> Node:
        if not any(type(value) in _SEARCHED_BLOB_TYPES for value in data.values()):
            return root
        blobs = {path: node for path, node in find_nodes(root, {"blob"}) if path in data}
        redacted = {path: self._redact_blob(data[path]) for path in blobs}
        changed = {
            blobs[path] for path, value in redacted.items() if value is not data[path] and value != data[path]
        }
        # Blobs of one type and length are one node, so all of them move below the marker.
        for path in (path for path, node in blobs.items() if node in changed):
            del data[path]
            data[(*path, "0")] = redacted[path]
        if not changed:
            return root
        return interner.rewrite_nodes(
            root, lambda node: interner.make_node("omitted", SECRET, (), (node,)) if node in changed else node
        )

    def _redact_blob(self, value: Any) -> Any:
        if type(value) is str:
            return self._replace_spans(value, _find_blob_spans(value), {}, LONG_SECRET_LENGTH)
        if type(value) not in _SEARCHED_BLOB_TYPES:
            return value
        # One search of the candidates' `repr` is much faster than a search of each item.
        has_named_text = type(value) is dict and str in map(type, value) and str in map(type, value.values())
        text = repr(value if has_named_text else [*filter(_BLOB_CANDIDATE.search, _iter_blob_strings(value))])
        if self._replace_spans(text, find_secret_spans(text), {}, LONG_SECRET_LENGTH) == text:
            return value
        return _map_scalars(value, Sensitivity.NONE, self.redact_scalar)

    def _is_secret_key(self, key: Any) -> bool:
        return type(key) is str and len(key) >= LONG_SECRET_LENGTH and self.redact_text(key) != key

    def _replace_spans(
        self, text: str, spans: Sequence[Span], variable_names: Mapping[str, str], min_length: int = 0
    ) -> str:
        """Replace ``spans``, and each collected secret of at least ``min_length`` characters."""
        if self._secrets:
            self._pattern = self._pattern or _compile_secrets(self._secrets)
            matches = self._pattern.finditer(text)
            spans = [*spans, *(match.span() for match in matches if len(match[0]) >= min_length)]
        chunks, position = [], 0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= position:
                chunks += [text[position:start], _get_replacement(text[start:end], variable_names)]
            position = max(position, end)
        return "".join([*chunks, text[position:]]) if chunks else text

    def _collect_scalar(self, sensitivity: Sensitivity, value: Any) -> Any:
        if type(value) in (str, int) and is_certain_secret(sensitivity, value):
            self._add_secrets([str(value)])
        if isinstance(value, str):
            self._add_secrets(value[start:end] for start, end in find_secret_spans(value))
        return value

    def _add_secrets(self, secrets: Iterable[str]) -> None:
        if new_secrets := set(filter(is_distinctive, secrets)) - self._secrets:
            self._secrets |= new_secrets
            self._pattern = None


def _get_secret_variables() -> dict[str, str]:
    """Return the name of each environment variable that holds a secret, by its value."""
    return {
        value: name
        for name, value in os.environ.items()
        if name != "PWD" and is_certain_secret(classify_name(name), value)
    }


def _get_replacement(secret: str, variable_names: Mapping[str, str]) -> str:
    return f"${{oc.env:{variable_names[secret]}}}" if secret in variable_names else REDACTED


@lru_cache(maxsize=4)
def _find_blob_spans(text: str) -> list[Span]:
    """Search a long text, such as a tokenizer's JSON, which contains every word and recurs at each save."""
    return find_secret_spans(text, Sensitivity.PASSWORD_LIKE)


def _iter_blob_strings(items: Collection[Any]) -> Iterator[str]:
    """Iterate over the strings in a container of scalars and tuples, at C speed if it has one item type."""
    types = set(map(type, items))
    strings = iter(items) if types == {str} else iter(())
    if len(types) > 1 or tuple in types:
        groups = (item if type(item) is tuple else (item,) for item in items)
        strings = (item for group in groups for item in group if type(item) is str)
    return itertools.chain(strings, _iter_blob_strings(items.values())) if type(items) is dict else strings


def _parse_assignments(arguments: Sequence[str]) -> list[dict[str, str]]:
    """Return ``{name: value}`` for each argument of the form ``name=value``, and ``{}`` for any other."""
    matches = (re.fullmatch(r"([\w.+~@/-]+)=(.*)", argument, re.DOTALL) for argument in arguments)
    return [{match[1]: match[2]} if match else {} for match in matches]


def _map_scalars(data: Any, sensitivity: Sensitivity, function: Callable[[Sensitivity, Any], Any]) -> Any:
    """Return a copy of plain data with each key and scalar replaced by ``function(sensitivity, value)``."""
    if isinstance(data, Mapping):
        sensitivities = classify_members(sensitivity, list(data), list(data.values()))
        return {
            _map_scalars(key, Sensitivity.NONE, function): _map_scalars(value, own_sensitivity, function)
            for (key, value), own_sensitivity in zip(data.items(), sensitivities, strict=True)
        }
    if type(data) in (list, tuple):
        items = zip(data, classify_items(sensitivity, data), strict=True)
        return type(data)(_map_scalars(item, own_sensitivity, function) for item, own_sensitivity in items)
    return function(sensitivity, data)


def _map_named_secrets(
    node: Node, sensitivity: Sensitivity, function: Callable[[Node], Node], interner: NodeInterner
) -> Node:
    """Return ``node`` with ``function`` applied to each descendant that its name makes a secret."""
    if node.kind == "value":
        return function(node) if is_certain_secret(sensitivity, node.head) else node
    if node.head == _BYTES_CALL or (node.kind == "blob" and node.head.startswith(("str[", "bytes["))):
        return function(node) if sensitivity >= Sensitivity.SECRET else node
    is_sequence = node.kind in ("list", "tuple")
    if not (is_sequence or (node.keys and (sensitivity or has_sensitive_key(node.keys)))):
        return node
    values = [child.head if child.kind == "value" else child for child in node.children]
    if is_sequence:
        sensitivities = classify_items(sensitivity, values)
    else:
        sensitivities = classify_members(
            sensitivity, node.keys, values, may_be_vocabulary=node.kind == "dict"
        )
    children = list(node.children)
    for index, child in enumerate(node.children):
        # The positional scalars of a call define a value such as an enum member or a device.
        is_argument = node.kind == "call" and child.kind == "value" and type(node.keys[index]) is int
        if sensitivities[index] and child.kind not in ("module", "tensor") and not is_argument:
            children[index] = _map_named_secrets(child, sensitivities[index], function, interner)
    return interner.replace_children(node, tuple(children))


def _compile_secrets(secrets: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches a long secret anywhere, and a short one between word boundaries."""
    long_secrets = sorted(secret for secret in secrets if len(secret) >= LONG_SECRET_LENGTH)
    short_secrets = sorted(secret for secret in secrets if len(secret) < LONG_SECRET_LENGTH)
    alternatives = [_format_trie(long_secrets)] if long_secrets else []
    alternatives += [rf"(?<![^\W_]){_format_trie(short_secrets)}(?![^\W_])"] if short_secrets else []
    return re.compile("|".join(alternatives))


def _format_trie(sorted_texts: list[str]) -> str:
    """Return a pattern that branches where the texts differ, so that their count does not slow a search."""
    pairs = zip(sorted_texts[0], sorted_texts[-1], strict=False)
    prefix = "".join(first for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    suffixes = [text[len(prefix) :] for text in sorted_texts if text != prefix]
    groups = itertools.groupby(suffixes, lambda suffix: suffix[0])
    branches = "|".join(_format_trie(list(group)) for _, group in groups)
    quantifier = "?" if len(suffixes) < len(sorted_texts) else ""
    return re.escape(prefix) + (f"(?:{branches}){quantifier}" if suffixes else "")
