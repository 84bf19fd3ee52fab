"""Classification of a value as a secret, given the sensitivity of its name. Imports no torch."""

import re
from typing import Any

from lightning_cfg.graph.redaction.names import Sensitivity, classify_name

#: A secret of at least this length is redacted even inside a longer word.
LONG_SECRET_LENGTH = 12

_PLACEHOLDER = re.compile(
    r"""<[\w .|/-]*> | \[[A-Za-z_ ]*\] | \$\{.*\} | \{\{.*\}\} | \{[A-Za-z_.]*\d?\} | \$[A-Z_]+
    | %(?:\(\w+\))?s | \*+ | \?\?\? | (?i:true|false|none|null) |""",
    re.VERBOSE,
)
_SETTING = re.compile(r"auto|backward|basic|bearer|both|disabled|env|forward|no|oauth2?|off|on|required|yes")
_VARIABLE_NAME = re.compile(r"[A-Z]+(?:_[A-Z]+)+")
_PATH = re.compile(
    r"(?:~|\.{0,2}|[A-Z]:)[/\\].*|[\w./-]+\.(?:cfg|csv|env|ini|json|key|p12|pem|pt|toml|txt|ya?ml)"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}={0,2}")
_TOKEN_CHARACTERS = re.compile(r"[\w+=:.~-]{16,}", re.ASCII)
_LONG_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_AUTHORIZATION = re.compile(r"(?i:basic|bearer|token) \S{8,}|[\w.@-]+[:=][^\s/]{4,}(?:; .*)?")
# No service issues a token that contains a space, or that is all punctuation.
_TEXT_FRAGMENT = re.compile(r"[\W_]+|\S*\s(?!\S{16}).*|\w+:", re.DOTALL)
_SHORT_WORD = re.compile(r"[^\W\d_]{1,8}")
_CAPITALIZED_WORD = re.compile(r"[A-Z][a-z]{2,}|[a-z]{3,}")
_UNPRONOUNCEABLE = re.compile(
    r"[^aeiouy]{5}|^[^aeiouy]*$|q[^uw]|[jx][^aeiouycpt]|[^aeiouybdn]j", re.IGNORECASE
)


def is_secret(sensitivity: Sensitivity, value: Any) -> bool:
    """Return whether ``value`` is a secret under a name of the given ``sensitivity``."""
    if not sensitivity:
        return False
    if isinstance(value, bytes | bytearray):
        return bool(value) and sensitivity >= Sensitivity.TOKEN
    if not isinstance(value, str):
        return type(value) is int and value >= 100 and sensitivity is Sensitivity.PASSWORD
    if is_placeholder(value):
        return False
    if sensitivity is Sensitivity.PASSWORD or is_generated(value):
        return True
    if sensitivity is Sensitivity.GENERATED or _PATH.fullmatch(value) or _SETTING.fullmatch(value):
        return False
    if sensitivity is Sensitivity.PASSWORD_LIKE:
        return _is_password_like(value) or bool(_AUTHORIZATION.fullmatch(value))
    return sensitivity is Sensitivity.SECRET or not _TEXT_FRAGMENT.fullmatch(value)


def is_certain_secret(sensitivity: Sensitivity, value: Any) -> bool:
    """Like ``is_secret``, but false for a word under ``token``: a model may depend on ``token="mean"``."""
    is_word = sensitivity is Sensitivity.TOKEN and isinstance(value, str) and _SHORT_WORD.fullmatch(value)
    return not is_word and is_secret(sensitivity, value)


def is_placeholder(text: str) -> bool:
    """Return whether ``text`` stands for a secret without being one, as a template or variable name does."""
    return bool(_PLACEHOLDER.fullmatch(text) or (_VARIABLE_NAME.fullmatch(text) and classify_name(text)))


def is_distinctive(secret: str) -> bool:
    """Return whether another occurrence of ``secret`` is that secret, which is not so for ``test``."""
    if len(secret) >= 16 or (len(secret) >= LONG_SECRET_LENGTH and is_random(secret)):
        return True
    return len(secret) >= (5 if re.search(r"[^\w ./-]", secret) else 7) and _has_mixed_character_classes(
        secret
    )


def is_generated(text: str) -> bool:
    """Return whether ``text`` looks like a key that a program generated, rather than a name or a path."""
    if _UUID.fullmatch(text) or (_BASE64.fullmatch(text) and is_random(text)):
        return True
    if not _TOKEN_CHARACTERS.fullmatch(text) or _PATH.fullmatch(text):
        return False
    if any(_has_mixed_character_classes(run) for run in _LONG_ALPHANUMERIC_RUN.findall(text)):
        return True
    return len(text) >= 20 and not text.islower() and not text.isupper() and is_random(text)


def is_random(text: str) -> bool:
    """Return whether less than 60% of the letters and digits of ``text`` form pronounceable words."""
    words = [word for word in _CAPITALIZED_WORD.findall(text) if not _UNPRONOUNCEABLE.search(word)]
    return sum(map(len, words)) < 0.6 * sum(map(str.isalnum, text))


def _is_password_like(text: str) -> bool:
    return len(text) >= 7 and not re.search(r"[\s/]", text) and _has_mixed_character_classes(text)


def _has_mixed_character_classes(text: str) -> bool:
    return any(map(str.isalpha, text)) and bool(re.search(r"\d|[^\w ./-]", text))
