"""Write the readable copies of a fit's record to ``snapshots/<n>/``. No checkpoint depends on them."""

import dataclasses
import hashlib
import io
import itertools
import posixpath
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cfg import make
from lightning_cfg.config.dialect import dump_yaml
from lightning_cfg.graph.formats.data_file import (
    SHARED_VALUE_KEY,
    SHARED_VALUES_DIRECTORY,
    get_data_path,
    to_stored_values,
)
from lightning_cfg.graph.formats.fiddle_objects import to_fiddle_json
from lightning_cfg.graph.formats.to_data import to_data
from lightning_cfg.graph.formats.yaml_text import format_yaml
from lightning_cfg.graph.nodes import find_nodes
from lightning_cfg.graph.serializer import SerializedGraph, serialize
from lightning_cfg.reflection.handler_results import Call
from lightning_cfg.snapshot.capture import FitRecord
from lightning_cfg.utils.filesystem import open_atomic, resolve_filesystem, strip_credentials


def write_snapshot(run_directory: str, record: FitRecord) -> str:
    """Write ``record`` to the next numbered directory under ``run_directory``, and return its path."""
    parent = posixpath.join(run_directory, "snapshots")
    origins = {path: _format_origin(**origin) for path, origin in record.origins.items()}
    files = {
        "resolved.yaml": _dump_plain_file(record.runnable_config),
        "resolved.fiddle.json": to_fiddle_json(serialize(record.config)).encode(),
        "environment.yaml": _dump_plain_file(record.environment),
        **({"origins.yaml": _dump_plain_file(origins)} if origins else {}),
        **_dump_graph_files("model", record.model, parent),
        **_dump_graph_files("recipe", record.recipe, parent),
    }
    filesystem, parent_path = resolve_filesystem(parent)
    number = _create_next_directory(filesystem, parent_path)
    for name, content in files.items():
        filesystem.pipe_file(f"{parent_path}/{number}/{name}", content)
    return f"{parent}/{number}"


def _create_next_directory(filesystem: Any, parent_path: str) -> int:
    filesystem.invalidate_cache(parent_path)
    paths = filesystem.ls(parent_path, detail=False) if filesystem.exists(parent_path) else ()
    numbers = [int(name) for name in map(posixpath.basename, paths) if name.isdecimal()]
    for number in itertools.count(1 + max(numbers, default=-1)):
        try:
            filesystem.makedirs(f"{parent_path}/{number}", exist_ok=False)
        except FileExistsError:
            if filesystem.exists(f"{parent_path}/{number}"):  # An object store raises it for the bucket.
                continue
        break
    return number


def _dump_plain_file(data: Mapping[Any, Any]) -> bytes:
    return dump_yaml(dict(data)).encode()


def _dump_graph_files(name: str, serialized: SerializedGraph, parent: str) -> dict[str, bytes]:
    """Return the YAML and Fiddle files of a graph, after writing its large values under ``parent``."""
    root = serialized.graph.root
    stored_blobs, fiddle_blobs = {}, {}
    for path, node in find_nodes(root, {"blob"}):
        stored_blobs[path] = fiddle_blobs[path] = value = serialized.data[path]
        if isinstance(value, torch.Tensor):
            url = _write_shared_value(value, parent)
            stored_blobs[path] = {SHARED_VALUE_KEY: posixpath.basename(url)}
            fiddle_blobs[path] = Call(make.read_blob, (strip_credentials(url), node.head))
    files = {
        f"{name}.yaml": format_yaml(to_data(root)).encode(),
        f"{name}.fiddle.json": to_fiddle_json(dataclasses.replace(serialized, data=fiddle_blobs)).encode(),
    }
    if stored_blobs:
        torch.save(to_stored_values(stored_blobs), stream := io.BytesIO())
        files[get_data_path(f"{name}.yaml")] = stream.getvalue()
    return files


def _write_shared_value(value: torch.Tensor, parent: str) -> str:
    """Write a byte tensor under its hash, unless an earlier fit has. Returns the path of the file."""
    content = value.numpy().data
    url = posixpath.join(parent, SHARED_VALUES_DIRECTORY, f"{hashlib.sha256(content).hexdigest()}.bin")
    filesystem, filesystem_path = resolve_filesystem(url)
    if not filesystem.exists(filesystem_path):
        filesystem.makedirs(posixpath.dirname(filesystem_path), exist_ok=True)
        with open_atomic(url) as stream:
            stream.write(content)
    return url if "://" in url else filesystem_path


def _format_origin(source: str, line: int | None, template: str | None) -> str:
    return source + (f":{line}" if line else "") + (f", from {template}" if template else "")
