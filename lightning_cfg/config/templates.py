"""Split strings at ``${...}`` placeholders, and escape them."""

import re
from typing import Any, NamedTuple

MAX_NESTING = 20

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_TOKEN = re.compile(r"(?<!\\)(\\*)\$\{|[{}]")

# A `${` that came from an escape must not be resolved again when the result is passed to a callback. The
# result is a plain `str`, which has no attributes, so it is recognized by its identity, which copies keep.
_resolved_strings: dict[str, str] = {}


class Placeholder(NamedTuple):
    """A placeholder's complete text, and the parts between its braces."""

    text: str
    parts: "list[str | Placeholder]"


def is_template(text: str) -> bool:
    """Return whether ``text`` has placeholders or escapes that are not yet resolved."""
    return "${" in text and _resolved_strings.get(text) is not text


def mark_resolved(text: str) -> str:
    """Return an equal string for which ``is_template`` is false."""
    if "${" not in text:
        return text
    copy = text[:1] + text[1:]  # A new object, so that the caller's own template is not marked.
    return _resolved_strings.setdefault(copy, copy)


def escape_templates(data: Any) -> Any:
    """Return a copy of plain data in which each string is the template that resolves to it."""
    if type(data) is dict:
        return {key: escape_templates(value) for key, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(escape_templates, data))
    if isinstance(data, str) and "${" in data:
        return _OPENING.sub(lambda match: match[1] * 2 + "\\${", data)
    return data


def split_template(text: str) -> list[str | Placeholder]:
    """Split ``text`` into literal strings and placeholders.

    Raises:
        ValueError: If a placeholder is not closed, or is nested too deeply.
    """
    parts: list[str | Placeholder] = []
    stack: list[tuple[list[str | Placeholder], int, int]] = []
    open_brace_count = position = 0
    for token in _TOKEN.finditer(text):
        start, end = token.span()
        backslashes = token[1]
        if backslashes is not None:
            pair_count, is_escaped = divmod(len(backslashes), 2)
            if literal := text[position:start] + "\\" * pair_count + "${" * is_escaped:
                parts.append(literal)
            position = end
            if is_escaped:
                open_brace_count += 1
            elif len(stack) == MAX_NESTING:
                raise ValueError(f"placeholders are nested more than {MAX_NESTING} deep")
            else:
                stack.append((parts, end - 2, open_brace_count))
                parts, open_brace_count = [], 0
        elif token[0] == "{":
            open_brace_count += 1
        elif open_brace_count:
            open_brace_count -= 1
        elif stack:
            inner_parts = [*parts, text[position:start]]
            parts, placeholder_start, open_brace_count = stack.pop()
            parts.append(Placeholder(text[placeholder_start:end], inner_parts))
            position = end
    if stack:
        raise ValueError("a ${ is never closed; write \\${ for the literal characters")
    return [*parts, text[position:]] if position < len(text) else parts
