"""Byte ranges of a file on any filesystem, and the classification of read errors."""

import mmap
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Protocol

from zlib_ng.zlib_ng import crc32

from lightning_cfg.errors import CheckpointError, CorruptCheckpointError, LightningCfgError
from lightning_cfg.utils.filesystem import is_local, strip_credentials

HTTP_PREFIXES = ("http://", "https://")
READ_CHUNK_BYTES = 1 << 23
_READ_AHEAD_BYTES = 1 << 18
# A backend's message can show a URL without its scheme, which `strip_credentials` does not recognize.
_USER_INFO_PATTERN = re.compile(r"(?<![^/\s])[^/\s:]*:[^/\s]*@")


class UnsupportedFormatError(CheckpointError):
    """A file is not known to be corrupt, but the reader does not support its format or its content."""


class UnknownFormatError(UnsupportedFormatError):
    """A file has no known signature. A custom ``CheckpointIO`` may have written it."""


class CheckpointIOError(CheckpointError):
    """The filesystem failed, so nothing is known about the file. A missing file is not this error."""


class ReadError(Exception):
    """A cause and its remedy. ``translate_read_errors`` adds the file name and raises ``public_class``."""

    public_class: ClassVar[type[CheckpointError]] = CheckpointError


class UnsupportedContentError(ReadError):
    """The cause of an ``UnsupportedFormatError``."""

    public_class = UnsupportedFormatError


class UnknownSignatureError(ReadError):
    """The cause of an ``UnknownFormatError``."""

    public_class = UnknownFormatError


class CorruptionError(ReadError):
    """The cause of a ``CorruptCheckpointError``. The remedy is appended to the message."""

    public_class = CorruptCheckpointError


class FilesystemError(ReadError):
    """An I/O failure. It is not an ``OSError``, because ``zipfile`` reports those as ``BadZipFile``."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause
        super().__init__(
            "there is no such file. Check the path."
            if isinstance(cause, FileNotFoundError)
            else f"{_format_error(cause)}. Check that the file is reachable and readable, and try again."
        )


@contextmanager
def translate_filesystem_errors() -> Iterator[None]:
    """Raise ``FilesystemError`` for any failure, since fsspec backends have their own exceptions."""
    try:
        yield
    except (MemoryError, ReadError):
        raise
    except Exception as error:
        raise FilesystemError(error) from error


@contextmanager
def translate_parser_errors() -> Iterator[None]:
    """Raise ``CorruptionError`` for a failure to parse bytes that have no checksum."""
    try:
        yield
    except (MemoryError, ReadError):
        raise
    except Exception as error:
        raise CorruptionError(f"it is damaged ({_format_error(error)})") from error


@contextmanager
def translate_read_errors(file_name: str) -> Iterator[None]:
    """Raise a ``CheckpointError`` that names the file for any failure: bad input can fail any parser line.

    The ``__cause__`` of an I/O failure is always an ``OSError``.
    """
    try:
        yield
    except (LightningCfgError, MemoryError):
        raise
    except Exception as error:
        raise _make_public_error(error, file_name) from _get_cause(error, file_name)


def _make_public_error(error: Exception, file_name: str) -> CheckpointError:
    prefix = f"Cannot read {file_name}: "
    if isinstance(error, OSError):
        error = FilesystemError(error)
    if isinstance(error, FilesystemError) and not isinstance(error.cause, FileNotFoundError):
        return CheckpointIOError(f"{prefix}{error}")
    if isinstance(error, CorruptionError):
        return error.public_class(f"{prefix}{error}. Copy it again, or use an earlier checkpoint.")
    if isinstance(error, ReadError):
        return error.public_class(f"{prefix}{error}")
    if isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", str(error)):
        return CheckpointError(
            f"{prefix}{_format_error(error)}. Free memory, or choose another map_location."
        )
    return UnsupportedFormatError(
        f"{prefix}its content is malformed or unsupported ({_format_error(error)}). Use another checkpoint."
    )


def _get_cause(error: Exception, file_name: str) -> Exception | None:
    """Return the exception to chain. The original one could show a URL's credentials in the traceback."""
    is_url = "://" in file_name
    if not isinstance(error, FilesystemError | OSError):
        return None if is_url else error
    cause = error.cause if isinstance(error, FilesystemError) else error
    if isinstance(cause, OSError) and not is_url:
        return cause
    error_class = FileNotFoundError if isinstance(cause, FileNotFoundError) else OSError
    return error_class(_format_error(cause))


def _format_error(error: Exception) -> str:
    message = _USER_INFO_PATTERN.sub("", strip_credentials(str(error)[:2000]))
    return f"{type(error).__name__}: {message[:200]}"


