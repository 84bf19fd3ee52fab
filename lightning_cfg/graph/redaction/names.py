"""Classification of keys, attributes, flags and variables by the words in their names. Imports no torch."""

import enum
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any


class Sensitivity(enum.IntEnum):
    """Which values are secrets under a name. Each level includes the values of the levels before it."""

    NONE = 0
    #: Values that look generated. ``vendor_key`` and ``sort_key`` differ only in their values.
    GENERATED = 1
    #: Also values that look like a password, as under ``auth`` or inside ``credentials``.
    PASSWORD_LIKE = 2
    #: Any string but a text fragment, which ``token`` may also name.
    TOKEN = 3
    #: Any string but a path or a setting such as ``auto``.
    SECRET = 4
    #: Any string or number.
    PASSWORD = 5


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Before `key` or `token`, one of these names a credential.
_ISSUERS = _split_words(
    "access admin anthropic api app auth authentication aws azure bearer bot client cohere comet consumer "
    "databricks deploy discord gemini gh github gitlab groq hf hub huggingface jwt kaggle minio mlflow "
    "neptune oauth openai private refresh sas secret security service session slack stripe telegram tracking "
    "twilio vault wandb"
)
_KEY_QUALIFIERS = _ISSUERS | _split_words(
    "account decryption encryption hmac license signing ssh subscription"
)
# Before `pass`, `pwd`, `pw` or `pin`, one of these names a password.
_ACCOUNTS = _split_words(
    "account admin auth database db elastic email ftp key keystore ldap login mail mongo mongodb mysql pg "
    "postgres proxy rabbitmq redis root sftp smtp sql ssh user"
)
# Before `key`, `token` or `pass`, one of these names something else, whatever its value looks like.
_ORDINARY_QUALIFIERS = _split_words(
    "audio backward band blank bos cache class cls column dataset dict end eos experiment feature forward "
    "hash high idempotency image input label low mask metric monitor object output pad partition pool pub "
    "public run sep sort special start state stop target text unk video"
)
# After a sensitive word, these leave the meaning unchanged, as in `password_prod`.
_NEUTRAL_SUFFIXES = _split_words(
    "b backup base data dev development hex json key live new old pem primary prod production secondary "
    "staging str string test token v value"
)
# As the last word, these name a fact about a secret, as in `password_file`, or the account that it is for.
_METADATA_WORDS = _split_words(
    "account algorithm arn backend bucket class col column count database db dim dir directory domain email "
    "enabled endpoint env field file filename format host hostname id kind label len length login method "
    "mode model name namespace path pattern policy port prefix profile project prompt provider ref region "
    "role scheme scope scopes server size source strategy target template tenant type uri url user username "
    "var variable version"
)
_WORD_SENSITIVITY = {
    **dict.fromkeys(["passcode", "passphrase", "passwd", "password"], Sensitivity.PASSWORD),
    **dict.fromkeys(["authorization", "cred", "credential", "mnemonic", "secret"], Sensitivity.SECRET),
    **dict.fromkeys(["auth", "cookie", "webhook"], Sensitivity.PASSWORD_LIKE),
    **dict.fromkeys(["bearer", "jwt", "pat", "sas"], Sensitivity.GENERATED),
}
_PASSWORD_ABBREVIATIONS = ("pass", "pin", "pw", "pwd")
_PHRASES = {
    ("connection", "string"): "secret",
    ("conn", "str"): "secret",
    ("key", "id"): "key",
    ("pass", "phrase"): "password",
    ("secret", "id"): "key",
    ("seed", "phrase"): "secret",
    ("webhook", "url"): "secret",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# `PGPASSWORD`, `apikey` and `dbpass` have no separator.
_COMPOUND_WORD = re.compile(
    rf"""(\w+?)(passw(?:or)?d|passphrase|secret)
    | ({"|".join(sorted(_KEY_QUALIFIERS | _ACCOUNTS))})(key|token|pass|pwd?)s?""",
    re.VERBOSE,
)
_MAX_NAME_LENGTH = 100
# OmegaConf's nodes store their content under these attributes.
_WRAPPER_ATTRIBUTES = ("_content", "_val")
_ALPHABETIC_TEXT = re.compile(r"(?:[^\W\d]|[ '-])+")
_MIN_VOCABULARY_SIZE = 8


@lru_cache(maxsize=8192)
def classify_name(name: str) -> Sensitivity:
    """Return the sensitivity of a name, from its last sensitive word and the words around that."""
    words = _parse_words(name)
    last_component = _parse_words(re.split(r"[./]", name)[-1])
    for index in reversed(range(len(words))):
        is_first_word = index == len(words) - len(last_component)
        sensitivity = _classify_word(words[index], words[index - 1] if index else "", is_first_word)
        if sensitivity is None:
            continue
        if _NEUTRAL_SUFFIXES.issuperset(words[index + 1 :]):
            return sensitivity
        if words[-1] in _METADATA_WORDS:
            return Sensitivity.NONE
        is_definite = _WORD_SENSITIVITY.get(words[index], Sensitivity.NONE) >= Sensitivity.SECRET
        return Sensitivity.PASSWORD_LIKE if is_definite else min(sensitivity, Sensitivity.GENERATED)
    return Sensitivity.NONE


@lru_cache(maxsize=4096)
def has_sensitive_key(keys: tuple[Any, ...]) -> bool:
    """Return whether one of ``keys`` can make its value sensitive."""
    return any(map(_is_sensitive_key, keys))


def classify_members(
    parent: Sensitivity, keys: Sequence[Any], values: Sequence[Any], *, may_be_vocabulary: bool = True
) -> list[Sensitivity]:
    """Return the sensitivity of each value of a mapping or object whose own sensitivity is ``parent``."""
    if not parent and (
        (may_be_vocabulary and is_vocabulary(values)) or not any(map(_is_sensitive_key, keys))
    ):
        return [Sensitivity.NONE] * len(values)
    members = dict(zip(keys, values, strict=True))
    return [_classify_member(parent, key, members) for key in keys]


def classify_items(parent: Sensitivity, items: Sequence[Any]) -> list[Sensitivity]:
    """Return the sensitivity of each item of a sequence, where a flag or a pair's first item is a name."""
    sensitivities = [parent] * len(items)
    for index, name in enumerate(items[:-1]):
        if type(name) is not str or "=" in name:
            continue
        following = items[index + 1]
        if name.startswith("-") and not (type(following) is str and following.startswith("--")):
            sensitivities[index + 1] = max(parent, classify_name(name))
        elif len(items) == 2:
            sensitivities[1] = max(parent, min(classify_name(name), Sensitivity.PASSWORD_LIKE))
    return sensitivities


def is_vocabulary(values: Collection[Any]) -> bool:
    """Return whether a mapping with these values is a table of words, whose keys are not names."""
    if len(values) > 1 and all(type(value) is int for value in values):
        return True
    word_count = sum(type(value) is str and bool(_ALPHABETIC_TEXT.fullmatch(value)) for value in values)
    return word_count >= max(_MIN_VOCABULARY_SIZE, 0.9 * len(values))


def _is_sensitive_key(key: Any) -> bool:
    return type(key) is str and (key == "value" or bool(classify_name(key)))


def _classify_member(parent: Sensitivity, key: Any, members: dict[Any, Any]) -> Sensitivity:
    if type(key) is not str or key in _WRAPPER_ATTRIBUTES:
        return parent
    value = members[key]
    if key == "value" and type(members.get("name")) is str:  # As in a container's list of variables.
        key = members["name"]
    # A label map tags "password" as "B-PASSWORD".
    if type(value) is str and value[1:].lower() == f"-{key.lower()}":
        return Sensitivity.NONE
    is_scalar = isinstance(value, str | int) or "_val" in getattr(value, "__dict__", ())
    if not parent or (is_scalar and not _METADATA_WORDS.isdisjoint(_parse_words(key)[-1:])):
        return classify_name(key)
    inherited = parent if parent is Sensitivity.PASSWORD else min(parent, Sensitivity.PASSWORD_LIKE)
    return max(classify_name(key), Sensitivity.GENERATED if parent is Sensitivity.TOKEN else inherited)


def _classify_word(word: str, qualifier: str, is_first_word: bool) -> Sensitivity | None:
    singular = word if word in ("pass", "sas") else word.removesuffix("s")
    if singular in _WORD_SENSITIVITY:
        return _WORD_SENSITIVITY[singular]
    if singular not in ("key", "token", *_PASSWORD_ABBREVIATIONS):
        return None
    if qualifier in _ORDINARY_QUALIFIERS and not is_first_word:
        return Sensitivity.NONE
    if singular == "key":
        return Sensitivity.SECRET if qualifier in _KEY_QUALIFIERS else Sensitivity.GENERATED
    if singular == "token":
        is_issued = qualifier in _ISSUERS or (is_first_word and word == "token")
        return Sensitivity.TOKEN if is_issued else Sensitivity.GENERATED
    if qualifier in _ACCOUNTS:
        return Sensitivity.PASSWORD
    if singular == "pin":
        return None
    return Sensitivity.SECRET if is_first_word else Sensitivity.PASSWORD_LIKE


def _parse_words(name: str) -> list[str]:
    """Split a name into lowercase words at separators, digits and changes of case."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name[-_MAX_NAME_LENGTH:])):
        if words and (replacement := _PHRASES.get((words[-1], word))):
            words[-1] = replacement
        elif compound := _COMPOUND_WORD.fullmatch(word):
            words += filter(None, compound.groups())
        else:
            words.append(word)
    return words
