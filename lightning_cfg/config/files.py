"""Read a config file and every file that it extends."""

import os
import posixpath
from collections.abc import Iterator
from typing import BinaryIO

from lightning_cfg.config.composer import compose_file
from lightning_cfg.config.nodes import Node, describe_type
from lightning_cfg.config.recorded import is_snapshot_file, mark_recorded_keys
from lightning_cfg.errors import ConfigError, format_suggestions
from lightning_cfg.utils.filesystem import PathLike, is_local, resolve_filesystem, strip_credentials

MAX_FILE_BYTES = 64 * 2**20
MAX_FILES = 1000


def is_config_file(path: PathLike) -> bool:
    """Return whether ``path`` has the extension of a YAML or JSON file."""
    return strip_credentials(os.fspath(path)).lower().endswith((".yaml", ".yml", ".json"))


def read_layers(*paths: PathLike) -> list[Node]:
    """Return the mappings to merge, parents first. A shared parent comes once, before its first child."""
    layers: list[Node] = []
    visited: set[str] = set()
    open_files: dict[str, tuple[str, Node]] = {}  # The files whose parents are being read.
    stack: list[Iterator[tuple[str, str]]] = [((os.fspath(path), "") for path in paths)]
    while stack:
        name, error_prefix = next(stack[-1], (None, ""))
        if name is None:
            stack.pop()
            if open_files:
                _, (_, layer) = open_files.popitem()
                layers.append(layer)
            continue
        identity = name if "://" in name else os.path.realpath(os.path.expanduser(name))
        if identity in open_files:
            cycle = [child for child, _ in open_files.values()][list(open_files).index(identity) :]
            chain = " -> ".join([*cycle, name])
            raise ConfigError(f"{error_prefix}files extend each other in a cycle: {chain}.")
        if identity in visited and open_files:
            continue
        visited.add(identity)
        if len(visited) > MAX_FILES:
            raise ConfigError(
                f"{error_prefix}more than {MAX_FILES:,} files are extended, which is the limit."
            )
        layer = _read_layer(name, error_prefix)
        open_files[identity] = name, layer
        stack.append(_iter_parents(layer.value.pop("extends", None), name))
    return layers


def _read_layer(name: str, error_prefix: str) -> Node:
    source = strip_credentials(name)
    content = read_config_bytes(name, error_prefix)
    layer = require_mapping(compose_file(content, source, check_typos=not is_snapshot_file(source)))
    if appended := layer.value.get("extends+"):
        raise ConfigError(f"{appended.origin}: extends always accumulates. Write it without the +.")
    return mark_recorded_keys(layer, content)


def read_config_bytes(name: str, error_prefix: str = "") -> bytes:
    """Return the content of a config file. ``error_prefix`` is the location that refers to the file."""
    try:
        filesystem, filesystem_path = resolve_filesystem(name)
        with filesystem.open(filesystem_path, "rb") as stream:
            return b"".join(_iter_chunks(stream, name))
    except FileNotFoundError:
        reason = f"does not exist.{_suggest_files(name)}"
    except (OSError, ValueError, ImportError) as error:
        reason = f"cannot be read: {error}"
    # Raised outside the handlers, so that no chained exception shows a URL's credentials.
    raise ConfigError(f"{error_prefix}the config file {name} {reason}")


def _iter_chunks(stream: BinaryIO, name: str) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(2**16):
        if (size := size + len(chunk)) > MAX_FILE_BYTES:
            raise ConfigError(
                f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a config file."
            )
        yield chunk


def _suggest_files(name: str) -> str:
    filesystem, filesystem_path = resolve_filesystem(name)
    directory, file_name = posixpath.split(filesystem_path)
    if not (is_local(filesystem) and os.path.isdir(directory)):
        return ""
    return format_suggestions(file_name, os.listdir(directory))


def require_mapping(document: Node) -> Node:
    """Return ``document`` if it is a mapping, or an empty mapping if it is null."""
    if document.value is None:
        return document.with_value({})
    if type(document.value) is not dict:
        raise ConfigError(
            f"{document.origin}: the top level must be a mapping (key: value), got {describe_type(document)}."
        )
    return document


def _iter_parents(extends: Node | None, child: str) -> Iterator[tuple[str, str]]:
    """Yield the path of each parent, and the prefix for errors about it."""
    if extends is None or extends.value is None:
        return
    for parent in extends.value if type(extends.value) is list else [extends]:
        if type(parent.value) is not str or not parent.value or "\0" in parent.value:
            raise ConfigError(
                f"{parent.origin}: extends takes a path or a list of paths, got {describe_type(parent)}."
            )
        yield resolve_relative_path(child, parent.value), f"{parent.origin}: "


def resolve_relative_path(referrer: str, path: str) -> str:
    """Return the location of ``path`` as written in the file ``referrer``."""
    if "://" in path:
        return path
    protocol, separator, referrer_path = referrer.rpartition("://")
    if separator:
        return f"{protocol}://{posixpath.normpath(posixpath.join(posixpath.dirname(referrer_path), path))}"
    referrer = os.path.expanduser(referrer)
    directory = os.path.dirname(os.path.realpath(referrer) if os.path.islink(referrer) else referrer)
    joined = os.path.join(directory, os.path.expanduser(path))
    normalized = os.path.normpath(joined)
    # Removing `..` changes the location if it follows a symbolic link.
    is_equivalent = ".." not in joined or os.path.realpath(normalized) == os.path.realpath(joined)
    return normalized if is_equivalent else joined