class ByteSource(Protocol):
    """A file that several threads can read."""

    #: Whether concurrent reads are faster than sequential ones.
    is_parallel: bool

    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill ``target`` with the bytes at ``offset``."""

    def map_file(self) -> mmap.mmap:
        """Return a copy-on-write mapping of the file, which must be local."""


class OpenFile:
    """A ``ByteSource`` that holds its file open, so that a concurrent replacement is never mixed in."""

    def __init__(self, filesystem: Any, path: str) -> None:
        with translate_filesystem_errors():
            self._stream = _open_stream(filesystem, path)
            self._size = self._stream.seek(0, os.SEEK_END)
        self.is_parallel = is_local(filesystem) and hasattr(os, "preadv")
        self._position_lock = threading.Lock()

    def get_range(self) -> "ByteRange":
        """Return the range of the entire file."""
        return ByteRange(self, 0, self._size)

    def read_into(self, target: memoryview, offset: int) -> None:
        """Fill ``target`` with the bytes at ``offset``."""
        if self._stream.closed:
            raise ReadError("it is closed. Read tensors inside the `with open_checkpoint(...)` block.")
        while target:
            try:
                byte_count = self._read_once(target, offset)
            except MemoryError:
                raise
            except Exception as error:  # A context manager would cost more than the read of a small tensor.
                raise FilesystemError(error) from error
            if not byte_count:
                raise FilesystemError(EOFError("the file became shorter while it was being read"))
            target, offset = target[byte_count:], offset + byte_count

    def map_file(self) -> mmap.mmap:
        """Return a copy-on-write mapping of the file."""
        return mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_COPY)

    def close(self) -> None:
        """Close the file. Mappings stay valid."""
        self._stream.close()

    def _read_once(self, target: memoryview, offset: int) -> int:
        if self.is_parallel:
            return os.preadv(self._stream.fileno(), [target], offset)
        with self._position_lock:
            self._stream.seek(offset)
            byte_count: int = self._stream.readinto(target[:READ_CHUNK_BYTES])
            return byte_count


def _open_stream(filesystem: Any, path: str) -> Any:
    if is_local(filesystem):
        return open(path, "rb", buffering=0)
    stream = filesystem.open(path, "rb", block_size=_READ_AHEAD_BYTES, cache_type="readahead")
    if not path.startswith(HTTP_PREFIXES) or _supports_range_requests(stream):
        return stream
    stream.close()
    return _download_file(filesystem, path)


def _supports_range_requests(http_stream: Any) -> bool:
    try:
        http_stream.seek(-1, os.SEEK_END)
        http_stream.read(1)
    except ValueError:  # fsspec raises it if the server ignores `Range` or reports no size.
        return False
    return True


def _download_file(filesystem: Any, url: str) -> IO[bytes]:
    temporary_file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with filesystem.open(url, "rb", block_size=0) as response:
            shutil.copyfileobj(response, temporary_file, READ_CHUNK_BYTES)
    except BaseException:
        temporary_file.close()
        raise
    return temporary_file


@dataclass(frozen=True, slots=True)
class ByteRange:
    """A range of bytes that lies inside its file. ``checksum`` is their CRC-32, if the file records it."""

    source: ByteSource
    offset: int
    size: int
    checksum: int | None = None

    def get_subrange(self, offset: int, size: int, checksum: int | None = None) -> "ByteRange":
        """Return ``size`` bytes at ``offset``, relative to this range."""
        if not 0 <= offset <= offset + size <= self.size:
            raise CorruptionError(f"it refers to bytes {offset} to {offset + size} of {self.size}")
        return ByteRange(self.source, self.offset + offset, size, checksum)

    def read(self) -> bytes:
        """Read and verify the bytes."""
        data = bytearray(self.size)
        self.source.read_into(memoryview(data), self.offset)
        if self.checksum is not None:
            self.check_checksum(crc32(data))
        return bytes(data)

    def iter_chunks(self, chunk_size: int = READ_CHUNK_BYTES) -> Iterator[bytearray]:
        """Yield the bytes in a reused buffer. The checksum is verified before the last chunk is yielded."""
        chunk, checksum = bytearray(min(chunk_size, self.size)), 0
        for start in range(0, self.size, chunk_size):
            if self.size - start < len(chunk):
                chunk = bytearray(self.size - start)
            self.source.read_into(memoryview(chunk), self.offset + start)
            if self.checksum is not None:
                checksum = crc32(chunk, checksum)
                if start + chunk_size >= self.size:
                    self.check_checksum(checksum)
            yield chunk

    def check_checksum(self, actual_checksum: int) -> None:
        """Raise ``CorruptionError`` if the file records another CRC-32 than ``actual_checksum``."""
        if self.checksum is not None and self.checksum != actual_checksum:
            raise CorruptionError(
                f"the CRC-32 checksum is {actual_checksum:08x}, expected {self.checksum:08x}"
            )
