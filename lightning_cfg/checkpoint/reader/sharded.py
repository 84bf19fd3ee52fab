"""Read the directory that ``ModelParallelStrategy`` and ``FSDPStrategy`` write.

In this format of ``torch.distributed.checkpoint``, ``.metadata`` lists the chunks of each tensor, each of
which is a ``torch.save`` archive inside one rank's file. ``meta.pt`` holds the rest of the checkpoint.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from lightning_cfg.checkpoint.reader.byte_source import (
    ByteRange,
    CorruptionError,
    OpenFile,
    UnsupportedContentError,
    translate_parser_errors,
)
from lightning_cfg.checkpoint.reader.stored_values import StoredTensor, parse_dimensions
from lightning_cfg.checkpoint.reader.tensor_rebuilders import parse_torch_constant
from lightning_cfg.checkpoint.reader.torch_zip import TorchArchive
from lightning_cfg.checkpoint.reader.unpickler import read_pickle, unpickle

INDEX_FILE = ".metadata"
METADATA_FILE = "meta.pt"

_OPTIMIZER_KEY_PATTERN = re.compile(r"optimizer_\d+")

type FileOpener = Callable[[str], OpenFile]


class Location(NamedTuple):
    """A byte range in one rank's file."""

    file_name: str
    offset: int
    size: int


#: By the name of an item and its offsets in the complete tensor, which are None for other values.
type Locations = dict[tuple[str, tuple[int, ...] | None], Location]


@dataclass(frozen=True)
class Chunk:
    """A rectangular block of a sharded tensor."""

    tensor_name: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    location: Location
    open_file: FileOpener

    @contextmanager
    def open_tensor(self) -> Iterator[StoredTensor]:
        """Open the block. Its file is closed afterwards, since there can be more ranks than descriptors."""
        file_name, offset, size = self.location
        try:
            with closing(self.open_file(file_name)) as source:
                tensor = TorchArchive(source.get_range().get_subrange(offset, size)).read_object()
                if type(tensor) is not StoredTensor or tensor.kind != "dense" or tensor.shape != self.shape:
                    raise CorruptionError(f"the chunk does not match {INDEX_FILE}")
                yield tensor
        except CorruptionError as error:
            raise CorruptionError(
                f"the tensor {self.tensor_name} is corrupt in {file_name}: {error}"
            ) from None


def read_sharded(file_sizes: dict[str, int], open_file: FileOpener, exit_stack: ExitStack) -> Any:
    """Return the checkpoint in the layout of a single file.

    Args:
        file_sizes: The size of each file in the directory, by name.
        open_file: Opens a file by name.
        exit_stack: Closes the files that stay open.
    """

    @cache
    def get_file_range(name: str) -> ByteRange:
        return exit_stack.enter_context(closing(open_file(name))).get_range()

    with translate_parser_errors():  # The index has no checksum.
        index = unpickle(read_pickle(get_file_range(INDEX_FILE))).state
        locations = _parse_locations(index["storage_data"], file_sizes)
        entries = index["state_dict_metadata"]
        values = {
            name: locations[name, None]
            if entry.name.endswith(".BytesStorageMetadata")
            else _parse_tensor(name, entry.state, locations, open_file)
            for name, entry in entries.items()
        }
    contents = (
        TorchArchive(get_file_range(METADATA_FILE)).read_object() if METADATA_FILE in file_sizes else {}
    )
    for name, value in values.items():
        if isinstance(value, Location):
            byte_range = get_file_range(value.file_name).get_subrange(value.offset, value.size)
            value = TorchArchive(byte_range).read_object()
        with translate_parser_errors():
            _insert_value(contents, (index["planner_data"] or {}).get(name, (name,)), value, len(entries))

    if "state_dict" not in contents and "model" in contents:  # The key that FSDPStrategy uses.
        contents["state_dict"] = contents.pop("model")
    optimizer_keys = [
        key for key in contents if isinstance(key, str) and _OPTIMIZER_KEY_PATTERN.fullmatch(key)
    ]
    if optimizer_keys:
        optimizer_keys.sort(key=lambda key: (len(key), key))
        contents["optimizer_states"] = [contents.pop(key) for key in optimizer_keys]
    return contents


def _parse_locations(storage_data: Any, file_sizes: dict[str, int]) -> Locations:
    locations: Locations = {}
    used_bytes: Counter[str] = Counter()
    for item, storage_info in storage_data.items():
        file_name = storage_info.state["relative_path"]
        offset, size = parse_dimensions((storage_info.state["offset"], storage_info.state["length"]))
        if storage_info.state.get("transform_descriptors"):
            raise UnsupportedContentError("its shards are compressed. Save them without a stream extension.")
        used_bytes[file_name] += size
        # Only files of the directory have a size, so the index cannot refer to a path outside it.
        if max(offset + size, used_bytes[file_name]) > file_sizes.get(file_name, -1):
            raise CorruptionError(f"its shard {file_name!r} is missing or truncated")
        offsets = item.state.get("offset")
        key = (item.state["fqn"], None if offsets is None else parse_dimensions(offsets))
        locations[key] = Location(file_name, offset, size)
    return locations


def _parse_tensor(name: str, entry: Any, locations: Locations, open_file: FileOpener) -> StoredTensor:
    shape = parse_dimensions(entry["size"])
    chunks = {}
    for chunk in entry["chunks"]:
        offsets, sizes = parse_dimensions(chunk.state["offsets"]), parse_dimensions(chunk.state["sizes"])
        if 0 in sizes:
            continue
        if any(start + size > limit for start, size, limit in zip(offsets, sizes, shape, strict=True)):
            raise ValueError(f"a chunk of {name!r} lies outside its shape {list(shape)}")
        chunks[offsets] = Chunk(name, offsets, sizes, locations[name, offsets], open_file)
    dtype = parse_torch_constant(entry["properties"].state[0])
    tensor = StoredTensor(dtype, shape, kind="sharded", parts=tuple(chunks.values()))
    element_count = sum(math.prod(chunk.shape) for chunk in chunks.values())
    if element_count != tensor.numel or tensor.nbytes > sum(c.location.size for c in chunks.values()):
        raise ValueError(f"the chunks of {name!r} do not cover its shape {list(shape)}")
    return tensor


def _insert_value(container: Any, path: tuple[str | int, ...], value: Any, max_index: int) -> None:
    """Insert into nested dicts and lists, creating them as needed. Only a list has integer keys."""
    for key, next_key in zip(path, (*path[1:], None), strict=True):
        if isinstance(key, int):
            if key > max_index:
                raise ValueError(f"a list index is {key}, expected at most {max_index}")
            container.extend([None] * (key + 1 - len(container)))
        if next_key is None:
            container[key] = value
        elif (container[key] if isinstance(key, int) else container.get(key)) is None:
            container[key] = [] if isinstance(next_key, int) else {}
        container = container[key]
