"""Parse JSON into the events that libyaml's parser produces for YAML, with their positions."""

import json
import re
from collections.abc import Iterator

import yaml

from lightning_cfg.config.nodes import make_depth_error
from lightning_cfg.errors import ConfigError

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}\n]|[^][{}\s,:]+')


def is_json_file(name: str) -> bool:
    """Return whether the file ``name`` is read as JSON."""
    return name.lower().endswith(".json")


def iter_json_events(content: str | bytes, name: str) -> Iterator[yaml.Event]:
    """Yield the events of a JSON document. Positions do not count a byte order mark, as in libyaml.

    Raises:
        ConfigError: If Python's ``json`` module rejects ``content``.
    """
    text = _decode_valid_json(content, name)
    line = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
            continue
        start, end = (yaml.Mark(name, index, line, 0, None, 0) for index in match.span())
        match token[0]:
            case "{":
                yield yaml.MappingStartEvent(None, None, True, start, end)
            case "}":
                yield yaml.MappingEndEvent(start, end)
            case "[":
                yield yaml.SequenceStartEvent(None, None, True, start, end)
            case "]":
                yield yaml.SequenceEndEvent(start, end)
            case '"':
                yield yaml.ScalarEvent(None, None, (False, True), json.loads(token), start, end, '"')
            case _:
                yield yaml.ScalarEvent(None, None, (True, False), token, start, end)


def _decode_valid_json(content: str | bytes, name: str) -> str:
    try:
        text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
        text = text.removeprefix("\ufeff")
        json.loads(text, parse_int=str, parse_float=str)
    except UnicodeError as error:
        raise ConfigError(f"{name} is not JSON text: {error}. Save it as UTF-8.") from None
    except RecursionError:
        raise make_depth_error(name) from None
    except json.JSONDecodeError as error:
        is_comment = text.startswith(("//", "/*", "#"), error.pos)
        remedy = " JSON has no comments: remove it, or use a YAML file." if is_comment else ""
        raise ConfigError(
            f"{name}:{error.lineno}: invalid JSON at column {error.colno}: {error.msg}.{remedy}"
        ) from None
    return text
