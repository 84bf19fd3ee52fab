"""The selector language, evaluated on a tree of names. Imports no torch.

A selector is a term or a list of terms::

    backbone.layers[-2:]          a subtree, with Python's indices and slices
    *.bias                        a glob, in which * also matches dots
    re:blocks\\.\\d+\\.attn          a regular expression for the whole path
    class:LayerNorm               the modules of a class or of its subclasses
    backbone & class:LayerNorm    an intersection
    not head   or   !head         an exclusion, which takes precedence at any position
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_cfg.errors import SelectorError
from lightning_cfg.params.selector_terms import Term
from lightning_cfg.params.tree import ModelNode, expand_aliases

SelectorLike = str | type | re.Pattern[str] | Sequence[str | type | re.Pattern[str]]


@dataclass(frozen=True)
class Selection:
    """The result of a selector on one tree.

    Attributes:
        nodes: The selected nodes, with their descendants.
        nodes_by_term: The part of ``nodes`` that each term selected, exclusions aside.
        ties: A message for each shared parameter that the selector matched by only some of its names.
        aliases: The aliases of each node in the tree that has any.
    """

    nodes: set[ModelNode]
    nodes_by_term: list[set[ModelNode]]
    ties: list[str]
    aliases: dict[ModelNode, list[ModelNode]]

    def get_originals(self, nodes: set[ModelNode] | None = None) -> set[ModelNode]:
        """Return ``nodes``, by default all selected nodes, together with the original of each alias."""
        nodes = self.nodes if nodes is None else nodes
        originals = [original for original, aliases in self.aliases.items() if not nodes.isdisjoint(aliases)]
        return nodes.union(originals) if originals else nodes


def select_all(root: ModelNode) -> Selection:
    """Return the selection of the whole tree."""
    aliases = expand_aliases(root)
    nodes = set(root.list_breadth_first())
    return Selection(nodes, [nodes], [], aliases)


class Selector:
    """A parsed selector.

    Attributes:
        terms: The terms as strings, which can be stored in YAML.
    """

    def __init__(self, selector: SelectorLike) -> None:
        is_list = isinstance(selector, Sequence) and not isinstance(selector, str | bytes)
        self.terms = [_format_term(term) for term in (selector if is_list else [selector])]  # type: ignore[union-attr]
        if not self.terms:
            raise SelectorError("The selector is an empty list. Name a module, or write '*' for everything.")
        self._parsed_terms = [Term(term) for term in self.terms]

    def __str__(self) -> str:
        return ", ".join(self.terms)

    def __repr__(self) -> str:
        return f"Selector({self.terms!r})"

    def select(self, root: ModelNode) -> Selection:
        """Evaluate the selector on the tree of ``root``.

        Raises:
            SelectorError: If a term matches nothing, or the exclusions leave nothing.
        """
        aliases = expand_aliases(root)
        matches = {term: term.find_nodes(root) for term in self._parsed_terms}
        by_term = [nodes for term, nodes in matches.items() if not term.is_exclusion]
        by_term = by_term or [set(root.list_breadth_first())]
        excluded = set[ModelNode]().union(*(nodes for term, nodes in matches.items() if term.is_exclusion))
        selected = included = by_term[0].union(*by_term[1:]) if by_term[1:] else by_term[0]
        if excluded:
            originals = {node.original for node in excluded}
            selected = included.difference(originals, *(aliases[node] for node in originals & aliases.keys()))
            by_term = [nodes & selected for nodes in by_term]
        if all(node.children for node in selected):
            raise SelectorError(f"The selector {str(self)!r} excludes all that it selects.")
        return Selection(selected, by_term, _describe_ties(aliases, included, excluded), aliases)


def _format_term(term: object) -> str:
    if isinstance(term, type):
        # A script is `__main__` in the parent process and `__mp_main__` in spawned workers.
        return f"class:{term.__module__}.{term.__qualname__}".replace(":__main__.", ":")
    if isinstance(term, re.Pattern):
        flags_by_letter = {"a": re.ASCII, "i": re.IGNORECASE, "x": re.VERBOSE}
        letters = "".join(letter for letter, flag in flags_by_letter.items() if term.flags & flag)
        return f"re:(?{letters}){term.pattern}" if letters else f"re:{term.pattern}"
    if isinstance(term, str):
        return term.strip()
    raise SelectorError(
        f"A selector must be a string, a module class or a list of them, got type {type(term).__name__}. "
        "Write a path such as 'backbone.layers[-2:]'; in YAML, quote a bare number."
    )


def _describe_ties(
    aliases: dict[ModelNode, list[ModelNode]], included: set[ModelNode], excluded: set[ModelNode]
) -> list[str]:
    messages = []
    for nodes in ([original, *others] for original, others in aliases.items() if original.is_parameter):
        if matched := next(filter(excluded.__contains__, nodes), None):
            affected = [node for node in nodes if node in included and node not in excluded]
            messages += [f"excluding {matched.path} also excludes {node.path}" for node in affected]
        elif matched := next(filter(included.__contains__, nodes), None):
            affected = [node for node in nodes if node not in included]
            messages += [f"selecting {matched.path} also selects {node.path}" for node in affected]
    return messages
