"""Convert between plain data and YAML text with libyaml, without modifying PyYAML's shared classes."""

import re
from typing import Any

import yaml

from lightning_cfg.config.composer import compose_document
from lightning_cfg.config.nodes import MAX_NODES, to_plain
from lightning_cfg.config.scalars import parse_scalar
from lightning_cfg.config.typos import find_false_space
from lightning_cfg.errors import ConfigError

# Strings that some YAML 1.1 or 1.2 readers parse as a number or a boolean, unlike this package and PyYAML.
_AMBIGUOUS_STRING = re.compile(r"[yYnN]|[-+]?\.?[0-9][0-9_.]*(?:[eE][-+]?[0-9_]+)?")


def parse_yaml(text: str | bytes, name: str, *, max_nodes: int = MAX_NODES) -> Any:
    """Return the only document in ``text``, without applying ``extends`` or placeholders.

    An aliased collection becomes one shared object.

    Args:
        text: The YAML text.
        name: The source that errors show.
        max_nodes: The limit on keys and values, with aliases expanded.
    """
    return to_plain(compose_document(text, name, max_nodes), share=True)


class Dumper(yaml.CSafeDumper):
    """Quotes every string that a YAML reader could misread. PyYAML's floats (``1.0e-05``) are portable."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        data.encode()  # libyaml's emitter reports a lone surrogate less clearly.
        needs_quotes = (
            parse_scalar(data) is not data or _AMBIGUOUS_STRING.fullmatch(data) or find_false_space(data)
        )
        style = "'" if needs_quotes else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


# Separate tables, so that representers which other libraries add to the safe dumper do not apply.
Dumper.yaml_multi_representers = {}
Dumper.add_representer(str, Dumper.represent_str)


def dump_yaml(data: object, *, dumper: type[Dumper] = Dumper) -> str:
    """Return ``data`` as YAML, with keys in their order and no folded lines."""
    try:
        return yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True, width=2**31 - 1)
    except yaml.representer.RepresenterError as error:
        raise ConfigError(f"Only plain data can be written as YAML, got {type(error.args[-1])}.") from None
    except UnicodeEncodeError as error:
        raise ConfigError(f"YAML cannot represent this string: {error}.") from None
