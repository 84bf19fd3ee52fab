"""Parse the content of a placeholder: a reference to a key or to an environment variable."""

import re
from collections.abc import Callable

from lightning_cfg.config.nodes import Node, describe_container
from lightning_cfg.config.pool_names import PoolNames
from lightning_cfg.config.templates import Placeholder
from lightning_cfg.errors import ConfigError, format_suggestions
from lightning_cfg.utils.key_paths import KeyPath, format_path, parse_path

Parts = list[str | Placeholder]

_SIMPLE_PATH = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_RESOLVER_CALL = re.compile(r"([\w.-]+):(.*)", re.DOTALL)


class UnresolvedPlaceholder(Exception):
    """A placeholder has no value. The reason is computed on demand, because suggesting keys is slow."""

    def __init__(self, get_reason: Callable[[], str]) -> None:
        self.get_reason = get_reason


def parse_reference(reference: str, path: KeyPath) -> tuple[str, ...]:
    """Return the absolute path of ``reference``. Each leading dot goes up one level from ``path``."""
    if _SIMPLE_PATH.fullmatch(reference):
        return tuple(reference.split("."))
    relative = reference.lstrip(".")
    dot_count = len(reference) - len(relative)
    try:
        keys = parse_path(relative)
    except ConfigError:
        keys = (relative,)
    if not keys or dot_count > len(path):
        raise UnresolvedPlaceholder(lambda: "names no key. Write \\${ for the literal characters.")
    return (*map(str, path[:-dot_count]), *keys) if dot_count else keys


def parse_environment_reference(placeholder: Placeholder) -> tuple[Parts, Parts | None] | None:
    """Return the name and the default of ``${oc.env:NAME,default}``, or None for a reference to a key."""
    head = placeholder.parts[0]
    if not (isinstance(head, str) and (call := _RESOLVER_CALL.match(head.lstrip()))):
        return None
    if call[1] != "oc.env":
        raise UnresolvedPlaceholder(
            lambda: (
                f"needs the resolver {call[1]!r}, but only oc.env is supported. Write the value itself, or "
                "\\${ for the literal characters. To leave another tool's placeholders as written, read the "
                'file with load_yaml(path, unresolved="keep") or `lightning-cfg resolve --keep-unresolved`.'
            )
        )
    parts = [call[2], *placeholder.parts[1:]]
    for index, part in enumerate(parts):
        if isinstance(part, str) and "," in part:
            before, _, after = part.partition(",")
            return [*parts[:index], before], [after, *parts[index + 1 :]]
    return parts, None


def strip_quotes(text: str) -> str:
    """Remove surrounding whitespace and one pair of quotes."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def describe_missing_key(node: Node, path: KeyPath, keys: tuple[str, ...], names: PoolNames) -> str:
    """Return the reason why the remaining segments ``keys`` are not found in ``node``, at ``path``."""
    if type(node.value) is not dict:
        return f"looks for {keys[0]!r} in {format_path(path)}, which is {describe_container(node)}."
    full_paths = {str(key): format_path((*path, key, *keys[1:])) for key in node.value}
    remedy = format_suggestions(keys[0], full_paths)
    for key, full_path in full_paths.items():
        remedy = remedy.replace(repr(key), repr(full_path))
    if (*path, *keys) == names.member_path:
        remedy += f" Set {names.member} in the config."
    return f"names no key.{remedy}"
