"""Format and parse paths into a config or a model: ``trainer.callbacks.0``, ``loss["a.b"]``."""

import json
import re
from collections.abc import Hashable, Iterable

from lightning_cfg.errors import ConfigError

KeyPath = tuple[Hashable, ...]

_BARE = r'[^.\[\]"=\s]+'
_BARE_KEY = re.compile(_BARE)
_SEGMENT = re.compile(
    rf'(?:^|(?<=.)\.)({_BARE})|\[(-?\d+)\]|\[("(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*")\]'
)


def format_path(keys: Iterable[Hashable]) -> str:
    """Join keys with dots, as ``state_dict`` does. A key that would be misread is quoted in brackets."""
    texts = list(map(str, keys))
    if all(texts) and _BARE_KEY.fullmatch("".join(texts)):
        return ".".join(texts)
    segments = [
        f".{text}" if _BARE_KEY.fullmatch(text) else f"[{json.dumps(text, ensure_ascii=False)}]"
        for text in texts
    ]
    return "".join(segments).removeprefix(".")


def parse_path(text: str) -> tuple[str, ...]:
    """Split a path into string keys. Only the container determines whether ``0`` is an index."""
    keys = []
    position = 0
    while position < len(text):
        segment = _SEGMENT.match(text, position)
        if segment is None:
            raise ConfigError(
                f"{text!r} is not a valid path: unexpected text at character {position + 1}. "
                'Write a.b.0, or a["b.c"] for a key that contains a dot or a space.'
            )
        bare, index, quoted = segment.groups()
        keys.append(bare or index or json.loads(quoted, strict=False))
        position = segment.end()
    return tuple(keys)
