"""Read the zip archive that ``torch.save`` writes: a pickle, and one uncompressed member per storage."""

import io
import struct
import zipfile
from typing import Any

from lightning_cfg.checkpoint.reader.byte_source import (
    ByteRange,
    CorruptionError,
    UnsupportedContentError,
    translate_parser_errors,
)
from lightning_cfg.checkpoint.reader.store_entries import EntryLocator, parse_manifest
from lightning_cfg.checkpoint.reader.stored_values import StoredStorage, get_item_size
from lightning_cfg.checkpoint.reader.unpickler import read_pickle, unpickle
from lightning_cfg.checkpoint.schema import (
    INCREMENTAL_PICKLE_MEMBER,
    MANIFEST_MEMBER,
    TENSOR_STORE_DIRECTORY,
    StoreReference,
)

ZIP_SIGNATURE = b"PK\x03\x04"
PICKLE_MEMBER = "data.pkl"
STORAGE_MEMBER_PREFIX = "data/"
#: The signature, compression method, name length and extra field length of a member's local header.
LOCAL_HEADER = struct.Struct("<4s4xH16xHH")

_STORAGE_DTYPES = {
    "torch.storage.UntypedStorage": "uint8",
    "torch.BFloat16Storage": "bfloat16",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.ComplexFloatStorage": "complex64",
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.QInt32Storage": "qint32",
    "torch.QInt8Storage": "qint8",
    "torch.QUInt2x4Storage": "quint2x4",
    "torch.QUInt4x2Storage": "quint4x2",
    "torch.QUInt8Storage": "quint8",
    "torch.ShortStorage": "int16",
}


class TorchArchive:
    """The members of a ``torch.save`` archive, by name without the archive's root directory.

    Args:
        byte_range: The bytes of the archive.
        entry_locator: Finds the members that an incremental checkpoint keeps in a tensor store.

    Attributes:
        has_checksums: False if the file was saved under ``torch.serialization.set_crc32_options(False)``.
        is_incremental: Whether the file is an incremental checkpoint.
        references: The tensor store entries that replace members, by member name.
        member_sizes: The size of each member, those in ``references`` included.
    """

    def __init__(self, byte_range: ByteRange, entry_locator: EntryLocator | None = None) -> None:
        self._range = byte_range
        self._entry_locator = entry_locator
        self._all_members = _list_members(byte_range)
        self._members = {member.filename.partition("/")[2]: member for member in self._all_members}
        self._check_format()
        self.has_checksums = any(member.CRC for member in self._all_members)
        self.is_incremental = MANIFEST_MEMBER in self._members or INCREMENTAL_PICKLE_MEMBER in self._members
        self.references: dict[str, StoreReference] = {}
        if self.is_incremental:
            with translate_parser_errors():
                self.references = parse_manifest(self.locate_member(MANIFEST_MEMBER).read())
                self._members[PICKLE_MEMBER] = self._members.pop(INCREMENTAL_PICKLE_MEMBER)
                del self._members[MANIFEST_MEMBER]
        self.member_sizes = {name: member.file_size for name, member in self._members.items()}
        self.member_sizes.update((name, reference["size"]) for name, reference in self.references.items())

    def read_object(self) -> Any:
        """Return the saved object, without reading its tensors."""
        if "byteorder" in self._members and read_pickle(self.locate_member("byteorder")) == b"big":
            raise UnsupportedContentError(
                "it was saved on a big-endian machine. Convert it with torch.save(torch.load(old), new)."
            )
        data = read_pickle(self.locate_member(PICKLE_MEMBER))
        if self.has_checksums:
            return unpickle(data, self._load_storage)
        with translate_parser_errors():
            return unpickle(data, self._load_storage)

    def locate_member(self, name: str) -> ByteRange:
        """Return the bytes of a member, with their checksum."""
        if name in self.references and self._entry_locator is not None:
            return self._entry_locator.locate_entry(self.references[name])
        member = self._members[name]
        start = self._read_data_offset(member)
        return self._range.get_subrange(start, member.file_size, member.CRC if self.has_checksums else None)

    def describe_member(self, name: str) -> str:
        """Return the location of a member, for an error message."""
        if name in self.references:
            return f"{TENSOR_STORE_DIRECTORY}/{self.references[name]['sha256']}"
        return f"zip member {name}"

    def check_headers(self) -> None:
        """Raise ``CorruptionError`` if a member's local header contradicts the central directory."""
        for member in self._all_members:
            self._read_data_offset(member, check_name=True)

    def _check_format(self) -> None:
        if "constants.pkl" in self._members:
            problem = (
                "it is a TorchScript program. Save its state_dict() with torch.save, in the environment "
                "that created it."
            )
        elif PICKLE_MEMBER not in self._members:
            problem = "it is a zip archive that torch.save did not write. Extract the checkpoint from it."
        elif any(member.compress_type != zipfile.ZIP_STORED for member in self._all_members):
            problem = (
                "it is a compressed zip archive, which torch.save does not write. Extract the checkpoint "
                "from it, or convert it with torch.save(torch.load(old), new)."
            )
        elif sum(member.file_size for member in self._all_members) > self._range.size:
            raise CorruptionError(f"the sizes of its zip members exceed its {self._range.size:,} bytes")
        else:
            return
        self.check_headers()  # A flipped bit in the central directory can cause each of these problems.
        raise UnsupportedContentError(problem)

    def _read_data_offset(self, member: zipfile.ZipInfo, *, check_name: bool = False) -> int:
        header = self._range.get_subrange(member.header_offset, LOCAL_HEADER.size).read()
        signature, compress_type, name_length, extra_length = LOCAL_HEADER.unpack(header)
        name_offset = member.header_offset + LOCAL_HEADER.size
        is_valid = signature == ZIP_SIGNATURE and compress_type == member.compress_type
        if is_valid and check_name:
            name = self._range.get_subrange(name_offset, name_length).read()
            is_valid = member.orig_filename in (name.decode(errors="replace"), name.decode("cp437"))
        if not is_valid:
            raise CorruptionError(f"the header of the zip member {member.filename!r} is damaged")
        data_offset: int = name_offset + name_length + extra_length
        return data_offset

    def _load_storage(self, persistent_id: Any) -> StoredStorage:
        kind, storage_type, key, device, element_count = persistent_id
        if kind != "storage" or type(device) is not str:  # The pickle scan assumes that it holds no tuple.
            raise ValueError("a persistent id does not refer to a storage")
        dtype, name = _STORAGE_DTYPES[storage_type.name], STORAGE_MEMBER_PREFIX + key
        size = self.member_sizes.get(name)
        if size is None or type(element_count) is not int or size != element_count * get_item_size(dtype):
            raise CorruptionError(f"its zip member {name} is missing or has the wrong size")
        return StoredStorage(name, dtype, size, self)


def _list_members(byte_range: ByteRange) -> list[zipfile.ZipInfo]:
    with translate_parser_errors():
        try:
            return zipfile.ZipFile(_RangeFile(byte_range)).infolist()
        except zipfile.BadZipFile:
            raise CorruptionError(
                "it is truncated or its zip directory is damaged, as after an interrupted save or copy"
            ) from None


class _RangeFile(io.RawIOBase):
    """A byte range as a file, for ``zipfile``: a sharded checkpoint has many archives in one file."""

    def __init__(self, byte_range: ByteRange) -> None:
        self._range = byte_range
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._range.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to the negative position {position}")
        self._position = min(position, self._range.size)
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        remaining = self._range.size - self._position
        data = self._range.get_subrange(
            self._position, remaining if size < 0 else min(size, remaining)
        ).read()
        self._position += len(data)
        return data
