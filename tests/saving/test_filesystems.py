"""Saves on filesystems that lack an operation."""

import errno
import fcntl
import io
import os
import uuid
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.strategies import XLAStrategy

import lightning_cfg as lc
from lightning_cfg.checkpoint.writer import write_checkpoint
from lightning_cfg.errors import FolderError
from lightning_cfg.integration.checkpoint_io import install_streaming_io, uses_default_format
from tests.saving.support import list_names, make_callback, run_fit

pytest_plugins = ["tests.s3"]


class LimitedFileSystem(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix(f"{cls.protocol}://"))


class NoCopyFileSystem(LimitedFileSystem):
    """Like FTP and SFTP."""

    protocol = "nocopy"
    cp_file = fsspec.AbstractFileSystem.cp_file


class NoCommitFileSystem(LimitedFileSystem):
    """Like HDFS, whose files are written in place."""

    protocol = "nocommit"

    def _open(self, path, mode="rb", **kwargs):
        file = super()._open(path, mode)

        class DirectFile(io.RawIOBase):
            write = file.write

        return file if "r" in mode else DirectFile()


@pytest.mark.parametrize("filesystem_class", [NoCopyFileSystem, NoCommitFileSystem])
def test_backend_without_operation_saves_resumes_and_archives(filesystem_class):
    fsspec.register_implementation(filesystem_class.protocol, filesystem_class, clobber=True)
    directory = f"{filesystem_class.protocol}://{uuid.uuid4().hex}"
    run_fit(make_callback(directory))
    run_fit(make_callback(directory), epochs=2, ckpt_path="last")
    with pytest.raises(TypeError, match="pickle"):
        write_checkpoint((step for step in []), f"{directory}/last.ckpt")
    assert lc.read_snapshot(directory).global_step == 8
    run_fit(make_callback(directory, if_exists="archive"))
    assert lc.read_snapshot(directory).global_step == 4
    assert not [path for path in filesystem_class().find(directory) if path.endswith(".partial")]


def test_mount_without_chmod_or_read_only_fsync_saves(monkeypatch):
    sync_descriptor = os.fsync

    def sync_like_windows(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        sync_descriptor(descriptor)

    monkeypatch.setattr(os, "fsync", sync_like_windows)
    for name in ("chmod", "link", "symlink"):
        monkeypatch.setattr(os, name, mock.Mock(side_effect=PermissionError))
    run_fit(make_callback(save_last="link"), epochs=2)
    assert list_names("ck") == ["epoch=1-step=8.ckpt", "last.ckpt"]


@pytest.mark.slow
def test_multipart_upload_has_equal_parts(bucket, monkeypatch):
    import s3fs

    part_sizes, call_s3 = [], s3fs.S3File._call_s3

    def record_part(self, method, *args, **kwargs):
        if method == "upload_part":
            part_sizes.append(len(kwargs["Body"]))
        return call_s3(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3File, "_call_s3", record_part)
    monkeypatch.setitem(fsspec.config.conf["s3"], "default_block_size", 5 << 20)
    write_checkpoint([torch.zeros(700_000 + 90_000 * index) for index in range(5)], f"{bucket}/a.ckpt")
    assert part_sizes[:-1] == [5 << 20] * 3


@pytest.mark.slow
def test_misspelled_bucket_raises_and_is_not_created(bucket):
    with pytest.raises(FolderError, match="does not exist"):
        run_fit(make_callback(f"{bucket}x/ck"))
    with pytest.raises(FileNotFoundError):
        write_checkpoint({}, f"{bucket}x/ck/a.ckpt")
    assert not fsspec.filesystem("s3").exists(f"{bucket}x")


def test_xla_strategy_keeps_its_checkpoint_io(monkeypatch):
    for module in ("pytorch.strategies", "fabric.plugins.io", "fabric.plugins.environments"):
        monkeypatch.setattr(f"lightning.{module}.xla._XLA_AVAILABLE", True)
    strategy = XLAStrategy()
    install_streaming_io(strategy)
    assert type(strategy.checkpoint_io).__name__ == "XLACheckpointIO"
    assert not uses_default_format(strategy)
