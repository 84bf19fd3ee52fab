import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem

from lightning_cfg import verify_checkpoint
from lightning_cfg.checkpoint.reader.byte_source import CheckpointIOError
from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.errors import CheckpointError
from lightning_cfg.loading.warm_start import warm_start
from tests.support import Regressor, assert_equal_tensors

pytest_plugins = ["tests.s3"]


def upload_checkpoint(url, contents):
    with fsspec.open(url, "wb") as stream:
        torch.save(contents, stream)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_warm_start_s3_file_or_sharded_directory_loads(bucket):
    state = Regressor().state_dict()
    upload_checkpoint(f"{bucket}/a.pt", state)
    dcp.save({"state_dict": state}, checkpoint_id="sharded", no_dist=True)
    fsspec.filesystem("s3").put("sharded", f"{bucket}/sharded", recursive=True)
    for name in ("a.pt", "sharded"):
        warm_start(model := Regressor(), f"{bucket}/{name}")
        assert_equal_tensors(model.state_dict(), state)
    with pytest.raises(CheckpointError, match="no such file"):
        warm_start(model, f"{bucket}/absent.pt")


@pytest.mark.slow
def test_read_s3_file_replaced_while_open_raises_io_error(bucket):
    upload_checkpoint(url := f"{bucket}/last.ckpt", {"a": torch.zeros(1_000_000)})
    with open_checkpoint(url) as file:
        upload_checkpoint(url, {"a": torch.ones(1_000_000)})
        with pytest.raises(CheckpointIOError, match=r"last\.ckpt"):
            TensorReader(file).read(file.contents["a"])


@contextmanager
def serve_checkpoint(contents, range_support):
    """Serve one file on the loopback interface, and yield its URL, its size and the response sizes."""
    torch.save(contents, stream := io.BytesIO())
    data, response_sizes = stream.getvalue(), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            if range_support != "no size":
                self.send_header("Content-Length", str(len(data)))
            if range_support == "declined":
                self.send_header("Accept-Ranges", "none")
            self.end_headers()

        def do_GET(self):
            start, end = 0, len(data) - 1
            if range_support == "supported" and "Range" in self.headers:
                start, end = map(int, self.headers["Range"].split("=")[1].split("-"))
                self.send_response(206)
                self.send_header("Content-Range", f"bytes {start}-{end}/{len(data)}")
                self.end_headers()
            else:
                self.do_HEAD()
            response_sizes.append(end + 1 - start)
            self.wfile.write(data[start : end + 1])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/a.ckpt", len(data), response_sizes
        finally:
            server.shutdown()


def test_open_checkpoint_http_fetches_only_needed_ranges():
    contents = {"epoch": 3, "large": torch.ones(10_000_000), "small": torch.arange(3)}
    with (
        serve_checkpoint(contents, "supported") as (url, file_size, response_sizes),
        open_checkpoint(f"{url}?signature=hunter2") as file,
    ):
        assert (file.name, file.contents["epoch"]) == (url, 3)
        assert TensorReader(file).read(file.contents["small"]).tolist() == [0, 1, 2]
        assert sum(response_sizes) < file_size / 20
        assert TensorReader(file).read(file.contents["large"]).sum() == 10_000_000


@pytest.mark.parametrize("range_support", ["ignored", "declined", "no size"])
def test_warm_start_http_without_range_requests_downloads_file(range_support):
    source, model = torch.nn.Linear(500, 500), torch.nn.Linear(500, 500)
    with serve_checkpoint(source.state_dict(), range_support) as (url, _, _):
        warm_start(model, url)
    assert_equal_tensors(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("error_class", [ConnectionError, ValueError])
def test_verify_checkpoint_io_error_at_any_read_is_not_corruption(error_class):
    class FailingStream(io.BytesIO):
        def readinto(self, target):
            nonlocal remaining_reads
            remaining_reads -= 1
            if remaining_reads < 0:
                raise error_class("reset by failing://user:hunter2@host")
            return super().readinto(target)

    class FailingFileSystem(MemoryFileSystem):
        def _open(self, path, **options):
            return FailingStream(stream.getvalue())

    fsspec.register_implementation("failing", FailingFileSystem, clobber=True)
    torch.save({"a": torch.ones(3), "b": torch.ones(2)}, stream := io.BytesIO())
    remaining_reads = 1000
    verify_checkpoint("failing://a.ckpt")
    for read_count in range(1000 - remaining_reads):
        remaining_reads = read_count
        with pytest.raises(CheckpointIOError, match=f"a.ckpt: {error_class.__name__}") as raised:
            verify_checkpoint("failing://a.ckpt")
        assert isinstance(raised.value.__cause__, OSError)
        assert "hunter2" not in f"{raised.value} {raised.value.__cause__}"
