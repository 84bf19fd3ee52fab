"""Decide whether an unquoted ``no`` is the boolean or the code of Norwegian."""

import enum
import re
from collections.abc import Iterable

_LANGUAGE = r"(?:lang(?:uage)?|locale)"
_ROLE = (
    r"(?:source|target|src|tgt|trg|input|output|pretrain|finetune|train|training|eval|evaluation|val|valid"
    r"|validation|dev|test|predict|default|fallback|base|pivot|primary|secondary|prompt|text|data|heldout)"
)
_NAME_KEY = re.compile(rf"(?:{_ROLE}_)*{_LANGUAGE}(?:s|_(?:code|id|name|list)s?)?|corpus")
_LANGUAGE_WORD = re.compile(rf"(?:^|_){_LANGUAGE}(?:s|_(?:code|id|name|list)s?)?$")
_BOOLEAN_KEY = re.compile(
    r"(?:^|_)(?:add|append|auto|balance|by|check|detect|disable|enable|filter|force|has|ignore|include|infer"
    r"|is|log|mix|multi|per|prepend|shuffle|skip|use|with)_"
)
_LANGUAGE_CODE = re.compile(r"[A-Za-z]{2}(?:[-_][A-Za-z]{2,4})?")


class KeyKind(enum.Enum):
    """What the name of a key says about its value."""

    NAMES = enum.auto()
    #: The key ends in a word such as ``language``: a list holds names, but a scalar could be a boolean.
    AMBIGUOUS = enum.auto()
    OTHER = enum.auto()


def classify_key(key: object) -> KeyKind:
    """Return whether ``key`` holds language names."""
    if type(key) is not str:
        return KeyKind.OTHER
    words = re.sub(r"[-. ]|(?<=[a-z])(?=[A-Z])", "_", key).lower()
    if _NAME_KEY.fullmatch(words):
        return KeyKind.NAMES
    is_ambiguous = _LANGUAGE_WORD.search(words) and not _BOOLEAN_KEY.search(words)
    return KeyKind.AMBIGUOUS if is_ambiguous else KeyKind.OTHER


def are_language_codes(values: Iterable[object]) -> bool:
    """Return whether ``values`` is not empty and has only codes such as ``de``, ``SE`` and ``pt-BR``."""
    matches = [type(value) is str and bool(_LANGUAGE_CODE.fullmatch(value)) for value in values]
    return bool(matches) and all(matches)
