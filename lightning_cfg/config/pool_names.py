"""Name the data that a run trains on: one language, or a pool of languages."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lightning_cfg.errors import ConfigError
from lightning_cfg.utils.key_paths import parse_path

MAX_KEY_BYTES = 200  # A file name can have 255, which leaves 55 for the rest of a template.

_UNSAFE_CHARACTERS = re.compile(r"[^\w.+@-]+|\.{2,}|\.$")


class PoolNames(NamedTuple):
    """The dotted paths of a config's pool, and of the one language (or dataset, or domain) of a run."""

    pool: str = "pretrain_languages"
    member: str = "language"

    @property
    def pool_path(self) -> tuple[str, ...]:
        return split_dotted_name(self.pool)

    @property
    def member_path(self) -> tuple[str, ...]:
        return split_dotted_name(self.member)

    @property
    def leaf_keys(self) -> tuple[str, ...]:
        """The keys whose values are names, so that ``no`` is not a boolean there."""
        return (*self, self.pool_path[-1], self.member_path[-1])


def split_dotted_name(name: str) -> tuple[str, ...]:
    """Return the segments of the path ``name``. A name that is not a valid path is one key."""
    try:
        return parse_path(name) or (name,)
    except ConfigError:
        return (name,)


def read_pool_names(section: object, pool: str | None = None, member: str | None = None) -> PoolNames:
    """Return ``pool`` and ``member``, with the ``pool_names`` section and then the defaults as fallbacks."""
    section = {} if section is None else section
    if not isinstance(section, Mapping) or not all(
        key in PoolNames._fields and isinstance(name, str) for key, name in section.items()
    ):
        raise ConfigError(
            f"pool_names must be a mapping such as {{pool: datasets, member: dataset}}, got {section!r}."
        )
    names = PoolNames(**section)
    return PoolNames(pool or names.pool, member or names.member)


def parse_pool_members(pool: object, location: str) -> list[str]:
    """Return the sorted, distinct members of ``pool``, which may also be one name or None."""
    if pool is None or pool == "":
        return []
    if isinstance(pool, str) and "," in pool:
        raise ConfigError(f"{location}: {pool!r} is one string. Write a pool as a list: [{pool}].")
    members = pool if isinstance(pool, Iterable) and not isinstance(pool, str) else [pool]
    return sorted({parse_name(member, location) for member in members})


def parse_name(value: object, location: str) -> str:
    """Return ``value`` as a string, or raise ``ConfigError`` if it is neither a string nor a number."""
    if isinstance(value, str | int | float) and not isinstance(value, bool) and value != "":
        return str(value)
    remedy = ' Other YAML readers turn no into false: write "no" in quotes.' if value is False else ""
    raise ConfigError(f"{location}: {value!r} is not a name.{remedy}")


def make_pool_key(members: list[str]) -> str | None:
    """Return the pool's directory name. A truncated or sanitized name ends in a digest of ``members``."""
    if not members:
        return None
    key = "multi_" + "-".join(members)
    safe_key = _UNSAFE_CHARACTERS.sub("_", key)
    if safe_key == key and len(key.encode()) <= MAX_KEY_BYTES:
        return key
    digest = hashlib.sha256("\0".join(members).encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{safe_key.encode()[:100].decode(errors='ignore')}_{digest}"
