"""A context manager in which ``yaml.safe_dump`` can write any object."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import yaml

from lightning_cfg.graph.formats.to_data import to_data
from lightning_cfg.graph.serializer import serialize


@contextmanager
def safe_yaml_representers() -> Iterator[None]:
    """Make PyYAML's safe dumpers write unsupported objects in the form of ``to_yaml``.

    The change applies to the whole process until the block ends. Each object is serialized separately, so
    references shared between two objects are not preserved.

    Returns:
        A context manager.

    Example:
        >>> with safe_yaml_representers():
        ...     text = yaml.safe_dump({"dtype": torch.bfloat16})
    """
    with ExitStack() as exit_stack:
        for dumper in (yaml.SafeDumper, yaml.CSafeDumper):
            if "yaml_multi_representers" in vars(dumper):
                exit_stack.callback(
                    setattr, dumper, "yaml_multi_representers", dumper.yaml_multi_representers
                )
            else:
                exit_stack.callback(delattr, dumper, "yaml_multi_representers")
            dumper.yaml_multi_representers = {object: _represent_object, **dumper.yaml_multi_representers}
        yield


def _represent_object(dumper: Any, target: Any) -> yaml.Node:
    # The order of a module's children is significant.
    sort_keys, dumper.sort_keys = dumper.sort_keys, False
    try:
        node: yaml.Node = dumper.represent_data(to_data(serialize(target).graph.root))
    finally:
        dumper.sort_keys = sort_keys
    return node
